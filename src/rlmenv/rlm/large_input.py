"""What a model is told of an input that is too large to split at once."""

import re

from rlmenv.sandbox.limits import SandboxOptions

HOW_TO_STREAM = (
    "Do not split or copy the whole input, since that would run out of memory. Count with .count(), search with "
    "find_passages or re.finditer, and loop over the built-in iter_lines(text), keeping only totals and a few matches."
)
HOW_TO_GO_ON = (
    "If one pass takes too long for a block, make the iterator of lines or rows once, and take a part of it with "
    "itertools.islice in each block. After a timeout, start the pass again."
)
HOW_TO_STREAM_JSON = (
    "That may run out of memory. If it does, find where each item starts with re.finditer, and read one at a time with "
    "json.JSONDecoder().raw_decode(context, start)."
)

_ROWS_PER_TEXT = 32  # A table's rows, as dicts, take up to this many times the memory of its text.
# Each way of reading records that a briefing shows, and the way that holds one record at a time.
_STREAMING = {
    r"(?m)^lines = context\.splitlines\(\)$": 'lines = [line for line in iter_lines(context) if "delay" in line]',
    r"\b(context|text)\.splitlines\(\)": r"iter_lines(\1)",
    r"list\(csv\.DictReader\(io\.StringIO\(context\)(.*?)\)\)": r"csv.DictReader(iter_lines(context, keepends=True)\1)",
    r"\[json\.loads\(line\) for line in context.*?\]": "map(json.loads, filter(str.strip, iter_lines(context)))",
}


def is_too_large_to_split(length: int, sandbox: SandboxOptions) -> bool:
    """Say whether the records of an input of so many characters may not fit in a cell's memory."""
    return length * _ROWS_PER_TEXT > sandbox.memory_limit_mb * 2**20


def streaming(text: str) -> str:
    """Rewrite the code in a briefing's text, which a model copies, so that it reads a record at a time."""
    for whole, streamed in _STREAMING.items():
        text = re.sub(whole, streamed, text)
    return text
