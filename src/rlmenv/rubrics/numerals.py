"""Read the one number that a text states, and tell it from a number in an expression or a hedge."""

import itertools
import re
from decimal import Decimal
from fractions import Fraction

LONGEST_TEXT = 200_000
UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Kana and Han: each character counts as a word.

_LONGEST_NUMBER = 1000
_MOST_MENTIONS = 1000
_REACH = 40  # The characters on each side of a number that can change its meaning.
_MAGNITUDES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_CURRENCY = "$€£¥"

_PLAIN_FORMS = {ord("−"): "-", **{wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}}
_TEX_FRACTION = re.compile(r"(?<!\d)\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_MINUS_DASH = re.compile(r"(?<![\w%])[–‐‑](?=\.?\d)")
_THIN_GROUPING = re.compile(r"(?<=\d)(?:\{,\}|\\,|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))")
_MARKUP = re.compile(r"</?[A-Za-z_]+>|[-=]>|^>(?= )")  # Its brackets are no "more than".
_TEX_STYLE = re.compile(
    r"\\(?:boxed|[fm]box|text(?:bf|it|rm|tt|sf)?|math(?:bf|it|rm|tt|sf)|bm|boldsymbol|underline)(?= ?\{)"
)
_TEX_LAYOUT = re.compile(
    r"\\(?:left|right|displaystyle|q?quad|approx|sim|[lR]?(?:ong)?rightarrow|Rightarrow|to|implies|therefore|bf|rm|"
    r"[Ll]arge|euro|pounds|(?:text)?degree|Omega|mu(?=[ ,\\]*\{? ?[gmsAFL]\b)|(?:begin|end)\{\w+\*?\})(?![A-Za-z])"
    r"|\^\{?\\circ\}?|\\[][(),;:! \\]"
)
_BLANKS = re.compile(r"[^\S\n]+")

_NUMBER = re.compile(
    rf"""(?<![^\W{UNSPACED}])(?<!(?<!\.)\.)(?<![A-Za-z]-)
    (?P<minus>(?:-|(?i:minus|negative)[ ])\**\{{?\\?[{_CURRENCY}]?)?
    (?P<digits>(?:[1-9]\d{{0,2}}(?:,\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|(?<!\.)\.\d+)
    (?P<exponent>[eE][-+]?\d+)?
    (?:[ ]?/[ ]?(?P<divisor>\d+)(?!\.?\d))?
    (?P<magnitudes>(?:[ -]?(?i:{"|".join(_MAGNITUDES)})s?\b)*)
    (?P<run_on>[.,_]\d)?""",
    re.VERBOSE,
)

# The parts of an expression.
_SYMBOL = r"(?:(?<![Α-ώ])[α-κλνξπ-ω](?![Α-ώ])|[∞√∛])"  # No letter of a Greek word, nor mu, which starts a unit.
_FUNCTION = r"(?i:sqrt|cbrt|log|ln|lg|exp|(?:a|arc)?(?:sin|cos|tan)h?|cot|factorial|gamma)"
_CONSTANT = rf"(?:{_SYMBOL}|\\[A-Za-z]{{2}}|(?i:pi|tau|phi|theta)(?![A-Za-z])|(?:math|np)\.|{_FUNCTION}[ ]?[(\d])"
_LETTER = r"(?![aAI][ ]\w)[A-Za-z](?![\w'’]|[-.&][A-Za-z])"  # Not the start of "a day", "T-shirts" or "p.m.".
_UNIT_LETTER = r"[smhglLVWACFJN]"
_SPACED_UNIT = rf"(?:{_UNIT_LETTER}|(?<=[ ])[dtK])"  # Next to a number, these three are a variable or a size.
_VARIABLES = rf"(?:(?!{_UNIT_LETTER})[A-Za-z]|[xyz]{{2,3}}|abc?)(?![A-Za-zÀ-ɏ])"
_NUMBER_WORD = r"(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]{3,5}teen|twenty)"
_OPERAND = rf"[ ]?[{{$]*(?:\d|\(|{_CONSTANT}|{_LETTER})"

_CHANGES_NEXT = re.compile(
    rf"""(?:
        [<>≤≥≠±∓⩽⩾^×÷]=? | {_SYMBOL}=? | != | \\[A-Za-z]{{2,}} | \+/?-
      | [\w)}}]/ | [\w)}}][ ]?\+(?=[ ]) | [\w)}}][ ]\*\*?(?=[ ])
      | (?:(?<![\w'’])(?:[b-z]|pi)|[\d)])(?:[ ]?[+/·]|\*\*?|[ ]-|-(?=[ ])) | [-+][ ]?[a-z]\)(?=\Z)
      | (?<![\w'’\\])[a-z](?=\() | \b{_FUNCTION}(?=[ ]?[(\s])
      | [^\W\d]_(?=\{{) | [}}\]](?=\{{) | (?<!\w)-(?=\() | \d[ ]?[x%](?=[ ]?\Z) | \d:(?=\Z)
      # After another word these may be no hedge: "It adds up to 5."
      | (?i:(?:\A|[:=]|\b(?:is|are|was|were|just|well))[ *]*(?:up[ ]to|over|under|above|below))
      | (?i:\b(?:
            not(?:[ ](?:be|equal(?:[ ]to)?|exactly|quite))? | \w+n['’]t(?:[ ](?:be|equal))? | cannot[ ]be | never
          | (?:more|less|fewer|greater|larger|smaller|bigger|higher|lower|other|rather)[ ]than(?:[ ]or[ ]equal[ ]to)?
          | at[ ](?:least|most) | upwards[ ]of | exceed(?:s|ing)? | except | \d[ ]over
          | anything[ ]but | a[ ]multiple[ ]of | (?:root|square|cube|half|factorial|log)[ ]of
          | twice | half | plus | (?:divided|multiplied)[ ]by | \d[ ](?:times|mod) | power[ ]of
          | between | {_NUMBER_WORD}[ ](?:or|to)
        ))
    )[ ({{*\\{_CURRENCY}]*\Z""",
    re.VERBOSE,
)
_CHANGES_PREVIOUS = re.compile(
    rf"""{_VARIABLES} | \({_OPERAND} | \)!
      | [ )}}{{]*(?:
            [\^×÷+±²³¹⁰-⁹¼-¾⅐-⅞百千万億亿] | {_CONSTANT} | (?!{_SPACED_UNIT}){_LETTER}(?![ ][a-z]{{2}})
          | (?:[-–*·⋅<>≤≥≠]|\*\*(?![ ](?:[(\d]|[A-Za-z][ ]))|[<>]=|//|/(?![ ]?[smhglLd]\b)){_OPERAND}(?![ ]?[a-z]{{2}})
          | \*[ ][\w(] | \*[a-z_]+[(.]
          | (?i:
                bn|mn|dozen|lakhs?|crores?|(?:{"|".join(_MAGNITUDES)}|quadrillion)(?:th)?s?|thirds|tenths|halves
              | squared|cubed|factorial|plus|and[ ]a[ ]half|to[ ]the[ ]power|(?:divided|multiplied)[ ]by
              | (?:times|minus|over)(?=[ ](?:{_CONSTANT}|[b-z]\b))
              | or[ ](?:more|less|fewer|greater|higher|lower|above|below|over|under)|at[ ](?:least|most)
              | (?:or|to)[ ]{_NUMBER_WORD}
            )\b
        )""",
    re.VERBOSE,
)
_IN_A_SENTENCE = re.compile(r"(?:[^\W\d]{2}|[^\0-\x7f])[ *$:]*\Z")


def plain_numerals(text: str) -> str:
    """Rewrite typeset numbers in ASCII: full-width forms, minus signs, TeX's fractions, thin spaces."""
    text = _MINUS_DASH.sub("-", text.translate(_PLAIN_FORMS))
    return _TEX_FRACTION.sub(r"\1/\2", _THIN_GROUPING.sub(",", text))


def read_number(value: object) -> Fraction | None:
    """Read the one number in `value`, exactly.

    Give `None` if there is none, or several, as in a list of guesses, or if it is part of an expression or a hedge.
    """
    mentions = _mentions(value)
    return _value(mentions[0]) if mentions and all(map(_stands_alone, mentions)) else None


def is_expression(value: object) -> bool:
    """Tell whether `value` holds one number, but as part of an expression or a hedge."""
    return not all(map(_stands_alone, _mentions(value)))


def _mentions(value: object) -> list[re.Match[str]]:
    """Find the numbers in `value`, if they are all the same number."""
    if isinstance(value, bool) or len(text := str(value).strip()) > LONGEST_TEXT:
        return []
    text = plain_numerals(_MARKUP.sub(" ", text))
    text = _BLANKS.sub(" ", _TEX_LAYOUT.sub(" ", _TEX_STYLE.sub("", text)))
    mentions = list(itertools.islice(_NUMBER.finditer(text), _MOST_MENTIONS + 1))
    if not 0 < len(mentions) <= _MOST_MENTIONS or (first := _value(mentions[0])) is None:
        return []
    return mentions if all(_value(mention) == first for mention in mentions[1:]) else []


def _value(match: re.Match[str]) -> Fraction | None:
    exponent = match["exponent"] or ""
    if match["run_on"] or len(match[0]) > _LONGEST_NUMBER or len(exponent) > len("e-308"):
        return None
    if (divisor := int(match["divisor"] or 1)) == 0:
        return None
    size = Fraction(Decimal(match["digits"].replace(",", "") + exponent)) / divisor
    for name, factor in _MAGNITUDES.items():
        size *= factor ** match["magnitudes"].lower().count(name)
    return -size if match["minus"] else size


def _stands_alone(match: re.Match[str]) -> bool:
    text, (start, end) = match.string, match.span()
    before, after = text[max(0, start - _REACH) : start], text[end : end + _REACH]
    is_factorial = after.startswith("!") and not _IN_A_SENTENCE.search(before)  # "It is 5!" only exclaims.
    return not (is_factorial or _CHANGES_NEXT.search(before) or _CHANGES_PREVIOUS.match(after))
