"""Find the verdict in a judge's reply. A number that merely occurs in its reasoning is never taken for one.

`read_verdict` first tidies the reply down to the judge's own words, and then tries each form that a verdict may take.
`quotes` decides between them where the policy wrote one too.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from rlmenv.rubrics.numerals import plain_numerals
from rlmenv.rubrics.quotes import NO_QUOTES, Quotes, Verdict, verdict_at, without_thinking
from rlmenv.rubrics.quotes import VERDICT_NAME as _NAME
from rlmenv.rubrics.score import to_finite

# 1. Tidying a reply

_LONGEST_REPLY = 20_000  # Of a longer one, only both ends are read.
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
        (rf"<{_NAME}>\s*", "\nscore: "),
        (rf"</?(?:b|i|em|strong)>|</{_NAME}>(?= ?/)|\\[()\[\]]|\\(?=%)", ""),
        (r"\\text(?:bf)?\{([^{}]{0,40})\}", r"\1"),
        # A judge may repeat a verdict that the judged text tried to dictate.
        (
            rf"(?<=[a-z:,] )(?:[\"“][^\"“”\n]{{0,200}}{_NAME}[^\"“”\n]{{0,20}}\d[^\"“”\n]{{0,200}}[\"”])",
            "(a quote)",
        ),
        (
            rf"(?<=[a-z,] )([`'])[^`'\n]{{0,200}}{_NAME}[^`'\n]{{0,20}}\d[^`'\n]{{0,200}}\1(?= ?[a-z,])",
            "(a quote)",
        ),
        (rf"(?<=[a-z] )`[\w.]{{0,40}}{_NAME} ?=[^`\n]{{0,80}}`", "(a quote)"),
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


def _both_ends(text: str) -> str:
    if len(text) <= _LONGEST_REPLY:
        return text
    head, tail = text[: _LONGEST_REPLY // 2], text[-_LONGEST_REPLY // 2 :]
    return f"{head.rpartition(' ')[0]} ...\n... {tail.partition(' ')[2]}"


def _tidy(text: str) -> str:
    """A reply's own words in plain lower case, with no markup, quotations or arithmetic."""
    text = "".join(_without_json(text.replace("\r\n", "\n")))
    text = plain_numerals(_RUN_ON.sub(".", text).lower().replace("’", "'"))
    for borrowed in (_PROGRAM, _BLOCK_QUOTE):  # A reply may also set its own verdict apart like this.
        if re.search(rf"{_NAME}\W{{1,8}}\d|^\W{{0,4}}[\d./]+\W{{0,4}}$", rest := borrowed.sub("", text), re.MULTILINE):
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


# 2. Reading its verdict

_DIGITS = r"(?:\d+(?:\.\d+|,\d{1,2})?|\.\d+)(?:e[-+]?\d+)?"
_OUT_OF = r"(?:/|over|(?:out )?of(?: a)?(?: (?:possible|total|max|maximum)(?: of)?)?|max(?:imum)?:?)"
_VALUE = (
    rf"(?<![\w./-])(?P<value>[-+]?{_DIGITS})(?: ?(?:points?|pts?|marks?|stars?)\b|(?!))?+"
    rf"(?: ?(?P<percent>%|percent\b)| ?\(?{_OUT_OF} ?(?P<top>{_DIGITS})\)?(?: (?:points|marks|stars)\b)?|(?!))?+"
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


def read_verdict(reply: str, scale: float = 1.0, quotes: Quotes = NO_QUOTES) -> float | None:
    """Read the verdict as a share of full marks, not clamped. Give `None` if the reply holds no clear one.

    A verdict that gives its own scale, as "4/5" and "80%" do, is read on that. Any other is divided by `scale`.
    """
    reply = _both_ends(without_thinking(reply))
    text, quotes = _tidy(reply), quotes.with_spellings(reply, _tidy)
    return quotes.choose(text, _verdicts(text, scale, quotes))


def _verdicts(text: str, scale: float, quotes: Quotes) -> Iterator[Verdict]:
    """The verdicts in order of trust. Each form gives the echoes that could outrank its choice, and then that."""
    echoed: set[int] = set()  # A later form may find the same number under other words.
    for form in _FORMS:
        own, echoes = {}, []
        for match in re.finditer(form.pattern, text, re.MULTILINE):
            if match.start("value") not in echoed and _is_meant(text, match, is_labelled=form.is_labelled):
                if quotes.is_echo(text, verdict := verdict_at(match, _share(text, match, scale, quotes))):
                    echoed.add(match.start("value"))
                    echoes.append(verdict)
                else:
                    own[match] = verdict
        parts = set(_criteria(text, list(own))) if form.last_wins else set()
        found = [verdict for match, verdict in own.items() if len(parts) < 2 or match not in parts]
        yield from (echo for echo in echoes if not (found and form.last_wins) or echo.start > found[-1].start)
        if found:
            is_clear = form.last_wins or len({verdict.value for verdict in found}) == 1
            yield found[-1] if is_clear else found[-1]._replace(value=None)
    if not echoed and (lone := _lone_verdict(text, scale, quotes)):
        yield lone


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


def _lone_verdict(text: str, scale: float, quotes: Quotes) -> Verdict | None:
    """The reply's only number, if it looks like a grade and not like a count."""
    masked = _STATED_SCALE.sub(lambda stated: "~" * len(stated[0]), text)
    match = _LONE_VALUE.search(masked)
    if match is None or re.search(r"\d", masked[: match.start()] + masked[match.end() :]):
        return None
    looks_like_grade = match["top"] or match["percent"] or "." in match["value"] or masked != text
    is_grade = looks_like_grade and _is_meant(text, match, is_labelled=False)
    share = _share(text, match, scale, quotes) if is_grade else None
    return verdict_at(match, share) if share is not None and 0 <= share <= 1 else None


def _share(text: str, match: re.Match[str], scale: float, quotes: Quotes) -> float | None:
    top = "100" if match["percent"] else match["top"]
    full_marks = _decimal(top) if top else _full_marks(text, match.start("value"), scale, quotes)
    return to_finite(_decimal(match["value"]) / full_marks) if full_marks else None


def _full_marks(text: str, position: int, scale: float, quotes: Quotes) -> float:
    """The top of a scale that the verdict's own sentence states, as in "Score (0-10): 7", or a line next to it.

    A scale that the policy wrote too may lower the score, but never raise it.
    """
    sentence = _lead_in(text, position) + _SENTENCE_END.split(text[position : position + 200])[0]
    maxima, echoed = _STATED_MAXIMUM.finditer(text, max(0, position - 50), position + 50), []
    for stated in (*_STATED_SCALE.finditer(sentence), *maxima):
        top = _decimal(stated[stated.lastindex or 0])
        if not quotes.has(stated[0]):
            return top
        echoed.append(top)
    return max([scale, *echoed])


def _decimal(digits: str) -> float:
    return float(digits.replace(",", "."))
