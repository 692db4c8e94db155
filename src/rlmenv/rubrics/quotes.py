"""Tell a judge's own words from those that it quotes from the policy.

Texts are compared word by word, so a quotation is found whatever its case, wrapping, markup or JSON escapes. A verdict
that the policy wrote too is an *echo*. It may be a quotation, or the judge may have come to the same words, and that
cannot always be told. So an echo may lower a score but never raise it, and is the verdict only where it stands alone.
"""

import copy
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise, takewhile
from typing import NamedTuple, Self

from rlmenv.llm.base import Reply
from rlmenv.llm.markup import THINKING_FORMS, THOUGHT_OPENING

VERDICT_NAME = r"(?:score|rating|grade|verdict|reward)"

_WORD = re.compile(r"[A-Za-z]+|\d+(?:\.\d+)?|[^\W_]|[\[\]{}%/]")  # In other scripts, each letter is a word.
_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|[nrt])")
_PIECE = re.compile(r".{1,16384}[A-Za-z\d.]*", re.DOTALL)  # It never ends inside a word or an escape.
_LETTER = re.compile(r"[^\W\d_]")
_NEARBY = 80  # Characters that are read on each side of a verdict.
_LONGEST_VERDICT = 12  # In words.
_MOST_READINGS = 16
_QUOTATION = "(a quote)"

_OPENING_TAG = re.compile(THOUGHT_OPENING, re.IGNORECASE)
_CLOSING_TAG = re.compile("|".join(f"{form.reply}|{form.remark}|{form.call}" for form in THINKING_FORMS), re.IGNORECASE)
# The policy's texts may be huge, so they are searched only for the literal parts of these.
_MARKS = {mark.lower() for form in THINKING_FORMS for mark in form.marks}
_CLOSING_MARKS = {mark.lower() for form in THINKING_FORMS for mark in form.marks[1:]}

_OPENS_QUOTATION = re.compile(r"""(?:[^\W\d]:?\s+[(*]*["'“‘«`]|:\**[ \t]*\r?\n|\n[ \t]*>)\W*\Z""")
_CLOSES_QUOTATION = re.compile(r"""[.!]?["'”’»`],? [a-z]""")
_OWN_HEADING = re.compile(rf"(?:\b[Mm]y \w+|\b(?i:{VERDICT_NAME}))\W*\Z")
_IN_SENTENCE = re.compile(r"[^\W\d]:?[ \t]+[(*]*\Z")
_SENTENCE_GOES_ON = re.compile(r",? [a-z]")


class Verdict(NamedTuple):
    """Something in a text that reads as a verdict, with its label. `value` is `None` if it is unclear."""

    value: float | None
    start: int
    end: int


