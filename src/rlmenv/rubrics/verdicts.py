"""Find the verdict in a judge's reply. A number that merely occurs in its reasoning is never taken for one."""

import json
import re
from collections.abc import Iterator

from rlmenv.rubrics.score import to_finite

_LONGEST_REPLY = 20_000  # Of a longer one, only both ends are read.

_DIGITS = r"(?:\d+(?:[.,]\d+)?|\.\d+)(?:e[-+]?\d+)?"
_VALUE = (
    rf"(?<![\w./-])(?P<value>[-+]?{_DIGITS})"
    rf"(?: ?(?:points?|stars?)\b)?(?: ?(?P<percent>%|percent\b)| ?\(?(?:/|out of|of) ?(?P<top>{_DIGITS})\)?)?"
    r"(?![\w/%]|[.,]\d|[-–]\d| (?:to|or|out of) \d| ?/ ?\d)"
)
_NAME = r"(?:score|rating|grade|verdict|reward)"
_ASIDE = r"(?: ?\([^()\n]{0,40}\))?"
_IS = r"(?: ?[:=]| [-–—] | is:?)"
_BEFORE_VALUE = r"(?:\s{0,8}[\"'\[(]{0,2})(?!(?<=\n)\d+[.)] \w)"  # Not the "1." that starts a list below a heading.
_OPENING = r"(?:^|(?<=[.!?;,] )|(?<=[{(\[]))[-#> \"']{0,8}"
_ENDS_CLAUSE = r"(?! (?!(?:because|since|as|for|due|overall|given|based|on|but|here)\b)[a-z])"
# With no colon or "is", the clause must end at the number: "Score 1 if it is right" only repeats the prompt.
_LABELLED = rf"{_ASIDE}(?P<is>{_IS})?{_BEFORE_VALUE}{_VALUE}(?(is)|{_ENDS_CLAUSE})"

# In order of trust, each with whether the last of several differing matches wins. If not, none does.
_FORMS = [
    (re.compile(pattern, re.MULTILINE), last_wins)
    for pattern, last_wins in [
        (rf"\b(?:final|overall|total) {_NAME}[\"']?{_LABELLED}", True),
        (rf"{_OPENING}{_NAME}[\"']?{_LABELLED}", True),
        (rf"(?:\[\[|\\boxed\{{|\[result\]) ?{_VALUE}", True),
        (rf"{_OPENING}(?:overall|total|final){_ASIDE} ?[:=]{_BEFORE_VALUE}{_VALUE}", True),
        (rf"\A[\"'\[(]?{_VALUE}[\"'\])]?\.?$", False),
        (rf"^{_VALUE}\.?\Z", False),
        (rf"\b(?:the|my|its|a) {_NAME}(?: for [a-z ]{{1,40}}?)?(?: is| would be|:){_BEFORE_VALUE}{_VALUE}", True),
        (
            r"\b(?:i|we)(?:'d|'ll| would| will)? (?:give|rate|score|grade|award|assign|say) "
            rf"(?:(?:it|this|that|the) (?:[a-z]+ ){{0,2}}?)?(?:as |at )?(?:an? )?(?:{_NAME} of )?"
            rf"{_VALUE}{_ENDS_CLAUSE}",
            True,
        ),
        (rf"\A(?!\d+[.)] ){_VALUE}(?=[.,:] | [-–—(]| because\b)", False),
        (rf"\b{_NAME}[\"']?{_ASIDE} ?[:=]{_BEFORE_VALUE}{_VALUE}", False),
        (
            rf"\b(?:(?:deserves|merits) (?:an? )?|(?:deserves|merits|earns|gets) an? {_NAME} of )"
            + _VALUE
            + _ENDS_CLAUSE,
            False,
        ),
        (rf"[.!] {_VALUE}\.?\Z", False),
    ]
]
_LONE_VALUE = re.compile(_VALUE + _ENDS_CLAUSE)
_STATED_SCALE = re.compile(
    rf"(?:\bscale (?:of |from )?|\()[01](?:\.0)? ?(?:[-–]|to) ?({_DIGITS})"
    rf"|\b[01](?:[-–]| to )({_DIGITS}) scale|\(out of ({_DIGITS})\)"
)
_SENTENCE_END = re.compile(r"[.!?] |\n")
_THINKING = re.compile(r"\A.*</think(?:ing)?>|<think(?:ing)?>.*\Z", re.DOTALL)
_SCORE_TAG = re.compile(rf"<{_NAME}>\s*")
# A judge may repeat a verdict that the judged text tried to dictate.
_QUOTED_VERDICT = re.compile(rf'(?<=[a-z:,] )["“][^"“”\n]{{0,200}}{_NAME}[^"“”\n]{{0,20}}\d[^"“”\n]{{0,200}}["”]')
_VERDICT_KEYS = ("final_score", "overall_score", "total_score", "score", "rating", "grade", "verdict", "reward")


