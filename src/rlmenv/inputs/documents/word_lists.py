"""This module works out the labels of a Word document's lists, such as "4.2" or "(b)", which the file does not hold."""

import re

from rlmenv.inputs.documents.office import Element, attribute, name_of

_ROMAN = (
    ("", "m", "mm", "mmm"),
    ("", "c", "cc", "ccc", "cd", "d", "dc", "dcc", "dccc", "cm"),
    ("", "x", "xx", "xxx", "xl", "l", "lx", "lxx", "lxxx", "xc"),
    ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix"),
)


class Lists:
    """A `Lists` counts the items of each list, in the order of the document."""

    def __init__(self, definitions: list[Element]) -> None:
        schemes = {attribute(each, "abstractNumId"): each for each in definitions if name_of(each) == "abstractNum"}
        styles = {attribute(each.find("{*}styleLink")): each for each in schemes.values()}
        self._levels: dict[str | None, dict[int, Element]] = {}
        self._restarts: dict[str | None, dict[int, int]] = {}
        self._counts: dict[str | None, dict[int, int]] = {}  # Lists with one scheme share their counts.
        shared: dict[Element, dict[int, int]] = {}
        for each in definitions:
            if (scheme := schemes.get(attribute(each.find("{*}abstractNumId")))) is None:
                continue
            if style := attribute(scheme.find("{*}numStyleLink")):
                scheme = styles.get(style, scheme)
            name = attribute(each, "numId")
            self._levels[name] = {_level(level): level for level in [*scheme.iter("{*}lvl"), *each.iter("{*}lvl")]}
            self._restarts[name] = {
                _level(start.getparent()): int(attribute(start) or 0) for start in each.iter("{*}startOverride")
            }
            self._counts[name] = shared.setdefault(scheme, {})

    def next_label(self, name: str | None, level: int) -> str:
        """Count one more item, and return its indented label. A paragraph that is in no list has none."""
        levels = self._levels.get(name, {})
        if level not in levels or not 0 <= level < 9:
            return ""
        counts = self._counts[name]

        def setting(level: int, name: str) -> str:
            return (attribute(levels[level].find(f".//{{*}}{name}")) if level in levels else None) or ""

        def number(match: re.Match[str]) -> str:
            shown = int(match[1]) - 1
            form = "decimal" if levels[level].find("{*}isLgl") is not None else setting(shown, "numFmt")
            return _write(counts.setdefault(shown, int(setting(shown, "start") or 0)), form)

        following = counts[level] + 1 if level in counts else int(setting(level, "start") or 0)
        counts[level] = self._restarts[name].pop(level, following)
        for deeper in range(level + 1, 9):
            counts.pop(deeper, None)
        label = "-" if setting(level, "numFmt") == "bullet" else re.sub(r"%(\d)", number, setting(level, "lvlText"))
        return f"{'  ' * level}{label} " if label else ""


def _level(element: Element) -> int:
    return int(attribute(element, "ilvl") or 0)


def _write(number: int, form: str) -> str:
    if form.endswith("Letter") and 0 < number < 1000:
        text = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    elif form.endswith("Roman") and 0 < number < 4000:
        text = "".join(numerals[int(digit)] for numerals, digit in zip(_ROMAN, f"{number:04}", strict=True))
    else:
        text = {"none": "", "decimalZero": f"{number:02}"}.get(form, str(number))
    return text.upper() if form.startswith("upper") else text