class Quotes:
    """What one reply has in common with the texts of the policy's that the judge was shown. It takes linear time."""

    def __init__(self, reply: str = "", shown: Iterable[str] = ()) -> None:
        self._shown = list(shown)
        self._has_tag = _has_mark(self._shown, _MARKS)
        self._has_closing_tag = _has_mark(self._shown, _CLOSING_MARKS)
        self._words: set[str] = set()
        self._pairs: set[tuple[str, str]] = set()
        self._whole_words: set[str] = set()  # The texts that are just one word.
        in_reply = set(pairwise(["", *_words(reply)]))
        words_in_reply = {word for _, word in in_reply}
        for text in self._shown:
            last, count = "", 0
            for word in _words(text):
                if word in words_in_reply:
                    self._words.add(word)
                    if (last, word) in in_reply:
                        self._pairs.add((last, word))
                last, count = word, count + 1
            if count == 1:
                self._whole_words.add(last)

    def with_spellings(self, reply: str, respell: Callable[[str], str]) -> Self:
        """Make a copy for a reader that rewrites `reply`, so that it knows each shared passage in its new form too."""
        twin = copy.copy(self)
        twin._pairs, twin._words = set(self._pairs), set(self._words)
        for passage in set(self._shared_passages(reply)):
            words = list(_words(respell(passage)))
            twin._pairs.update(pairwise(words))
            twin._words.update(words)
        return twin

    def _shared_passages(self, reply: str) -> Iterator[str]:
        start = None
        for left, right in pairwise(_WORD.finditer(_unescaped(reply) + " end")):
            is_shared = (left[0].lower(), right[0].lower()) in self._pairs and right.end() <= len(reply)
            if is_shared and start is None:
                start = max(0, left.start() - 1)  # With the mark that it may begin with, such as a tag's bracket.
            elif not is_shared and start is not None:
                yield reply[start : left.end() + 1]
                start = None

    # Whole quotations and thinking tags

    def without_whole_texts(self, reply: str) -> str:
        """Take each plain quotation of a whole text out of `reply`. Quotations of a part are left to `choose`."""
        for text in self._shown:
            words = list(islice(_words(text), len(reply) + 1))
            if len(words) > 1 and (len(words) > _LONGEST_VERDICT or _LETTER.search(text)):
                reply = "".join(_without(reply, words))
        return reply

    def read(self, reply: str, reader: Callable[[str], float | None]) -> float | None:
        """Read `reply` so that no thinking tag of the policy's can hide the verdict, or bring out a draft of it."""
        is_thinking = bool(_OPENING_TAG.match(reply.lstrip()))
        if self._has_tag:
            reply = _OPENING_TAG.sub("(think)\n", reply)
        if not (self._has_closing_tag and _CLOSING_TAG.search(reply)):
            return reader(reply)
        # Any closing tag may be the judge's own, or none. The lowest reading counts.
        parts = _CLOSING_TAG.split(_OPENING_TAG.sub("", reply))
        cuts = list(range(1, len(parts)))
        del cuts[_MOST_READINGS // 2 : -_MOST_READINGS // 2]
        whole, *tails = (reader("\n(/think)\n".join(parts[cut:])) for cut in (0, *cuts))
        if whole is None:
            return None
        return min((value for value in ([] if is_thinking else [whole]) + tails if value is not None), default=whole)

    # Echoes

    def has(self, text: str) -> bool:
        """Tell whether the policy wrote all of `text`, which is several words of the reply."""
        return self._pairs.issuperset(pairwise(_words(text)))

    def is_echo(self, text: str, verdict: Verdict) -> bool:
        """Tell whether the policy wrote this verdict too."""
        phrase = list(_words(text[verdict.start : verdict.end]))
        names = [index for index, word in enumerate(phrase[:-1]) if re.fullmatch(VERDICT_NAME, word)]
        phrase = phrase[max(names, default=0) :]  # The judge's "final" before the policy's "score: 10" changes nothing.
        if len(phrase) != 1:
            return bool(phrase) and self._pairs.issuperset(pairwise(phrase))
        # One word or number may be anywhere in a long answer by chance.
        is_pointed_at = any(self._shared_neighbours(text, verdict)) or _is_introduced(text, verdict.start, verdict.end)
        return phrase[0] in self._whole_words or (phrase[0] in self._words and is_pointed_at)

    def choose(self, text: str, verdicts: Iterable[Verdict]) -> float | None:
        """Give the judge's verdict, from all that `text` holds in order of trust, or `None` if it gave none."""
        echoes: list[Verdict] = []
        for verdict in verdicts:
            if not self.is_echo(text, verdict):
                if verdict.value is None:
                    return None
                if _stands_alone(text, verdict):
                    echoes = [echo for echo in echoes if not self._is_quotation(text, echo, verdict)]
                return min(found.value for found in (verdict, *echoes) if found.value is not None)
            echoes.append(verdict)
        values = [echo.value for echo in echoes if echo.value is not None]
        return min(values, default=None) if any(self._may_be_own(text, echo) for echo in echoes) else None

    def _is_quotation(self, text: str, echo: Verdict, own: Verdict) -> bool:
        """An echo after the judge's own verdict may be its correction, unless it is set off as a quotation."""
        is_before = echo.end <= own.start
        return _is_introduced(text, echo.start, echo.end) or (is_before and not self._may_be_own(text, echo))

    def _may_be_own(self, text: str, echo: Verdict) -> bool:
        before, after = self._shared_neighbours(text, echo)
        # A judge's "Yes, the answer..." may well begin as the policy's "Yes, the capital..." does.
        is_one_word = len(list(_words(text[echo.start : echo.end]))) == 1
        is_in_passage = before + after > 2 if is_one_word else before > 0 or after > 1
        return not is_in_passage and _stands_alone(text, echo)

    def _shared_neighbours(self, text: str, verdict: Verdict) -> tuple[int, int]:
        """How many words before the verdict, and how many after it, go on as the policy's text does."""
        phrase = list(_words(text[verdict.start : verdict.end]))
        before = [*_words(text[max(0, verdict.start - _NEARBY) : verdict.start]), *phrase[:1]]
        after = [*phrase[-1:], *_words(text[verdict.end : verdict.end + _NEARBY])]
        sides = reversed(list(pairwise(before))), pairwise(after)
        left, right = (len(list(takewhile(self._pairs.__contains__, pairs))) for pairs in sides)
        return left, right


def as_written(reply: Reply, shown: list[str]) -> str:
    """Give a reply's text. A client or a server may have taken a quoted tag for the edge of the model's thinking."""
    if not reply.reasoning or not _has_mark(shown, _MARKS):
        return reply.text
    if not reply.text:
        return reply.reasoning
    return f"{reply.reasoning}</think>{reply.text}" if _has_mark(shown, _CLOSING_MARKS) else reply.text


def _has_mark(texts: list[str], marks: set[str]) -> bool:
    return any(mark in text for text in map(str.lower, texts) for mark in marks)


def without_thinking(reply: str) -> str:
    """Drop all before the last closing tag, and all after an opening tag that is never closed."""
    return _OPENING_TAG.split(_CLOSING_TAG.split(reply)[-1], maxsplit=1)[0]


def _unescaped(text: str) -> str:
    """`text` without JSON's escapes, and with every word in its place."""
    return _ESCAPE.sub(lambda escape: (chr(int(escape[1], 16)) if escape[1] else "").ljust(len(escape[0])), text)


def _words(text: str) -> Iterator[str]:
    """Piece by piece, since one search through megabytes would hold up every other thread."""
    for piece in _PIECE.finditer(text):
        yield from map(str.lower, _WORD.findall(_unescaped(piece[0])))


def _without(reply: str, quoted: list[str]) -> Iterator[str]:
    """The pieces of `reply`, with a mark for each run of the words `quoted` that cannot be the judge's verdict."""
    flat, wanted = f" {' '.join(_words(reply))} ", f" {' '.join(quoted)} "
    places = _WORD.finditer(_unescaped(reply))
    searched = done = 0
    while (found := flat.find(wanted, searched)) >= 0:
        for _ in range(flat.count(" ", searched, found)):
            next(places)
        start = next(places).start()
        for _ in quoted[1:]:
            end = next(places).end()
        searched = found + len(wanted) - 1
        if len(quoted) > _LONGEST_VERDICT or _is_introduced(reply, start, end):
            yield reply[done:start] + _QUOTATION
            done = end
    yield reply[done:]


def _is_introduced(text: str, start: int, end: int) -> bool:
    """Whether a passage is in quotation marks, in a block quote, or below a line that ends in a colon."""
    before = text[max(0, start - _NEARBY) : start]
    is_set_off = _OPENS_QUOTATION.search(before) or _CLOSES_QUOTATION.match(text, end)
    return bool(is_set_off) and not _OWN_HEADING.search(before)


def _stands_alone(text: str, verdict: Verdict) -> bool:
    """Whether a verdict is neither introduced as a quotation nor a part of some other sentence."""
    _, start, end = verdict
    before = text[max(0, start - _NEARBY) : start]
    is_in_sentence = _IN_SENTENCE.search(before) and not _OWN_HEADING.search(before)
    # A number with no label of its own may end a sentence: "It is right, so 10."
    may_end_it = not (_LETTER.search(text, start, end) or _SENTENCE_GOES_ON.match(text, end))
    return (may_end_it or not is_in_sentence) and not _is_introduced(text, start, end)


def verdict_at(match: re.Match[str], value: float | None) -> Verdict:
    """Make the verdict for a pattern's match, without the marks and spaces around it."""
    words = list(_WORD.finditer(match.string, *match.span()))
    return Verdict(value, words[0].start(), words[-1].end()) if words else Verdict(value, *match.span())


NO_QUOTES = Quotes()
