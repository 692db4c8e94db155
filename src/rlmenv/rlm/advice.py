"""Advice on a cell that went nowhere: one that was sent before, found nothing, or raised a common error."""

import functools
import re
import site
from importlib.machinery import PathFinder

from rlmenv.episode.guest.repl import HELPER_NAMES
from rlmenv.rlm.overview import Format, Overview
from rlmenv.types import CodeBlockResult

_USEFUL_PACKAGES = ("numpy", "pandas", "scipy", "sklearn", "sympy", "networkx", "bs4", "yaml", "dateutil", "regex")
_FILE_PACKAGES = ("pyarrow", "openpyxl", "docx", "pptx", "pypdf", "PIL", "matplotlib")
_BUILT_IN = (*HELPER_NAMES, "classify", "cite", "iter_lines")
_EMPTY = re.compile(r"0|0\.0|None|\[\]|\{\}|\(\)|set\(\)|Counter\(\)|''|\(No passage has .*\)")

REPEATED = "You ran this same code before, and it did the same. Do not send it again: take another approach."
_FOUND_NOTHING = (
    "That is empty or zero, which usually means that a condition or a pattern does not fit the data. "
    "Compare its spelling, case and positions with real records."
)
_HOW_TO_READ = "`context` is one str. Turn it into records first: {reading}"
_IN_NO_FILE = "If that was meant to be the input: it is not on disk, but already in the variable `context`."
_UNDER_INPUT = "If that was meant to be the input: its text is in `context`, and its files are under `input/`."
_NO_MATCH = "The pattern matched nothing in some text. Test each match before you use it, or use split()."

# Each error's text, as CPython 3.11 to 3.14 word it, with what mends it here.
_FIXES = {
    r"^FileNotFoundError": _IN_NO_FILE,
    r"^NameError: FINAL_VAR": 'FINAL_VAR takes the name of a variable. To give text, call FINAL("the text").',
    r"^NameError: name '(re|json|csv|io|math|statistics|collections|itertools)'": "Add `import {0}`.",
    r"^NameError: name '(Counter|defaultdict)'": "Add `from collections import {0}`.",
    r"^NameError: name '(\w+)'": "Nothing has defined {0} in this REPL. Import it or define it in the same block.",
    r"'NoneType' object has no attribute 'groups?'": _NO_MATCH,
    r"^ValueError: (?:max|min)\(\) .*empty|^ZeroDivisionError": "Nothing passed your filter. " + _FOUND_NOTHING,
    r"^IndexError": "A list is shorter than you expected. Print one record to see its parts, and skip those too short.",
    r"^KeyError": "Not every record has that key. Check its spelling, or use .get(key).",
    r"^ValueError: (?:invalid literal for int|could not convert)": "That text is not only a number. Cut the number "
    "out of it first, or take another field.",
    r"^TypeError: .*'NoneType'": "Some values are None. Leave those out first.",
    r"^TypeError: .*(?:'(?:int|float)' and 'str'|'str' and '(?:int|float)'|multiply sequence)": "One of those values "
    "is a str. Convert it with int() or float() first.",
}


@functools.cache
def useful_packages() -> tuple[str, ...]:
    """Name the well-known packages that a cell can import. The sandbox can read this Python's own folders."""
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    return tuple(name for name in (*_USEFUL_PACKAGES, *_FILE_PACKAGES) if PathFinder.find_spec(name, folders))


def advice_on(result: CodeBlockResult, overview: Overview, *, has_files: bool = False) -> str:
    """Say what to try after a cell's error or its empty result, or give "" if there is nothing to add."""
    if result.success:
        return f"{_FOUND_NOTHING} If it is right, call FINAL." if _EMPTY.fullmatch(result.stdout.strip()) else ""
    error = result.exception or ""
    if (name := re.match(r"ModuleNotFoundError: No module named '(\w+)'", error)) and name[1] in _BUILT_IN:
        return f"{name[1]} is built in. Call it with no import."
    if error.startswith("ModuleNotFoundError"):
        others = f" and {', '.join(useful_packages())}" if useful_packages() else ""
        return f"Nothing can be installed here. You can import the standard library{others}."
    if has_files and error.startswith("FileNotFoundError"):
        return _UNDER_INPUT
    if overview.reading and re.search(
        r"string indices|'str' object has no attribute '(?:get|items|keys|values)'|^JSONDecodeError", error
    ):
        return _HOW_TO_READ.format(reading=overview.reading)
    if overview.format is Format.FILES and re.search(r"'dict' object has no attribute|got 'dict'", error):
        return "`context` is a dict from names to texts. Loop over it: for name, text in context.items()"
    return next((fix.format(*found.groups()) for text, fix in _FIXES.items() if (found := re.search(text, error))), "")
