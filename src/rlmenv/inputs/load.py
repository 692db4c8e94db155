"""This module decides the fate of each input of one load: it is text, it is only a file, or it is left out."""

import io
import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO

from rlmenv.errors import InputError
from rlmenv.inputs import archives, documents
from rlmenv.inputs.decoding import decode_as_release_1, decode_stream
from rlmenv.inputs.documents import Reading, release_1
from rlmenv.inputs.folders import Exclusions, FolderWalk
from rlmenv.inputs.loaded import ScratchFolder
from rlmenv.inputs.notices import Notices, Notify, NotText, UnusableInput, show_size, too_large, unreadable
from rlmenv.inputs.reading import (
    Binary,
    ByteReader,
    copy_stream,
    gunzipped_head,
    is_pdf,
    peek_head,
    read_head,
    refuse_binary,
)
from rlmenv.inputs.secret_files import SECRET, has_binary_secret_name, has_secret_name, holds_private_key
from rlmenv.inputs.sources import Input
from rlmenv.memory import largest_document, largest_file, largest_value

_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
_MAIL_SUFFIXES = (*documents.MAIL_SUFFIXES, ".msg")
_LITTER = "left by the system or an editor"
_SYSTEM_FILE = re.compile(r"(?i)(?:^|/)(?:__MACOSX/.*|\._[^/]*|\.DS_Store|Thumbs\.db)$")
_LOCK_FILE = re.compile(r"(?i)~\$.*\.(?:doc|xls|ppt)[xmb]?$")
_NAMED_SECRET = f"Loaded because it was named, but {SECRET}"  # Perhaps by a shell's `*`.
_OPEN_DATABASE = "Its newest rows may be in a -wal file, without which they are missed"
_LARGEST_MEMBER = 2**31 - 2**20  # `marshal`, which takes a dict to the sandbox, has no room for a longer text in it.


@dataclass(frozen=True)
class Rules:
    """The `Rules` of a load are the caller's options, and what the caller wants back."""

    max_bytes: int | None = None
    encoding: str | None = None
    html: str = "auto"
    exclusions: Exclusions = field(default_factory=Exclusions)
    keeps_files: bool = True  # Without this, what is not text is left out, or is an error if it was named.
    wants_text: bool = True  # Without this, only mail is read, to check its attachments.
    as_release_1: bool = False  # PDF is the only document, nothing is unpacked, and the old converters are used.


