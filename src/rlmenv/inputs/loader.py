"""This module holds `load_context`, which reads each input and converts it to text."""

import codecs
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from rlmenv.errors import ConfigError, InputError
from rlmenv.inputs.decoding import decode
from rlmenv.inputs.folders import SECRET, has_secret_name, holds_private_key
from rlmenv.inputs.html_text import html_to_text, looks_like_html
from rlmenv.inputs.loaded import Inputs
from rlmenv.inputs.notices import Notices, Notify, UnusableInput, show_size, unreadable
from rlmenv.inputs.pdf_text import pdf_to_text
from rlmenv.inputs.reading import HEAD_BYTES, ByteReader, is_pdf, refuse_binary
from rlmenv.inputs.sources import Input, Source, label_of, name_of, resolve_sources
from rlmenv.options import Count, check

_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
_HtmlMode = Annotated[Literal["auto", "text", "source"], Field(description='"auto", "text" or "source"')]


def load_context(
    *sources: Source | Sequence[Source],
    encoding: str | None = None,
    max_bytes: int = 2**30,
    html: Literal["auto", "text", "source"] = "auto",
    on_notice: Callable[[str], None] | None = None,
) -> str | dict[str, str]:
    """Load files, folders, globs, pipes, binary streams or "-" (standard input) as a context.

    One file or stream gives a string. Anything else gives a mapping, sorted, from relative POSIX path to text.

    Args:
        *sources: Any number of them, or one list.
        encoding: For text without a byte-order mark. By default it is found from the content.
        max_bytes: The most that all inputs may hold together, after decompression.
        html: "text" keeps what a reader sees, and "source" the markup. "auto" is "source" for files that a folder
            or glob finds in a code project, and "text" for the rest.
        on_notice: Gets a few lines on what was left out or guessed. By default they are logged as warnings.

    Raises:
        InputError: A source that was named is unusable, there is no text at all, or there is too much.
    """
    check("max_bytes", max_bytes, Count)
    check("html", html, _HtmlMode)
    flat = _flatten(sources)
    notices = Notices()
    loader = _Loader(_codec_name(encoding), max_bytes, html, notices)
    inputs, is_single = resolve_sources(flat, notices)
    texts = loader.load_all(inputs)

    if all(not text or text.isspace() for text in texts.values()):
        subject = label_of(flat[0]) if len(flat) == 1 else "The input"
        if not is_single and notices.lines():
            raise InputError(f"{subject} holds no text to load. {'; '.join(notices.lines())}. Name a file to load it.")
        raise InputError(f"{subject} is empty. Check the path, or the command that wrote it.")
    for line in notices.lines():
        (on_notice or logging.getLogger("rlmenv").warning)(line)
    return texts[inputs[0].key] if is_single else texts


def load_inputs(
    *sources: Source | Sequence[Source],
    encoding: str | None = None,
    max_bytes: int = 2**30,
    html: Literal["auto", "text", "source"] = "auto",
    exclude: str | Iterable[str] = (),
    skip: Iterable[str | os.PathLike[str]] = (),
    on_notice: Callable[[str], None] | None = None,
) -> Inputs:
    """Load sources as `load_context` does, and also return the files themselves and an account of the rest."""
    flat = _flatten(sources)
    notices = Notices()
    inputs, is_single = resolve_sources(flat, notices)
    texts = _Loader(_codec_name(encoding), max_bytes, html, notices).load_all(inputs)
    only_files = {
        item.key: notices.left_out.pop(item.key) for item in inputs if notices.left_out.get(item.key, SECRET) != SECRET
    }
    files = {
        item.key: os.path.realpath(str(item.origin))
        for item in inputs
        if item.size is not None and item.key not in notices.left_out
    }
    name = name_of([os.fspath(each) if isinstance(each, str | os.PathLike) else "-" for each in flat])
    loaded = Inputs(
        texts[inputs[0].key] if is_single else texts, name, files, only_files, notices.left_out, notices.notes
    )
    for line in loaded.lines():
        (on_notice or logging.getLogger("rlmenv").warning)(line)
    return loaded


def list_files(path: str | os.PathLike[str]) -> Inputs:
    """List a file, or a folder's files under the rules for what is left out, and convert nothing."""
    notices = Notices()
    inputs, is_single = resolve_sources([path], notices)
    files = {item.key: os.path.realpath(str(item.origin)) for item in inputs}
    name = name_of([os.fspath(path)])
    return Inputs("" if is_single else {}, name, files, dict.fromkeys(files, "given as a path"), notices.left_out)


