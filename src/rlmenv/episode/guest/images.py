"""This module turns what a cell gives as `images` into files that providers take. It runs only in the sandbox."""

import base64
import contextlib
import io
import os
import re
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from rlmenv.episode.guest.image_headers import MAX_IMAGE_BYTES, check_call, read_header
from rlmenv.errors import install_command

_CONVERTED_SIDE = 2000
_JPEG_QUALITY = 85  # Even pure noise then stays within the limit of bytes.
_REQUEST_CHARACTERS = 64 * 2**20
_PAGE = re.compile(r"(.*)#page=(\d+)", re.DOTALL)

_rendering = threading.Lock()  # PDFium is not safe for threads.


def encode_all(entries: list[Any]) -> list[list[str]]:
    """Give each prompt's images in base64. All are read before any is sent, so a wrong path costs nothing."""
    by_path: dict[str, str] = {}

    def encode(source: Any) -> str:
        if not isinstance(source, str | os.PathLike):
            return base64.b64encode(_from_object(source)).decode()
        if (path := os.fsdecode(source)) not in by_path:
            by_path[path] = base64.b64encode(_from_path(path)).decode()
        return by_path[path]

    encoded = []
    for entry in entries:
        encoded.append([encode(source) for source in _sources_in(entry)])
        check_call([len(image.rstrip("=")) * 3 // 4 for image in encoded[-1]])
    return encoded


def in_parts(encoded: list[list[str]]) -> Iterator[slice]:
    """Divide a batch into requests that the sandbox's channel carries."""
    start = size = 0
    for index, images in enumerate(encoded):
        if (size := size + sum(map(len, images))) > _REQUEST_CHARACTERS:
            yield slice(start, index)
            start, size = index, sum(map(len, images))
    yield slice(start, None)


def _sources_in(entry: Any) -> list[Any]:
    is_many = isinstance(entry, Iterable) and not (
        isinstance(entry, str | bytes | bytearray) or hasattr(entry, "shape")
    )
    return [] if entry is None else list(entry) if is_many else [entry]


def _from_path(name: str) -> bytes:
    paged = _PAGE.fullmatch(name)
    with open(paged[1] if paged else name, "rb") as file:
        return _from_file(file, name, int(paged[2]) if paged else None)


def _from_object(source: Any) -> bytes:
    if hasattr(source, "savefig"):
        source.savefig(saved := io.BytesIO(), format="png")
        source = saved.getvalue()
    if isinstance(source, bytes | bytearray):
        return _from_file(io.BytesIO(source), "An image given as bytes", None)
    if hasattr(source, "getbands"):
        return _as_jpeg(source)
    raise TypeError(f"An image is a path, bytes, a PIL image or a matplotlib figure, not a {type(source).__name__}.")


def _from_file(file: io.BufferedIOBase, name: str, page: int | None) -> bytes:
    data = file.read(MAX_IMAGE_BYTES + 1)
    with contextlib.suppress(ValueError):
        read_header(data)
        if page in (None, 1):
            return data
    file.seek(0)
    try:
        return _pdf_page(file, page) if b"%PDF-" in data[:1024] else _converted(file, page)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{name} must be converted before it is sent, and {error.name} is missing. "
            f"The user can install it with {install_command('pdf')}."
        ) from None
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"{name} cannot be sent as an image: {error}") from None


def _pdf_page(file: io.BufferedIOBase, page: int | None) -> bytes:
    import pypdfium2  # type: ignore[import-untyped]

    with _rendering, contextlib.closing(pypdfium2.PdfDocument(file)) as document:
        document.init_forms()  # Otherwise a filled form is drawn empty.
        sheet = document[_index_of(page, len(document))]
        return _as_jpeg(sheet.render(scale=_CONVERTED_SIDE / max(sheet.get_size())).to_pil())


def _converted(file: io.BufferedIOBase, page: int | None) -> bytes:
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(file) as image:  # type: ignore[arg-type]
            image.seek(_index_of(page, getattr(image, "n_frames", 1) if image.format == "TIFF" else 1))
            return _as_jpeg(image)
    except UnidentifiedImageError:
        raise ValueError("it is neither a PDF nor an image in a format that Pillow reads.") from None


def _index_of(page: int | None, count: int) -> int:
    if (page is None and count != 1) or not (page is None or 1 <= page <= count):
        raise ValueError(f"it has {count:,} pages. End its path with one of #page=1 to #page={count}.")
    return (page or 1) - 1


def _as_jpeg(image: Any) -> bytes:
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Converting would clip nearly all of its greys to white.
        image = image.convert("I").point(lambda grey: grey / 257)
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.thumbnail((_CONVERTED_SIDE, _CONVERTED_SIDE))
    paper = Image.new("RGB", image.size, "white")
    paper.paste(image, mask=image if image.mode == "RGBA" else None)
    paper.save(saved := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
    return saved.getvalue()
