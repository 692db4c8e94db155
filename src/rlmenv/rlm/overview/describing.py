"""Tell an input's format, and write its overview."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from os.path import commonprefix, splitext
from typing import Any

from rlmenv.context import ContextShape, Packed
from rlmenv.rlm.overview import fields, samples
from rlmenv.rlm.overview.fields import quote
from rlmenv.text import one_line

_SHOWN_WHOLE = 500
_HEAD_CHARACTERS = 100_000
_SAMPLES = 3
_FEW_FILES = 4
_TALLIED = 8
_JSON_START = re.compile(r'\s*(?:\{\s*"|\[\s*[\[{"])')
_COUNTING = re.compile(r"\bhow (?:many (?:times|lines|words|characters|files)|often)\b", re.IGNORECASE)
_SENTENCE = re.compile(r"(?:\b[^\W\d_]++,? ){5}")


class Format(StrEnum):
    """How an input is laid out. `FILES` is a dict of texts, and `VALUE` is any other context that is not text."""

    PROSE = "prose"
    LINES = "lines"
    TABLE = "table"
    JSON_LINES = "json_lines"
    JSON = "json"
    FILES = "files"
    VALUE = "value"


@dataclass(frozen=True)
class Overview:
    """An overview of one context, for one question.

    Attributes:
        text: What the model is told.
        reading: An expression that turns `context` into records, if it is text.
        passages: The parts that `text` quotes because the answer may stand in them.
        has_sentences: Whether its records hold free text, which only a model can judge.
        is_mixed: Whether it is a few texts that hold records in different formats.
    """

    format: Format
    text: str
    reading: str = ""
    passages: tuple[str, ...] = ()
    has_sentences: bool = False
    is_mixed: bool = False

    @classmethod
    def of(cls, context: Any, shape: ContextShape, question: str, name: str | None, listed: int) -> "Overview":
        """Describe `context`, naming at most `listed` of its files. A shape with no preview allows no sample."""
        if isinstance(context, Packed):
            return cls(Format.VALUE, f"`context` is a Python object: {context.description}.")
        if isinstance(context, str):
            overview = _of_text(context, question)
        elif isinstance(context, dict) and context and all(isinstance(text, str) for text in context.values()):
            overview = _of_files(context, question, listed)
        else:
            overview = cls(Format.VALUE, f"Its structure: {fields.outline(context)}")
        size = f"{shape.length:,} characters"
        size = size if shape.part_count is None else f"{shape.part_count:,} entries, {size} in all"
        opening = f"`context` is a {shape.type_name} of {size}{f', from {quote(name)}' if name else ''}."

        # A child that has no context of its own finds it in its task.
        if not shape.preview or (isinstance(context, str) and question.startswith(context)):
            return replace(overview, text=opening, passages=())
        # Any other value's preview is JSON only if it was not cut.
        if shape.length <= _SHOWN_WHOLE and (isinstance(context, str) or fields.read_json(shape.preview) is not None):
            whole = repr(context) if isinstance(context, str) else shape.preview
            return replace(overview, text=f"{opening} This is all of it:\n{whole}", passages=())
        passages = () if _COUNTING.search(question) else overview.passages  # No sample holds a count.
        return replace(overview, text=f"{opening} {overview.text}", passages=passages)

    def quotes(self, answer: str) -> bool:
        """Say whether `answer` stands in one of the passages."""
        words = re.escape(one_line(answer, samples.PASSAGE_CHARACTERS).rstrip("."))
        return bool(words) and any(
            re.search(rf"(?<!\w){words}(?!\w)", passage, re.IGNORECASE) for passage in self.passages
        )


def _of_text(text: str, question: str) -> Overview:
    head = text[:_HEAD_CHARACTERS]
    if head.count("\n") < _SAMPLES:  # Its records may be whole documents.
        head = text[: samples.SEARCHED_CHARACTERS]
    lines = [line for line in head.split("\n")[: -1 if len(head) < len(text) else None] if line.strip()]
    objects = fields.json_objects(lines)
    is_one_value = len(lines) < 2 or fields.read_json(lines[0]) is None
    if is_one_value and (overview := _of_json(text)):
        return overview
    if objects:
        reading = '[json.loads(line) for line in context.split("\\n") if line.strip()]'
        title = "It is JSON Lines, with one object on each line. Their keys:"
        return _of_records(
            Format.JSON_LINES, text, question, [title, *fields.describe_fields(objects, question)], reading, lines
        )
    for delimiter in ",\t;|":
        if rows := fields.table_rows(head, delimiter):
            option = "" if delimiter == "," else f", delimiter={delimiter!r}"
            reading = f"list(csv.DictReader(io.StringIO(context){option}))"
            title = f"It is a table, which {reading} reads. Every value is a str. Its columns:"
            return _of_records(
                Format.TABLE, text, question, [title, *fields.describe_fields(rows, question)], reading, lines
            )

    has_paragraphs = bool(re.search(r"\n\r?\n", head)) or len(head) > samples.LINE_CHARACTERS * len(lines)
    return _of_prose(text, question) if has_paragraphs and _is_wordy(head) else _of_lines(text, question, lines)


def _of_json(text: str) -> Overview | None:
    reading = "json.loads(context)"
    if len(text) > samples.SEARCHED_CHARACTERS:
        is_like_json = _JSON_START.match(text[:1000]) and text[-100:].rstrip().endswith(("]", "}"))
        about = f"It looks like JSON, which {reading} reads. It starts {quote(text, samples.PASSAGE_CHARACTERS)}"
        return Overview(Format.JSON, about, reading) if is_like_json else None
    if not isinstance(value := fields.read_json(text), dict | list):
        return None
    return Overview(Format.JSON, f"It is JSON, which {reading} reads. Its structure: {fields.outline(value)}", reading)


def _of_records(format: Format, text: str, question: str, about: list[str], reading: str, lines: list[str]) -> Overview:
    sample = [match.line for match in samples.best_lines([text], question, 1)] or lines[1:2]
    return Overview(format, "\n".join([*about, _shown(sample)]), reading, has_sentences=_has_sentences(lines))


def _of_prose(text: str, question: str) -> Overview:
    passages = samples.best_passages(text, question, _SAMPLES)
    title = f"The passages{_reach(text)} that best match the question" if passages else "Its start"
    passages = passages or [one_line(text, 300)]
    about = "\n> ".join([f"It is running text of {_count_lines(text):,} lines. {title}:", *passages])
    return Overview(Format.PROSE, about, "context.splitlines()", tuple(passages))


def _of_lines(text: str, question: str, lines: list[str]) -> Overview:
    matches = samples.best_lines([text], question, _SAMPLES)
    sample = list(dict.fromkeys([*(match.line for match in matches), *lines[:_SAMPLES]]))[:_SAMPLES]
    about = [f"It has {_count_lines(text):,} lines. {_shown(sample or [text[:_HEAD_CHARACTERS]])}"]
    if _has_sentences(lines):
        return Overview(Format.LINES, about[0], "context.splitlines()", has_sentences=True)
    about += fields.describe_words([*sample, *lines[: fields.PROFILED_RECORDS]])
    passages = (sample[0],) if samples.stands_out(matches) and not _reach(text) else ()
    return Overview(Format.LINES, "\n".join(about), "context.splitlines()", passages)


def _of_files(files: dict[Any, str], question: str, listed: int) -> Overview:
    if len(files) <= _FEW_FILES:
        return _of_few_files(files, question)
    words, paths = samples.words_of(question), list(map(str, files))
    names = sorted(files, key=lambda name: -sum(word in str(name).lower() for word in words))
    root = "".join(commonprefix(paths).rpartition("/")[:2])  # noqa: RUF071
    below = (path.removeprefix(root).partition("/") for path in paths)
    folders = _tally(f"{root}{first}/" if slash else root or "top level" for first, slash, _ in below)
    sized = (f"{quote(name) if isinstance(name, str) else name} ({len(files[name]):,})" for name in names[:listed])
    which = "Some" if len(files) > listed else "The"
    about = [
        f"It maps paths to texts. {which} keys, with their lengths: {', '.join(sized)}.",
        f"Files by type: {_tally(splitext(path)[1] or 'no suffix' for path in paths)}. By folder: {folders}.",
    ]
    return Overview(Format.FILES, "\n".join([*about, *_matches_in(files, names, question)]))


def _of_few_files(files: dict[Any, str], question: str) -> Overview:
    overviews = {name: _of_text(text, question) for name, text in files.items()}
    about = ["Each is a text:"]
    about += [
        f"context[{fields.outline(name)}] ({len(text):,}) starts {quote(text, 160)}" for name, text in files.items()
    ]
    formats = {overview.format for overview in overviews.values()}
    if formats == {Format.PROSE}:
        passages = [
            passage for overview in overviews.values() for passage in overview.passages[: _FEW_FILES // len(files)]
        ]
        about += ["\n> ".join(["Passages that match the question:", *passages])] if passages else []
        return Overview(Format.FILES, "\n".join(about), passages=tuple(passages))
    if len(formats - {Format.PROSE}) > 1:
        return Overview(Format.FILES, "\n".join(about), is_mixed=True)
    return Overview(Format.FILES, "\n".join([*about, *_matches_in(files, list(files), question)]))


def _matches_in(files: dict[Any, str], names: list[Any], question: str) -> list[str]:
    matches = samples.best_lines((files[name] for name in names), question, _SAMPLES)
    lines = [
        f"{quote(str(names[each.source]))}: {quote(each.line.strip(), samples.LINE_CHARACTERS)}" for each in matches
    ]
    return ["Lines that match the question:", *lines] if lines else []


def _is_wordy(head: str) -> bool:
    spread = head[:: len(head) // 5000 + 1]  # Not its start alone: a book may open with a table of contents.
    return len(re.findall(r"[\d=_{}<>]", spread)) < 0.04 * len(spread)


def _has_sentences(lines: list[str]) -> bool:
    return 4 * sum(bool(_SENTENCE.search(line[:1000])) for line in lines[:20]) > len(lines[:20])


def _count_lines(text: str) -> int:
    return text.count("\n") + (not text.endswith("\n"))


def _reach(text: str) -> str:
    return f" of its first {samples.SEARCHED_CHARACTERS:,} characters" * (len(text) > samples.SEARCHED_CHARACTERS)


def _shown(lines: Iterable[str]) -> str:
    return "\n> ".join(["Some of its lines:", *(quote(line, samples.LINE_CHARACTERS) for line in lines)])


def _tally(names: Iterable[str]) -> str:
    counts = Counter(names)
    commonest = [f"{one_line(name, 60)} {count:,}" for name, count in counts.most_common(_TALLIED)]
    return ", ".join(commonest + [f"{len(counts) - _TALLIED:,} more"] * (len(counts) > _TALLIED))