def read_verdict(reply: str, scale: float = 1.0) -> float | None:
    """The verdict as a share of full marks, not clamped, or `None` if the reply holds no clear one.

    A verdict that gives its own scale, as "4/5" and "80%" do, is read on that. Any other is divided by `scale`.
    """
    text = _tidy(reply)
    for form, last_wins in _FORMS:
        if shares := [_share(match, scale) for match in form.finditer(text)]:
            return shares[-1] if last_wins or len(set(shares)) == 1 else None
    return _lone_verdict(text, scale)


def _tidy(reply: str) -> str:
    text = _THINKING.sub("", reply.lower())
    if len(text) > _LONGEST_REPLY:
        head, tail = text[: _LONGEST_REPLY // 2], text[-_LONGEST_REPLY // 2 :]
        text = f"{head.rpartition(' ')[0]} ...\n... {tail.partition(' ')[2]}"
    text = _SCORE_TAG.sub("\nscore: ", "".join(_without_json(text)))
    text = re.sub(r"```\w*|[*`$]|(?<!\d)_+|_+(?!\w)", lambda mark: " " if "_" in mark[0] else "", text)
    text = _QUOTED_VERDICT.sub("(a quote)", text)
    text = text.replace("−", "-").replace("’", "'").replace("：", ":")
    return "\n".join(" ".join(line.split()) for line in text.strip().splitlines())


def _without_json(text: str) -> Iterator[str]:
    """`text`, with each JSON verdict cut down to its score, so that what its other fields quote cannot count."""
    done = 0
    for brace in re.finditer(r'\{\s*"', text):
        if brace.start() < done:
            continue
        try:
            fields, end = json.JSONDecoder(strict=False).raw_decode(text, brace.start())
        except (ValueError, RecursionError):
            continue
        keys = [key for key in _VERDICT_KEYS if key in fields and not isinstance(fields[key], dict | list)]
        if keys:
            top = fields.get("max_score", fields.get("out_of"))
            yield text[done : brace.start()]
            is_mid_sentence = text[: brace.start()].rstrip(" `")[-1:].isalpha() and text[end:].strip(" `.\n")
            label = "quoted score" if is_mid_sentence else "score"
            yield f"\n{label}: {fields[keys[0]]}{f'/{top}' if top else ''}\n"
            done = end
    yield text[done:]


def _lone_verdict(text: str, scale: float) -> float | None:
    """The reply's only number, if it looks like a grade and not like a count."""
    masked = _STATED_SCALE.sub(lambda stated: "~" * len(stated[0]), text)
    match = _LONE_VALUE.search(masked)
    if match is None or re.search(r"\d", masked[: match.start()] + masked[match.end() :]):
        return None
    looks_like_grade = match["top"] or match["percent"] or "." in match["value"] or masked != text
    share = _share(match, scale, text)
    return share if looks_like_grade and share is not None and 0 <= share <= 1 else None


def _share(match: re.Match[str], scale: float, text: str | None = None) -> float | None:
    top = "100" if match["percent"] else match["top"] or _stated_top(text or match.string, match.start("value"))
    full_marks = _decimal(top) if top else scale
    return to_finite(_decimal(match["value"]) / full_marks) if full_marks else None


def _stated_top(text: str, position: int) -> str | None:
    """The top of a scale that the verdict's own sentence states, as in "Score (0-10): 7"."""
    sentence = _SENTENCE_END.split(text[:position][-200:])[-1] + _SENTENCE_END.split(text[position:][:200])[0]
    stated = _STATED_SCALE.search(sentence)
    return stated[stated.lastindex or 0] if stated else None


def _decimal(digits: str) -> float:
    return float(digits.replace(",", "."))
