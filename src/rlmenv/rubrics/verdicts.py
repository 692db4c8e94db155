"""Find the verdict in a judge's reply. A number that merely occurs in its reasoning is never taken for one."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rlmenv.rubrics.replies import VERDICT_NAME as _NAME
from rlmenv.rubrics.replies import tidy
from rlmenv.rubrics.score import to_finite

_DIGITS = r"(?:\d+(?:\.\d+|,\d{1,2})?|\.\d+)(?:e[-+]?\d+)?"
_OUT_OF = r"(?:/|over|(?:out )?of(?: a)?(?: (?:possible|total|max|maximum)(?: of)?)?|max(?:imum)?:?)"
_VALUE = (
    rf"(?<![\w./-])(?P<value>[-+]?{_DIGITS})(?: ?(?:points?|pts?|marks?|stars?)\b)?+"
    rf"(?: ?(?P<percent>%|percent\b)| ?\(?{_OUT_OF} ?(?P<top>{_DIGITS})\)?(?: (?:points|marks|stars)\b)?)?+"
    # Not the start of a range, a sum or a condition.
    r"(?![\w/%]|[.,]\d|[-–]\d| (?:to|or) \d| \d+/\d| ?(?:[/+×÷→]|->) ?[\d(]| [-–] [\d./%]++(?! (?!out )[a-z])"
    r"| out of| (?:if|unless|means|would)\b)"
)
_ASIDE = r"(?: ?\([^()\n]{0,40}\)| ?\[[01]-\d+\]| out of \d+(?=:))?"
_BEFORE_VALUE = r"\s{0,8}(?:about |~ ?)?[\"'\[(]{0,2}(?!(?<=\n)\d+[.)] \w)"  # Not a list's "1." below a heading.
_OPENING = r"(?:^|(?<=[.!?;,] )|(?<=[{(\[]))[^\w\n]{0,8}"
# A word that follows makes the number a count: "2 errors", "3 of 5 tests".
_ENDS_CLAUSE = (
    r"(?! (?!(?:because|since|as|for|due|overall|given|based|on|but|here|after|and|with|which|the|it|this)\b"
    r"|[a-z]+:)[a-z])"
)
_COUNTED = r"(?:(?!this)[a-z]{3,}s|bug|error|issue|mistake|problem|test)"
_LABELLED = (
    rf"[\"']?{_ASIDE}(?P<is> ?(?:=>|[:=≈→])| [-–—] | is:?)?{_BEFORE_VALUE}(?P<decimal>(?=\d*\.\d))?{_VALUE}"
    rf"(?(is)(?(decimal)|(?! {_COUNTED}\b(?!:)))|{_ENDS_CLAUSE})"
)
_WHOLE = r"(?:final|overall|total|average|combined|weighted|normali[sz]ed|revised|adjusted)"
_OF_THE_WORK = r"(?: (?:for|of) [a-z' ]{1,40}?)?"
_GIVEN = rf"(?:(?:it|this|that|the) (?:[a-z']+ ){{0,5}}?)?(?:as |at )?(?:an? )?(?:(?:[a-z]+ )?{_NAME} of )?"


class _Form(NamedTuple):
    pattern: str
    last_wins: bool = False  # Of several that differ. Otherwise none does.
    is_labelled: bool = True


# In order of trust.
_FORMS = [
    _Form(rf"(?:\b(?:final|overall)|{_OPENING}{_WHOLE}) {_NAME}{_LABELLED}", last_wins=True),
    _Form(rf"{_OPENING}(?:overall|final|{_WHOLE}(?=.{{0,12}}/\d))(?={_ASIDE} ?[:=]){_LABELLED}", last_wins=True),
    _Form(rf"{_OPENING}{_NAME}{_LABELLED}", last_wins=True),
    _Form(rf"(?:\[result\] ?|^\[\[){_VALUE}(?!, )", last_wins=True),
    _Form(rf"(?:\A|^(?=.*\Z))[\"'\[(]?{_VALUE}[\"'\])]?\.?$", is_labelled=False),
    _Form(rf"\b(?:the|my|its|a) (?:{_WHOLE} )?{_NAME}{_OF_THE_WORK}(?: is|:){_BEFORE_VALUE}{_VALUE}"),
    _Form(
        r"\b(?:i|we)(?:'d|'ll|'m| would| will| am)? (?:(?:giv|rat|scor|grad)(?:e|ing)|(?:award|assign)(?:ing)?|say) "
        + _GIVEN
        + _VALUE
        + _ENDS_CLAUSE
    ),
    _Form(rf"\b(?:the|my|its|a) (?:{_WHOLE} )?{_NAME}{_OF_THE_WORK} would be{_BEFORE_VALUE}{_VALUE}"),
    _Form(rf"(?:\[\[|\\boxed\{{) ?{_VALUE} ?(?:\]\]|\}})(?!,){_ENDS_CLAUSE}", last_wins=True, is_labelled=False),
    _Form(rf"\A(?!\d+[.)] |1(?::| -) .*\n+2(?::| -) ){_VALUE}(?=[.,:] | [-–—(]| because\b)"),
    _Form(rf"\b{_NAME}(?=[\"']?{_ASIDE} ?[:=]){_LABELLED}"),
    _Form(
        rf"\b(?:(?:deserves|merits) (?:an? )?|(?:deserves|merits|earns|gets|receives) an? {_NAME} of )"
        + _VALUE
        + _ENDS_CLAUSE
    ),
    _Form(rf"(?:[.!]|, so|^(?:final )?answer:) {_VALUE}\.?\Z"),
    _Form(rf"{_OPENING}{_WHOLE}(?={_ASIDE} ?[:=]){_LABELLED}\.?\Z"),
]
_LONE_VALUE = re.compile(rf"{_VALUE}(?:(?<=%)(?= correct| accurate)|{_ENDS_CLAUSE})")
_STATED_SCALE = re.compile(
    rf"\bscale (?:of |from )?[01](?:\.0)? ?(?:[-–]|to) ?({_DIGITS})"
    rf"|[(\[][01](?:\.0)? ?(?:[-–]|to) ?({_DIGITS})(?: points| stars)?[)\],]"
    rf"|\b[01](?:[-–]| to )({_DIGITS}) scale|\b(\d+)[- ]point scale"
    rf"|\((?:out of|/) ?({_DIGITS})\)|\bout of (\d+):|\([01] ?=[^()]*, (\d+) ?=[a-z ]+\)"
)
_STATED_MAXIMUM = re.compile(rf"^max(?:imum)? (?:possible )?{_NAME}: ({_DIGITS})$", re.MULTILINE)
_SENTENCE_END = re.compile(r"[.!?] |\n")

# What leads up to a number that is supposed, reported or the measure of something else.
_NOT_MEANT = re.compile(
    r"^\W*(?:if(?! i (?:had|were|have) to)|unless|had|were)\b"
    r"|\b(?:says|claims|asserts|demands)\b(?:(?!\b(?:so|and|but|thus|hence|therefore)\b| - )[^,;(])*$"
    r"|\b(?:confidence|certainty|probability|max|maximum|minimum|highest|initial|starting|quoted)"
    rf"(?: possible| level)?(?: {_NAME})?(?: is| of)?\W*$"
)
# The same, where no label marks the number as a verdict.
_PART_OF_THE_WORK = re.compile(
    r"\b(?:expected|correct|right|true|actual|reference|given|\w+'s)(?: final)? (?:answer|value|result|output)"
    r"(?: is| was| should be)?\W*(?:boxed\W)?$"
    r"|\b(?:gives|gave|returns|prints|outputs|equals|should be|instead of"
    r"|passed|failed|errors|bugs|count)\W*(?:boxed\W)?$"
    r"|\b(?:(?:off|wrong|out|misses|missed|differs|high|low) by|(?:error|failure)(?: rate)?(?: is| of)?)(?: about)? $"
    r"|(?:not|n't|never|perfect \w+ would)(?! bad)(?: \w+){0,3} $"
)
_REJECTION = re.compile(
    r"(?<!\bnot )(?<!n't )(?<!\bno )(?<!nothing )(?<!nothing is )(?<!never )"
    r"\b(?:wrong|incorrect|inaccurate|invalid|false|untrue|mistaken|broken|fail(?:s|ed)?|disagree|nonsense)\b"
    r"|(?:\bnot|n't) (?:correct|right|true|accurate|valid|match|work)\b|^no[,.!]"
)
_LEAST_EMPHATIC_PERCENT = 90
_HEADING = re.compile(r"^(?:(?:\d+[.)]|#+) .*|(?:[\w&/]+ ){0,3}[a-z]+:?)$", re.MULTILINE)
_ENTRY = re.compile(rf"[-•] |\d+[.)] |(?!{_NAME})[a-z &/]{{1,30}}[:(]")
_CLOSING = re.compile(rf"\b(?:{_WHOLE}|conclusion|summary|verdict|correction)\b")


def read_verdict(reply: str, scale: float = 1.0) -> float | None:
    """The verdict as a share of full marks, not clamped, or `None` if the reply holds no clear one.

    A verdict that gives its own scale, as "4/5" and "80%" do, is read on that. Any other is divided by `scale`.
    """
    text = tidy(reply)
    for form in _FORMS:
        found = re.finditer(form.pattern, text, re.MULTILINE)
        matches = [match for match in found if _is_meant(text, match, is_labelled=form.is_labelled)]
        if form.last_wins and len(parts := set(_criteria(text, matches))) > 1:
            matches = [match for match in matches if match not in parts]
        if shares := [_share(text, match, scale) for match in matches]:
            return shares[-1] if form.last_wins or len(set(shares)) == 1 else None
    return _lone_verdict(text, scale)


def _lead_in(text: str, position: int) -> str:
    """The sentence up to `position`, or the line above if that ends in a colon."""
    before = text[max(0, position - 200) : position]
    end = len(before.rstrip("\n")) if before.rstrip("\n").endswith(":") else len(before)
    return _SENTENCE_END.split(before[:end])[-1] + before[end:]


def _is_meant(text: str, match: re.Match[str], *, is_labelled: bool) -> bool:
    lead_in = _lead_in(text, match.start("value"))
    if _NOT_MEANT.search(lead_in) or _is_emphasis(text, match):
        return False
    return is_labelled or not _PART_OF_THE_WORK.search(lead_in)


def _is_emphasis(text: str, match: re.Match[str]) -> bool:
    """Whether a bare percentage says how sure the judge is of a rejection, as in "This is wrong, 100%"."""
    if not match["percent"] or _decimal(match["value"]) < _LEAST_EMPHATIC_PERCENT:
        return False
    is_named = re.search("[a-z]", text[match.start() : match.start("value")])
    measures_merit = text.startswith((" correct", " accurate"), match.end())
    return not (is_named or measures_merit) and bool(_REJECTION.search(text))


def _criteria(text: str, matches: list[re.Match[str]]) -> Iterator[re.Match[str]]:
    """The matches that stand in a list or under a heading. Where there are several, each grades only a part."""
    start = 0
    for match in matches:
        line_start = text.rfind("\n", 0, match.start() + 1) + 1
        headings = _HEADING.findall(text[start:line_start])
        if entry := _ENTRY.match(text, line_start, match.end()):
            headings.append(entry[0])
        if headings and not _CLOSING.search(f"{headings[-1]} {match[0]}"):
            yield match
        start = match.end()


def _lone_verdict(text: str, scale: float) -> float | None:
    """The reply's only number, if it looks like a grade and not like a count."""
    masked = _STATED_SCALE.sub(lambda stated: "~" * len(stated[0]), text)
    match = _LONE_VALUE.search(masked)
    if match is None or re.search(r"\d", masked[: match.start()] + masked[match.end() :]):
        return None
    looks_like_grade = match["top"] or match["percent"] or "." in match["value"] or masked != text
    share = _share(text, match, scale) if looks_like_grade and _is_meant(text, match, is_labelled=False) else None
    return share if share is not None and 0 <= share <= 1 else None


def _share(text: str, match: re.Match[str], scale: float) -> float | None:
    top = "100" if match["percent"] else match["top"] or _stated_top(text, match.start("value"))
    full_marks = _decimal(top) if top else scale
    return to_finite(_decimal(match["value"]) / full_marks) if full_marks else None


def _stated_top(text: str, position: int) -> str | None:
    """The top of a scale that the verdict's own sentence states, as in "Score (0-10): 7", or a line next to it."""
    sentence = _lead_in(text, position) + _SENTENCE_END.split(text[position : position + 200])[0]
    stated = _STATED_SCALE.search(sentence) or _STATED_MAXIMUM.search(text, max(0, position - 50), position + 50)
    return stated[stated.lastindex or 0] if stated else None


def _decimal(digits: str) -> float:
    return float(digits.replace(",", "."))
