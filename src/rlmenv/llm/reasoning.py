"""Separate a model's thinking from its reply, so that a draft is never run or taken for the answer."""

import re

_NAME = r"think|thinking"
_LEADING_OPEN = re.compile(rf"\s*<({_NAME})>")
_TAG = re.compile(rf"<(/?)(?:{_NAME})>")
_FENCE = re.compile(r"[ \t]*(`{3,}|~{3,})([^`]*)")


def split_reasoning(text: str) -> tuple[str, str]:
    """Return `(reasoning, reply)`. Text with no reasoning comes back unchanged.

    Reasoning is a `<think>` block that opens the text (all of the text, if it is never closed), or whatever precedes
    a lone `</think>`, which is what a model writes when its chat template has already opened the block. A tag inside
    code or a sentence is left alone.
    """
    thoughts = []
    while opening := _LEADING_OPEN.match(text):
        thought, text = _split_block(text[opening.end() :], f"</{opening[1]}>")
        thoughts.append(thought.strip())
    if not thoughts and (closing := _lone_closing_tag(text)):
        thoughts.append(text[: closing[0]].strip())
        text = text[closing[1] :]
    if not thoughts:
        return "", text
    return "\n\n".join(filter(None, thoughts)), text.lstrip()


def _split_block(text: str, closing: str) -> tuple[str, str]:
    """Cut at the block's closing tag, passing over any that the thinking merely quotes."""
    unquoted = re.search(rf"(?<![`'\"]){closing}|{closing}(?![`'\"](?!``))", text)
    return (text[: unquoted.start()], text[unquoted.end() :]) if unquoted else (text, "")


def _lone_closing_tag(text: str) -> tuple[int, int] | None:
    """The span of a closing tag that nothing opened, outside code, at the start or the end of a line."""
    if "</think" not in text:
        return None
    offset, fence = 0, ""
    for line in text.split("\n"):
        marker = _FENCE.fullmatch(line)
        if fence:
            if marker and marker[1].startswith(fence) and not marker[2].strip():
                fence = ""
        elif marker:
            fence = marker[1]
        elif tag := _TAG.search(line):
            before, after = line[: tag.start()], line[tag.end() :]
            if not tag[1]:
                return None
            # "The tag is </think>" is prose; "So it is 4.</think>" ends a thought.
            ends_thought = not before[-1:].isspace() and (not after.strip() or before.endswith((".", "!", "?")))
            if not before.strip() or ends_thought:
                return offset + tag.start(), offset + tag.end()
        offset += len(line) + 1
    return None
