"""Reduce a judge's reply to its own words in plain lower case: no thinking, markup, quotations or arithmetic."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rlmenv.rubrics.text import plain_numerals

VERDICT_NAME = r"(?:score|rating|grade|verdict|reward)"

_LONGEST_REPLY = 20_000  # Of a longer one, only both ends are read.
_THINKING = re.compile(r"\A.*</think(?:ing)?>|<think(?:ing)?>.*\Z", re.DOTALL | re.IGNORECASE)
# "Score: 8 The code is..." is two sentences, which lower case would hide.
_RUN_ON = re.compile(r"(?<=[\d%])(?= (?!Out |Of |Points?|Stars?)[A-Z][a-z]*[ :,])")
_PROGRAM = re.compile(r"^```(?!json|text|txt|plain|yaml|xml|markdown|md)[a-z+#]+\n.*?^```", re.DOTALL | re.MULTILINE)
_BLOCK_QUOTE = re.compile(r"^ {0,3}>.*", re.MULTILINE)

_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_WORD = "|".join(_WORDS)
_SPELLED = re.compile(rf"\b(?:{_WORD})(?= out of )|(?<=out of )(?:{_WORD})\b|(?<=: )(?:{_WORD})(?=\.?$)", re.MULTILINE)
_WORKING = re.compile(r"(?<![\w.)])(?P<sum>[\d(][-+×x/÷\d.()% ]{2,200})[=≈] ?(?=-?\.?\d)")
_FRACTION = re.compile(r"(\d+(?:\.\d+)?) ?/ ?(\d+(?:\.\d+)?) ?")

_REWRITES = [
    (re.compile(pattern, re.MULTILINE), replacement)
    for pattern, replacement in [
        (rf"<{VERDICT_NAME}>\s*", "\nscore: "),
        (rf"</?(?:b|i|em|strong)>|</{VERDICT_NAME}>(?= ?/)|\\[()\[\]]|\\(?=%)", ""),
        (r"\\text(?:bf)?\{([^{}]{0,40})\}", r"\1"),
        # A judge may repeat a verdict that the judged text tried to dictate.
        (
            rf"(?<=[a-z:,] )(?:[\"“][^\"“”\n]{{0,200}}{VERDICT_NAME}[^\"“”\n]{{0,20}}\d[^\"“”\n]{{0,200}}[\"”])",
            "(a quote)",
        ),
        (
            rf"(?<=[a-z,] )([`'])[^`'\n]{{0,200}}{VERDICT_NAME}[^`'\n]{{0,20}}\d[^`'\n]{{0,200}}\1(?= ?[a-z,])",
            "(a quote)",
        ),
        (rf"(?<=[a-z] )`[\w.]{{0,40}}{VERDICT_NAME} ?=[^`\n]{{0,80}}`", "(a quote)"),
        (r"(?<=[\d)]) ?(?:\*|\\times) ?(?=[\d(])", "×"),
        (r"```\w*|[*`$]", ""),
        (r"(?<!\d)_+|_+(?!\w)", " "),
        (r"[^\S\n]+", " "),
        (r"(\[{1,2})(\d[\d.]{0,20})(\]{1,2}) ?/ ?(\d+)", r"\1\2/\4\3"),
        (r"^\| ?([^|\n]{1,60}?) ?\| ?([^|\n]{1,40}?) ?\|$", r"\1: \2"),  # A table's row.
    ]
]

_JSON_START = re.compile(r'(?:\[\s*)?\{\s*"')
_SCORE_KEYS = (
    *("finalscore", "overallscore", "totalscore", "overallrating", "overall"),
    *("score", "rating", "grade", "verdict", "reward"),
)
_TOP_KEYS = ("maxscore", "outof", "max", "maximum", "scale")
_JSON_TOP = re.compile(r"(?:[01] ?(?:-|to) ?)?(\d+(?:\.\d+)?)")


def tidy(reply: str) -> str:
    text = _THINKING.sub("", reply)
    if len(text) > _LONGEST_REPLY:
        head, tail = text[: _LONGEST_REPLY // 2], text[-_LONGEST_REPLY // 2 :]
        text = f"{head.rpartition(' ')[0]} ...\n... {tail.partition(' ')[2]}"
    text = "".join(_without_json(text.replace("\r\n", "\n")))
    text = plain_numerals(_RUN_ON.sub(".", text).lower().replace("’", "'"))
    for borrowed in (_PROGRAM, _BLOCK_QUOTE):  # A reply may also set its own verdict apart like this.
        if re.search(
            rf"{VERDICT_NAME}\W{{1,8}}\d|^\W{{0,4}}[\d./]+\W{{0,4}}$", rest := borrowed.sub("", text), re.MULTILINE
        ):
            text = rest
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = "\n".join(line.strip() for line in text.strip().splitlines())
    return _WORKING.sub(_result_only, _SPELLED.sub(lambda word: str(_WORDS.index(word[0])), text))


def _result_only(working: re.Match[str]) -> str:
    """Drop the left side of "0.8 + 0.1 = 0.9". That of "3/4 = 0.75" stays, as it gives the scale."""
    if fraction := _FRACTION.fullmatch(working["sum"]):
        return working[0] if float(fraction[1]) <= float(fraction[2]) else ""
    return "" if re.search(r"[-+×x/÷]", working["sum"]) else working[0]


def _without_json(text: str) -> Iterator[str]:
    """`text`, with each JSON verdict cut down to its score, so that what its other fields quote cannot count."""
    done = 0
    for start in _JSON_START.finditer(text):
        if start.start() < done:
            continue
        try:
            data, end = json.JSONDecoder(strict=False).raw_decode(text, start.start())
            verdicts = set(_json_verdicts(data))
        except (ValueError, RecursionError):
            continue
        if verdicts:
            yield text[done : start.start()]
            is_mid_sentence = text[: start.start()].rstrip(" `")[-1:].isalpha() and text[end:].strip(" `.\n")
            label = "quoted score" if is_mid_sentence else "score"
            yield f"\n{label}: {verdicts.pop() if len(verdicts) == 1 else 'several'}\n"
            done = end
    yield text[done:]


def _json_verdicts(data: Any) -> Iterator[str]:
    """The outermost scores in `data`. Several, with none over them, are those of separate criteria."""
    if isinstance(data, dict):
        fields = {re.sub(r"[^a-z]", "", key.lower()): value for key, value in data.items()}
        values = [str(fields[key]) for key in _SCORE_KEYS if not isinstance(fields.get(key, {}), dict | list)]
        if numbers := [value for value in values if re.match(r"-?\.?\d", value)]:
            top = next(filter(None, (_JSON_TOP.fullmatch(str(fields.get(key))) for key in _TOP_KEYS)), None)
            yield f"{numbers[0]}/{top[1]}" if top and not re.search(r"/|%|out of", numbers[0]) else numbers[0]
        else:
            overall = next((fields[key] for key in _SCORE_KEYS if isinstance(fields.get(key), dict)), None)
            inner = list(fields.values()) if overall is None else {"score": overall.get("value"), **overall}
            yield from list(_json_verdicts(inner)) or ["none"] * bool(values)
    elif isinstance(data, list):
        for member in data:
            yield from _json_verdicts(member)