@dataclass
class Load:
    """A `Load` reads inputs, and collects their texts and files by key."""

    rules: Rules
    allowance: archives.Allowance
    notices: Notices = field(default_factory=Notices)
    scratch: ScratchFolder = field(default_factory=ScratchFolder)
    is_single: bool = False  # There is one named file or stream. Unpacking it makes this false.
    texts: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    only_files: dict[str, str] = field(default_factory=dict)
    withheld: set[str] = field(default_factory=set)  # The documents that hold something which was left out.

    @property
    def _max_bytes(self) -> int:
        return self.rules.max_bytes or (largest_file() if self.is_single else largest_value())

    @property
    def _max_document_bytes(self) -> int:
        return self.rules.max_bytes or largest_document()

    def read(self, inputs: list[Input]) -> None:
        """Read the inputs. Archives come last, so that one which does not fit beside the rest can be left out."""
        self._refuse_early_if_too_large(inputs)
        packed = []
        for item in inputs:
            try:
                if archive := self._read_one(item, inputs):
                    packed.append(archive)
            except (UnusableInput, OSError) as error:
                self._leave_out(item, error)
            if self.allowance.size > self._max_bytes:
                raise self._too_much(inputs)
        for item in sorted(packed, key=lambda item: not item.named):
            try:
                members = self._unpack(item)
            except (UnusableInput, OSError) as error:
                self._leave_out(item, error)
            else:
                self.read(members)

    def _read_one(self, item: Input, inputs: list[Input]) -> Input | None:
        """Take one input as text or as a file. If it is an archive, return it instead."""
        with _open(item) as stream:
            head = read_head(stream)
            if not self.is_single and not self.rules.as_release_1 and _is_litter(item, head):
                self.notices.left_out[item.key] = _LITTER
                return None
            if item.size is None and self._needs_file(item, head):
                return self._read_one(self._spool(item, head, stream, inputs), inputs)
            try:
                self._take_text(item, head, stream)
            except UnusableInput as failure:
                if item.size is None or self.rules.as_release_1:
                    raise
                if archives.is_archive(str(item.origin), item.name):
                    return item
                if not self._may_be_only_a_file(item, failure):
                    raise
                self._take_file(item, failure.summary)
        return None

    def _leave_out(self, item: Input, error: UnusableInput | OSError) -> None:
        failure = unreadable(error) if isinstance(error, OSError) else error
        if item.named:
            raise InputError(f"{item.label} {failure.problem}") from error.__cause__
        self.notices.left_out[item.key] = "binary" if isinstance(failure, Binary) else failure.summary

    # Text

    def _take_text(self, item: Input, head: bytes, stream: IO[bytes]) -> None:
        notify = partial(self.notices.add, item.key)
        limit = self._max_document_bytes if self._document_reader(item, gunzipped_head(head)) else self._max_bytes
        limit = limit if self.is_single else min(limit, self.rules.max_bytes or _LARGEST_MEMBER)
        content, size = ByteReader(limit, partial(self._refuse_unless_text, item)).read(stream, head, item.size)
        if read_document := self._document_reader(item, peek_head(content)):
            reading = Reading(
                self._max_document_bytes, self.rules.encoding, notify, partial(self._read_attachment, item)
            )
            text = read_document(content.read(), reading)
        elif self.rules.as_release_1:
            text = decode_as_release_1(content.read(), self.rules.encoding)
        else:
            text = decode_stream(content, self.rules.encoding, notify)

        is_checked = not (read_document and self.rules.as_release_1)
        if not item.named and is_checked and holds_private_key(text):
            raise _secret()
        if item.named and not self.is_single and (has_secret_name(item.name) or holds_private_key(text)):
            notify(_NAMED_SECRET)
        self.texts[item.key] = text = text if read_document else self._convert_markup(item, text, notify)
        self.allowance.size += max(size, len(text), item.size or 0, item.counted) - item.counted

        if self.rules.keeps_files and item.size is not None:
            if read_document and not item.named and _may_hold_secret(item):
                self.withheld.add(item.key)
            if item.key not in self.withheld:
                self.files[item.key] = os.path.realpath(str(item.origin))

    def _refuse_unless_text(self, item: Input, head: bytes) -> None:
        if not self.rules.wants_text and item.suffix not in _MAIL_SUFFIXES:
            raise NotText("was not converted.", "not converted")
        if not self._document_reader(item, gunzipped_head(head)):
            refuse_binary(head, item.suffix, self.rules.encoding)

    def _document_reader(self, item: Input, head: bytes) -> Callable[[bytes, Reading], str] | None:
        if self.rules.as_release_1:
            return _read_pdf_as_release_1 if is_pdf(head, item.suffix) else None
        return None if item.suffix in (".zip", ".tar") else documents.reader_for(head, item.suffix)

    def _convert_markup(self, item: Input, text: str, notify: Notify) -> str:
        if item.suffix == ".pdf" and text:
            notify("Named .pdf but not a PDF, so read as text (a failed download?)")
        is_html = item.suffix in _HTML_SUFFIXES or (not item.suffix[1:].isalpha() and documents.looks_like_html(text))
        if not is_html or self.rules.html == "source" or not text.strip():
            return text
        if self.rules.html == "auto" and item.in_project:
            notify('HTML in a code project was kept as source (html="text" converts it)')
            return text
        if len(text) > self._max_document_bytes:
            raise too_large(self._max_document_bytes)
        convert = partial(documents.html_to_text, max_bytes=self._max_document_bytes)
        if readable := release_1.html_to_text(text) if self.rules.as_release_1 else convert(text):
            return readable
        notify("HTML with no readable text was kept as source")
        return text

    def _read_attachment(self, mail: Input, name: str, data: bytes) -> str:
        """Return the text of an attachment, which is read like a file that was found in a folder."""
        key = "/".join([mail.key, *archives.path_parts(name)])
        # The reasons end up in the mail's text, which must not depend on whether the caller keeps files.
        inner = Load(replace(self.rules, keeps_files=True), self.allowance, scratch=self.scratch)
        item = Input(key, key, io.BytesIO(data), named=False, depth=mail.depth + 1, counted=len(data))
        if has_secret_name(item.name):
            inner.notices.left_out[key] = SECRET
        elif self.rules.exclusions.match(key):
            inner.notices.left_out[key] = Exclusions.REASON
        elif item.depth > archives.DEEPEST:
            inner.notices.left_out[key] = archives.too_deep().summary
        else:
            inner.read([item])

        if inner.withheld or set(inner.notices.left_out.values()) - {_LITTER}:
            self.withheld.add(mail.key)
        for heading in inner.notices.notes:
            self.notices.add(mail.key, heading)
        missing = inner.notices.left_out | inner.only_files
        if key in missing:
            raise UnusableInput(f"is not read ({missing[key]}).", missing[key])
        if key in inner.texts:
            return inner.texts[key]
        members = {each: f"(not read: {reason})\n" for each, reason in missing.items() if reason != _LITTER}
        return "\n".join(f"[{each[len(key) + 1 :]}]\n{text}" for each, text in sorted((members | inner.texts).items()))

    # Files and archives

    def _may_be_only_a_file(self, item: Input, failure: UnusableInput) -> bool:
        if item.named:
            return self.rules.keeps_files and isinstance(failure, NotText)
        is_unchecked = item.suffix in _MAIL_SUFFIXES  # Its attachments have not been seen.
        return self.rules.keeps_files and not is_unchecked and failure.summary != SECRET

    def _take_file(self, item: Input, reason: str) -> None:
        if not self.is_single and _may_hold_secret(item):
            if not item.named:
                raise _secret()
            self.notices.add(item.key, _NAMED_SECRET)
        self.files[item.key] = os.path.realpath(str(item.origin))
        self.only_files[item.key] = reason
        with suppress(OSError):
            if "SQLite" in reason and os.path.getsize(f"{self.files[item.key]}-wal"):
                self.notices.add(item.key, _OPEN_DATABASE)

    def _needs_file(self, item: Input, head: bytes) -> bool:
        """Return whether a stream must be saved, for code to open or to be unpacked."""
        try:
            self._refuse_unless_text(item, head)
        except NotText:
            return self.rules.keeps_files or archives.may_be_archive(head)
        return self.rules.keeps_files and self._document_reader(item, gunzipped_head(head)) is not None

    def _spool(self, item: Input, head: bytes, stream: IO[bytes], inputs: list[Input]) -> Input:
        key = item.key
        while any(other.key.startswith(f"{key}/") for other in inputs):  # Such as a folder that is called `stdin`.
            key += " (file)"
        with open(path := self.scratch.new_path(), "xb") as file:
            size = copy_stream(head, stream, file, self._max_bytes)
        return replace(item, key=key, origin=path, size=size)

    def _unpack(self, archive: Input) -> list[Input]:
        """Unpack an archive, and return the files that a walk through it finds."""
        if not archive.named and has_binary_secret_name(archive.name):
            raise _secret()
        if archive.depth >= archives.DEEPEST:
            raise archives.too_deep()
        prefix, folder = "" if self.is_single else f"{archive.key}/", self.scratch.new_path()
        self.notices.merge(archives.unpack(str(archive.origin), folder, prefix, self.allowance, self.rules.exclusions))
        self.is_single = False
        found = FolderWalk(folder, folder, self.notices, self.rules.exclusions, prefix).files(inherits_rules=False)
        members = [replace(Input.of(file), depth=archive.depth + 1, counted=file.size) for file in found]
        return sorted(members, key=lambda item: item.key)

    # The limit

    def _refuse_early_if_too_large(self, inputs: list[Input]) -> None:
        """Refuse from the sizes on disk. Files that will not be text, such as a model's weights, do not count."""
        candidates = [item for item in inputs if item.size and item.counted < item.size <= self._max_bytes]
        if sum(item.size or 0 for item in candidates) <= self._max_bytes:
            return
        total = 0
        for item in candidates:
            with suppress(UnusableInput, OSError), _open(item) as file:
                self._refuse_unless_text(item, read_head(file))
                total += item.size or 0
            if total > self._max_bytes:
                raise self._too_much(inputs)

    def _too_much(self, inputs: list[Input]) -> InputError:
        return InputError(
            f"The {max(len(inputs), len(self.texts)):,} files together are larger than the limit of "
            f"{show_size(self._max_bytes)}. Pass fewer of them, or raise max_bytes."
        )


def _open(item: Input) -> AbstractContextManager[IO[bytes]]:
    return open(item.origin, "rb") if isinstance(item.origin, str) else nullcontext(item.origin)


def _secret() -> UnusableInput:
    return UnusableInput(f"{SECRET}.", SECRET)


def _is_litter(item: Input, head: bytes) -> bool:
    """Return whether a file is a system's or an editor's own. On disk, a text file of such a name is the user's."""
    return bool(_LOCK_FILE.match(item.name) or (_SYSTEM_FILE.search(item.key) and (item.depth or b"\0" in head)))


def _may_hold_secret(item: Input) -> bool:
    """Judge a file that is not plain text by its name, by its start, and by its members' names if it is a zip file."""
    path = str(item.origin)
    start = archives.unpacked_head(path).replace(b"\0", b"").decode("latin-1")  # Without zeros, UTF-16 is read too.
    parts = {part for name in archives.names_in_zip(path) for part in archives.path_parts(name)}
    return has_binary_secret_name(item.name) or holds_private_key(start) or any(map(has_secret_name, parts))


def _read_pdf_as_release_1(data: bytes, reading: Reading) -> str:
    return release_1.pdf_to_text(data, reading.max_bytes, reading.notify)
