"""This module separates a model's thinking from its reply, so that a draft is never run or taken for the answer."""

import re
from dataclasses import replace

from rlmenv.llm.base import Reply

_NAME = r"think|thinking"
_LEADING_OPEN = re.compile(rf"\s*<({_NAME})>")
_TAG = re.compile(rf"<(/?)(?:{_NAME})>")
_FENCE = re.compile(r"[ \t]*(`{3,}|~{3,})([^`]*)")


class ThinkingReader:
    """A reader takes the thinking out of one model's replies."""

    def read(self, reply: Reply) -> Reply:
        """Give `reply` with any thinking moved from its text to its reasoning."""
        reasoning, text = split_reasoning(reply.text)
        return reply if text == reply.text else replace(reply, text=text, reasoning=reply.reasoning or reasoning)


def split_reasoning(text: str) -> tuple[str, str]:
    """Split a model's text into `(reasoning, reply)`. Text with no reasoning comes back unchanged.

    Reasoning is a `<think>` block that opens the text (all of the text, if it is never closed), or whatever precedes
    a lone `</think>`, which is what a model writes when its chat template has already opened the block. A tag inside
    code or a sentence is left alone.
    """
    thoughts, start = [], 0
    while opening := _LEADING_OPEN.match(text, start):
        end, start = _block_end(text, opening.end(), f"</{opening[1]}>")
        thoughts.append(text[opening.end() : end].strip())
    if not thoughts and (closing := _lone_closing_tag(text)):
        thoughts.append(text[: closing[0]].strip())
        start = closing[1]
    if not thoughts:
        return "", text
    return "\n\n".join(filter(None, thoughts)), text[start:].lstrip()


def _block_end(text: str, start: int, closing: str) -> tuple[int, int]:
    """The span of the block's closing tag, passing over any that the thinking merely quotes."""
    unquoted = re.compile(rf"(?<![`'\"]){closing}|{closing}(?![`'\"](?!``))").search(text, start)
    return unquoted.span() if unquoted else (len(text), len(text))


def _lone_closing_tag(text: str) -> tuple[int, int] | None:
    """The span of a closing tag that nothing opened, and that is not part of code or of a sentence."""
    if "</think" not in text:
        return None
    offset, fence = 0, ""
    for line in text.split("\n"):
        tag = _TAG.search(line)
        before = line[: tag.start()] if tag else line
        if marker := _FENCE.fullmatch(before):
            if not fence:
                fence = marker[1]
            elif marker[1].startswith(fence) and not marker[2].strip():
                fence, before = "", ""
        if tag and not fence:
            if not tag[1]:
                return None
            if _ends_a_thought(before, line[tag.end() :]):
                return offset + tag.start(), offset + tag.end()
        offset += len(line) + 1
    return None


def _ends_a_thought(before: str, after: str) -> bool:
    """`So it is 4.</think>` does. `The tag is </think>` and `split("</think>")` do not."""
    if not before.strip():
        return True
    quoted = before.count('"') % 2 or before.count("`") % 2 or before.endswith(("'", "(", "[", "="))
    if quoted or after.startswith(("'", ")", "]", ",", ".")):
        return False
    return not before[-1].isspace() or before.rstrip().endswith((".", "!", "?"))