def load_as_release_1(
    *sources: Source | Sequence[Source],
    encoding: str | None = None,
    max_bytes: int = 2**30,
    html: Literal["auto", "text", "source"] = "auto",
) -> str | dict[str, str]:
    """Return the context that the first release gave, for traces that hold only its hash."""
    return load_context(*sources, encoding=encoding, max_bytes=max_bytes, html=html, on_notice=lambda notice: None)


@dataclass(frozen=True)
class _Loader:
    encoding: str | None
    max_bytes: int
    html: str
    notices: Notices

    def load_all(self, inputs: list[Input]) -> dict[str, str]:
        self._refuse_early_if_too_large(inputs)
        texts = {}
        total = 0
        for item in inputs:
            try:
                text, size = self._load(item)
            except (UnusableInput, OSError) as error:
                failure = unreadable(error) if isinstance(error, OSError) else error
                if item.named:
                    raise InputError(f"{item.label} {failure.problem}") from error.__cause__
                self.notices.left_out[item.key] = failure.summary
                continue
            total += max(size, item.size or 0)
            if total > self.max_bytes:
                raise self._too_much(inputs)
            if item.named and len(inputs) > 1 and (has_secret_name(_name(item)) or holds_private_key(text)):
                self.notices.add(item.key, f"Loaded because it was named, but {SECRET}")  # Perhaps by a shell's `*`.
            texts[item.key] = text
        return texts

    def _load(self, item: Input) -> tuple[str, int]:
        """Return the text of one input, and the size that counts toward the limit."""
        notify = partial(self.notices.add, item.key)
        suffix = _suffix(item)
        data, size = self._read(item, suffix)
        if is_pdf(data[:HEAD_BYTES], suffix):
            text = pdf_to_text(data, self.max_bytes, notify)
            return text, max(size, len(text))

        text = decode(data, self.encoding, notify)
        if not item.named and holds_private_key(text):
            raise UnusableInput("holds a private key.", SECRET)
        if suffix == ".pdf" and text:
            notify("Named .pdf but not a PDF, so read as text (a failed download?)")
        if suffix in _HTML_SUFFIXES or (not suffix[1:].isalpha() and looks_like_html(text)):
            text = self._convert_html(text, item, notify)
        return text, size

    def _read(self, item: Input, suffix: str) -> tuple[bytes, int]:
        reader = ByteReader(self.max_bytes, suffix, self.encoding)
        if not isinstance(item.origin, str):
            return reader.read(item.origin)
        with open(item.origin, "rb") as file:
            return reader.read(file, item.size)

    def _convert_html(self, source: str, item: Input, notify: Notify) -> str:
        if self.html == "source" or not source.strip():
            return source
        if self.html == "auto" and item.in_project:
            notify('HTML in a code project was kept as source (html="text" converts it)')
            return source
        if text := html_to_text(source):
            return text
        notify("HTML with no readable text was kept as source")
        return source

    def _refuse_early_if_too_large(self, inputs: list[Input]) -> None:
        """Refuse from the sizes on disk. Files that will be left out, such as a model's weights, do not count."""
        candidates = [item for item in inputs if item.size and item.size <= self.max_bytes]
        if sum(item.size or 0 for item in candidates) <= self.max_bytes:
            return
        total = 0
        for item in candidates:
            with suppress(UnusableInput, OSError), open(str(item.origin), "rb") as file:
                refuse_binary(file.read(HEAD_BYTES), _suffix(item), self.encoding)
                total += item.size or 0
            if total > self.max_bytes:
                raise self._too_much(inputs)

    def _too_much(self, inputs: list[Input]) -> InputError:
        return InputError(
            f"The {len(inputs):,} files together are larger than the limit of {show_size(self.max_bytes)}. "
            "Pass fewer of them, or raise max_bytes."
        )


def _flatten(sources: Sequence[Source | Sequence[Source]]) -> list[Source]:
    flat: list[Source] = []
    for source in sources:
        flat.extend(source if isinstance(source, list | tuple) else [source])  # type: ignore[list-item]
    if not flat:
        raise InputError('There is nothing to load. Pass a file, a folder, a glob, or "-" for standard input.')
    return flat


def _codec_name(encoding: str | None) -> str | None:
    if encoding is None:
        return None
    try:
        b"text".decode(encoding, "replace")  # Unlike a look-up, this also refuses codecs such as base64.
    except (LookupError, TypeError, ValueError):
        raise ConfigError(f"encoding must name a text encoding, such as utf-8 or cp1252, not {encoding!r}.") from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def _name(item: Input) -> str:
    return item.key.rpartition("/")[2]


def _suffix(item: Input) -> str:
    return os.path.splitext(_name(item).lower().removesuffix(".gz"))[1]
