"""This module unpacks a zip or tar archive into a folder, within the limits of one load."""

import bz2
import errno
import gzip
import lzma
import os
import re
import shutil
import stat
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import IO, Any

from rlmenv.errors import describe
from rlmenv.inputs.folders import Exclusions, relative_name
from rlmenv.inputs.notices import Notices, UnusableInput, show_name, too_large
from rlmenv.inputs.reading import HEAD_BYTES, TAR

MOST_MEMBERS = 100_000
"""How many files and folders all the archives of one load may hold."""

DEEPEST = 3
"""How many archives or mails may lie around a file."""

_ARCHIVE_NAME = re.compile(r"(?i)\.(?:zip|tar|t[gx]z|tbz2?|tzst|7z|rar)(?:\.(?:[gx]?z|bz2|zst|lz\w*|bak|old|\d+))*$")
_ZIP = re.compile(rb"PK\x03\x04|PK\x05\x06")
# For a pipe, which has no suffix, these tell Office, OpenDocument, EPUB, Java and PyTorch files from archives.
_FORMAT_MEMBER = re.compile(r"^(?:\[Content_Types]\.xml|mimetype|META-INF/MANIFEST\.MF|[^/]+/data\.pkl)$")
_NO_READER = re.compile(rb"7z\xbc\xaf|Rar!\x1a\x07|PK\x07\x08")  # The last is a zip archive in several parts.
_COMPRESSIONS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_MOST_LAYERS = 3
_DAMAGE = (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
_CHUNK_BYTES = 1 << 20
_LONGEST_PATH, _LONGEST_NAME, _MOST_PARTS = 2000, 255, 100
_UNPACK = "Unpack it and pass the folder."


@dataclass
class Allowance:
    """An `Allowance` counts what one load has used of its limits."""

    max_bytes: int
    size: int = 0
    members: int = 0


@dataclass(frozen=True)
class _Member:
    name: str
    size: int
    open: Callable[[], Any]
    is_folder: bool
    is_regular: bool


def has_archive_name(name: str) -> bool:
    """Return whether a name is that of an archive, such as `a.tar.gz` or `a.zip.bak`."""
    return _ARCHIVE_NAME.search(name) is not None


def may_be_archive(head: bytes) -> bool:
    """Return whether a binary stream that starts with `head` could be an archive."""
    return head.startswith(tuple(_COMPRESSIONS)) or _starts_as_archive(head)


def is_archive(path: str, name: str) -> bool:
    """Return whether a binary file is an archive. A format that is based on zip, such as `.npz`, is not."""
    if _is_zip(path):
        suffix = os.path.splitext(name.lower())[1]
        if has_archive_name(name):
            return suffix != ".tar"  # PyTorch's `model.pth.tar` is a zip file.
        return not re.search("[a-z]", suffix) and not any(map(_FORMAT_MEMBER.search, names_in_zip(path)))
    return has_archive_name(name) or _starts_as_archive(unpacked_head(path))


def unpacked_head(path: str) -> bytes:
    """Return the start of a file, from under any compression. It is empty if the file is damaged."""
    with suppress(*_DAMAGE), _decompressed(path) as stream:
        return stream.read(2 * HEAD_BYTES)
    return b""


def names_in_zip(path: str) -> list[str]:
    """Return the names of the members of a file that is based on zip. Any other file has none."""
    with suppress(*_DAMAGE, NotImplementedError), zipfile.ZipFile(path) as archive:
        return archive.namelist()
    return []


def too_deep() -> UnusableInput:
    """Describe an archive or an attachment that has too many others around it."""
    cause = f"nested more than {DEEPEST} deep"
    return UnusableInput(f"is {cause}. {_UNPACK}", cause)


def unpack(path: str, folder: str, prefix: str, allowance: Allowance, exclusions: Exclusions) -> Notices:
    """Write an archive's regular files into a new folder. Each one's key is `prefix` and then its path.

    The members are listed first, so an archive past a limit is refused before anything is written.
    """
    notices = Notices()
    with _as_unusable(), _members(path) as members:
        files, count = _choose(members, prefix, allowance, exclusions, notices)
        os.mkdir(folder)
        for name, member in files.items():
            target = os.path.join(folder, name)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            with member.open() as source, open(target, "xb") as file:  # Both libraries stop at the listed size.
                shutil.copyfileobj(source, file, _CHUNK_BYTES)
    allowance.size += sum(member.size for member in files.values())
    allowance.members += count
    return notices


def _starts_as_archive(head: bytes) -> bool:
    return any(start.match(head) for start in (_ZIP, TAR, _NO_READER))


def _is_zip(path: str) -> bool:
    with open(path, "rb") as file:
        return _ZIP.match(file.read(4)) is not None


def _choose(
    members: Iterator[_Member], prefix: str, allowance: Allowance, exclusions: Exclusions, notices: Notices
) -> tuple[dict[str, _Member], int]:
    """Return the members to write, by their safe paths and in the archive's order, and how many count to the limit."""
    files: dict[str, _Member] = {}
    folders: set[str] = set()
    size = count = 0
    for count, member in enumerate(members, start=1):
        # Names are written as UTF-8 in any locale.
        parts = [os.fsdecode(part.encode(errors="surrogateescape")) for part in path_parts(member.name)]
        name = "/".join(parts)
        key = prefix + relative_name(name, "")
        if member.is_folder or not parts:
            pass
        elif problem := _problem(member, parts):
            notices.left_out[key] = problem
        elif parts[-1] != ".gitignore" and (excluded := exclusions.match(key)):  # Its rules hold all the same.
            notices.left_out[excluded] = Exclusions.REASON
        else:
            if files.pop(name, None):  # `tar --append` adds the newer version at the end.
                notices.add(key, "In its archive more than once, so the last copy was read")
            files[name] = member
            folders.update(accumulate(parts[:-1], "{}/{}".format))
            size += member.size
        if allowance.size + size > allowance.max_bytes:
            raise too_large(allowance.max_bytes, once="unpacked beside the rest" if allowance.size else "unpacked")
        if allowance.members + max(count, len(folders)) > MOST_MEMBERS:
            cause = f"past the limit of {MOST_MEMBERS:,} members for all archives together"
            raise UnusableInput(f"is {cause}. {_UNPACK}", cause)
    for name in sorted(folders.intersection(files)):
        del files[name]
        notices.left_out[prefix + relative_name(name, "")] = "its archive has a folder of the same name"
    return files, max(count, len(folders))


def path_parts(name: str) -> list[str]:
    """Split a member's name. Windows tools write backslashes and drives, and macOS writes accents apart."""
    name = re.sub(r"^[A-Za-z]:/", "", unicodedata.normalize("NFC", name).replace("\\", "/"))
    return [part for part in name.split("/") if part not in ("", ".")]


def _problem(member: _Member, parts: list[str]) -> str | None:
    if ".." in parts:
        return "path that leads out of its archive"
    if not member.is_regular:
        return "link or device in an archive"
    lengths = [len(os.fsencode(part)) for part in parts]
    if max(lengths) > _LONGEST_NAME or sum(lengths) > _LONGEST_PATH or len(parts) > _MOST_PARTS:
        return "name too long"
    return None


@contextmanager
def _members(path: str) -> Iterator[Iterator[_Member]]:
    if _is_zip(path):
        with zipfile.ZipFile(path) as archive:
            yield (_zip_member(archive, info) for info in archive.infolist())
        return
    with _decompressed(path) as stream:
        head = stream.read(HEAD_BYTES)
        if _ZIP.match(head) or _NO_READER.match(head) or head.startswith(b"\x28\xb5\x2f\xfd"):  # The last is zstd.
            raise NotImplementedError
        stream.seek(0)
        with tarfile.TarFile(fileobj=_ShortReads(stream), encoding="utf-8") as tar:  # type: ignore[arg-type]
            yield _tar_members(tar, stream)


def _zip_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> _Member:
    def open_member() -> IO[bytes]:
        if info.flag_bits & 0x1:
            raise UnusableInput(f"is an encrypted archive. {_UNPACK}", "encrypted archive")
        return archive.open(info)

    name = info.filename
    if not info.flag_bits & 0x800:  # macOS and Info-ZIP write UTF-8 without this flag, so zipfile took it for CP437.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode("utf-8")
    kind = stat.S_IFMT(info.external_attr >> 16)
    is_folder = name.endswith(("/", "\\")) or kind == stat.S_IFDIR
    # `zip a.zip -` marks what it read from standard input as a pipe.
    return _Member(name, info.file_size, open_member, is_folder, kind in (0, stat.S_IFREG, stat.S_IFIFO))


def _tar_members(tar: tarfile.TarFile, stream: IO[bytes]) -> Iterator[_Member]:
    for info in tar:
        if info.size < 0:
            raise tarfile.ReadError("a negative size")
        yield _Member(info.name, info.size, partial(tar.extractfile, info), info.isdir(), info.isreg())
    # tarfile takes a missing or broken header for the end. Reading on also checks the compression's checksum.
    if stream.tell() < tar.offset + tarfile.BLOCKSIZE or stream.read(_CHUNK_BYTES).strip(b"\0"):
        raise tarfile.ReadError("no end after the last member")


class _ShortReads:
    """A stream that refuses long reads, since tarfile reads an extended header whole, whatever size it claims."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.seek, self.tell = stream, stream.seek, stream.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= 16 * _CHUNK_BYTES:
            raise tarfile.ReadError("a header that is too long")
        return self._stream.read(size)

    def seekable(self) -> bool:
        return True


@contextmanager
def _decompressed(path: str) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(open(path, "rb"))
        for _ in range(_MOST_LAYERS):
            start = stream.read(8)
            stream.seek(0)
            for signature, open_layer in _COMPRESSIONS.items():
                if start.startswith(signature):
                    stream = stack.enter_context(open_layer(stream))
        yield stream


@contextmanager
def _as_unusable() -> Iterator[None]:
    try:
        yield
    except NotImplementedError:  # zipfile raises this too, for a method such as Deflate64.
        raise UnusableInput(
            f"is packed in a way that cannot be read, such as 7z, rar or zstd. {_UNPACK}",
            "archive that cannot be read; unpack it",
        ) from None
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UnusableInput(
                f"cannot be unpacked ({error.strerror}). Set TMPDIR to a folder with more room.", "no room to unpack it"
            ) from None
        cause = show_name(describe(error))
        raise UnusableInput(f"is a damaged archive ({cause}). Copy or download it again.", "damaged archive") from error
