"""This module separates a model's thinking from its reply, so that a draft is never run or taken for the answer."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Self

from rlmenv.llm.base import Reply
from rlmenv.llm.markup import THINKING_FORMS, THOUGHT_OPENING, ThinkingForm

_MOST_THOUGHTS = 32
_MOST_TAGS_IN_A_LINE = 8
_LATER_MARKS = [(mark, form) for form in THINKING_FORMS for mark in form.marks[1:]]
_FENCE = re.compile(r"[ \t]*+(`{3,}+|~{3,}+)([^`]*)")
_QUOTES = ("`", "'", '"')
_CLOSING_QUOTE = re.compile(r"""[`'"](?!``)""")
_OPEN_AT_THE_END = re.compile(rf"(?:{THOUGHT_OPENING})\s*\Z")


class SampledReply(Reply):
    """A reply from weights in this process. We saw its prompt, so it is certain that no thinking is left in it."""

    __slots__ = ()

    @classmethod
    def of(cls, written: str, prompt: list[int], ids: list[int], truncated: bool, cached_tokens: int = 0) -> Self:
        """Make the reply whose `ids` spell `written`, reasoning included."""
        reasoning, text = split_reasoning(written, cut_off=truncated)
        return cls(
            text, len(prompt), len(ids), truncated=truncated, reasoning=reasoning, cached_input_tokens=cached_tokens
        )


class ThinkingReader:
    """A reader takes the thinking out of one model's replies.

    Many chat templates open the thought in the prompt, so the reply has only a closing tag. If the limit cuts such a
    thought, nothing in the text shows what it is. So a reader remembers how the model's last whole reply was written.
    """

    def __init__(self) -> None:
        self._starts_in_thought = False
        self._is_plain = False

    def read(self, reply: Reply, *, if_in_doubt: bool = False) -> Reply:
        """Give `reply` with any thinking moved from its text to its reasoning. Reading it again changes nothing.

        With `if_in_doubt`, a reply that was cut off counts as thinking unless something shows that it is not.
        """
        if isinstance(reply, SampledReply):
            return reply
        reasoning, text = split_reasoning(reply.text, cut_off=reply.truncated)
        if reply.reasoning:
            self._is_plain = False
        elif text != reply.text:
            self._starts_in_thought = bool(reasoning) and not _leading_header(reply.text)
            self._is_plain = not reasoning
        elif not text.strip():
            return reply
        elif not reply.truncated:
            self._starts_in_thought, self._is_plain = False, True
        elif self._starts_in_thought or (if_in_doubt and not self._is_plain and not _FENCE.match(text.lstrip())):
            reasoning, text = text.strip(), ""
        return reply if text == reply.text else replace(reply, text=text, reasoning=reply.reasoning or reasoning)

    def recall(self, reasoning: str) -> None:
        """Take up from a reply that a trace holds. That does not say how its thought began, so assume the worst."""
        self._starts_in_thought, self._is_plain = bool(reasoning), not reasoning


def split_reasoning(text: str, *, cut_off: bool = False) -> tuple[str, str]:
    """Split a model's text into `(reasoning, reply)`. Text with no reasoning comes back unchanged.

    Reasoning is a thought that opens the text (all of the text, if it is never closed), or whatever precedes a lone
    closing tag, which is what a model writes when its chat template has already opened the thought. A tag inside code
    or a sentence is left alone. The reply has no reasoning left to split off.
    """
    thoughts: list[str] = []
    for _ in range(_MOST_THOUGHTS):
        parts = _split_at_headers(text, cut_off) or _split_at_lone_closing(text)
        if parts is None:
            break
        thoughts += parts[0]
        text = parts[1]
    else:  # Each round reads the text once, so their number has a bound.
        thoughts.append(text)
        text = ""
    return "\n\n".join(filter(None, map(str.strip, thoughts))), text


def is_blank(reply: Reply) -> bool:
    """Say whether a model spent a call on thinking, or reached its limit, and wrote no reply. Silence is not that."""
    return not reply.text.strip() and (reply.truncated or bool(reply.reasoning))


def why_blank(reply: Reply) -> str:
    """Tell the user why a model wrote no reply, and what to change."""
    if reply.truncated:
        return (
            "It reached the reply limit before it had finished thinking. Raise max_tokens (--max-tokens), or have it "
            "think less: reasoning_effort (--reasoning-effort), or thinking=False (--no-thinking)."
        )
    return (
        "All of its text was reasoning, which is never run. If the server put it in the reasoning field, check that "
        "the server's reasoning parser fits this model. Otherwise try thinking=False (--no-thinking)."
    )


def open_thought(prompt: str) -> str:
    """Give the header of the thought that a chat template has opened at the end of `prompt`, or else ""."""
    opening = _OPEN_AT_THE_END.search(prompt)
    return opening[0] if opening else ""


def later_thoughts(text: str) -> Iterator[tuple[int, int]]:
    """Give the span of each closed thought that begins a line of a reply. It may be in a string, or an example."""
    for form in _forms_in(text):
        start = None
        for header in _headers(form, text):
            if start is None and header["thought"] and text[header.start() - 1 : header.start()] == "\n":
                start = header.start()
            elif start is not None and header["reply"]:
                yield start, header.end()
                start = None


def _forms_in(text: str) -> list[ThinkingForm]:
    return list(dict.fromkeys(form for mark, form in _LATER_MARKS if mark in text))


def _headers(form: ThinkingForm, text: str, start: int = 0) -> Iterator[re.Match[str]]:
    """The form's headers in `text`, but for those that it merely quotes."""
    for header in form.header.finditer(text, start):
        if not (text.endswith(_QUOTES, 0, header.start()) and _CLOSING_QUOTE.match(text, header.end())):
            yield header


def _leading_header(text: str) -> tuple[ThinkingForm, re.Match[str]] | None:
    text = text.lstrip()
    return next(((form, header) for form in THINKING_FORMS if (header := form.header.match(text))), None)


def _split_at_headers(text: str, cut_off: bool) -> tuple[list[str], str] | None:
    """Divide a text that begins with a header into its thoughts and the rest."""
    if not (leading := _leading_header(text)):
        return None
    form, header = leading
    text, headers = header.string, [header]
    later = _headers(form, text, header.end())
    while not headers[-1]["reply"] and (following := next(later, None)):
        headers.append(following)
    # An ordinary text may begin with such a word. As a header, it runs straight into the first sentence.
    is_cut_thought = cut_off and text[header.end() : header.end() + 1].isupper()
    if form.is_words and header["thought"] and len(headers) == 1 and not is_cut_thought:
        return None
    for ending in form.endings:
        if text.rstrip().endswith(ending):
            text = text.rstrip().removesuffix(ending)
    thoughts, shown = [], []
    for header, end in zip(headers, [*(each.start() for each in headers[1:]), None], strict=True):
        body = text[header.end() : end]
        if header["thought"]:
            thoughts.append(body)
        else:
            shown.append(f"<tool_call>{body}</tool_call>" if header["call"] else body)
    return thoughts, "\n".join(shown).lstrip()


def _split_at_lone_closing(text: str) -> tuple[list[str], str] | None:
    """Give the thought that the template opened, and the rest from its closing tag on."""
    starts = [start for form in _forms_in(text) if (start := _lone_closing(form, text)) is not None]
    return ([text[: min(starts)]], text[min(starts) :]) if starts else None


def _lone_closing(form: ThinkingForm, text: str) -> int | None:
    """Where a closing tag stands that nothing opened, and that is not part of code or of a sentence."""
    offset, fence, is_opened = 0, "", False
    in_fence = None  # A draft's fence may never be closed, and then a tag after it is no part of any code.
    for line in text.split("\n"):
        tags = list(islice(_headers(form, line), _MOST_TAGS_IN_A_LINE)) if form.mark.search(line) else []
        start = 0
        if marker := _FENCE.fullmatch(line, 0, tags[0].start() if tags else len(line)):
            if not fence:
                fence = marker[1]
            elif marker[1].startswith(fence) and not marker[2].strip():
                fence, in_fence, start = "", None, marker.end()
            elif marker[1] == fence and in_fence is not None:
                break
        for tag in tags:
            if tag["thought"] and not form.is_words:
                is_opened = True
            elif tag["reply"] and is_opened:
                is_opened = False
            elif tag["reply"] and _ends_a_thought(line[start : tag.start()], line[tag.end() :]):
                if not fence:
                    return offset + tag.start()
                if in_fence is None and not line[: tag.start()].strip():
                    in_fence = offset + tag.start()
        offset += len(line) + 1
    return in_fence


def _ends_a_thought(before: str, after: str) -> bool:
    """`So it is 4.</think>` does. `The tag is </think>` and `split("</think>")` do not."""
    if not before.strip():
        return True
    quoted = before.count('"') % 2 or before.count("`") % 2 or before.endswith(("'", "(", "[", "="))
    if quoted or after.startswith(("'", ")", "]", ",", ".")):
        return False
    return not before[-1].isspace() or before.rstrip().endswith((".", "!", "?"))
