"""This module states which images a sub-call may carry, and reads their headers. The host checks with it too.

It never decodes pixels, so the host needs no image library for what a cell sends.
"""

import struct

MAX_IMAGES = 20
MAX_SIDE = 8000
MAX_IMAGE_BYTES = 3_750_000  # In base64 that is 5 MB, the most that Anthropic's API takes everywhere.
MAX_CALL_BYTES = 15_000_000

_MOST_JPEG_SEGMENTS = 1000
_JPEG_FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def read_header(data: bytes) -> tuple[str, int, int]:
    """Give the media type, width and height of an image that can be sent as it is. Raise `ValueError` for any other."""
    try:
        kind, (width, height) = _measure(data)
    except (struct.error, IndexError):
        raise ValueError("its header is cut short") from None
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        raise ValueError(f"it has {width:,} x {height:,} pixels, and a side may have 1 to {MAX_SIDE:,}")
    if len(data) > MAX_IMAGE_BYTES:
        raise ValueError(f"it has {len(data):,} bytes, and the limit is {MAX_IMAGE_BYTES:,}")
    return f"image/{kind}", width, height


def check_call(sizes: list[int]) -> None:
    """Raise `ValueError` unless images with so many bytes each fit in one sub-call."""
    if len(sizes) > MAX_IMAGES or sum(sizes) > MAX_CALL_BYTES:
        raise ValueError(
            f"One prompt takes up to {MAX_IMAGES} images and {MAX_CALL_BYTES:,} bytes, not {len(sizes):,} images and "
            f"{sum(sizes):,} bytes. Spread them over the prompts of llm_query_batched."
        )


def _measure(data: bytes) -> tuple[str, tuple[int, ...]]:
    if data.startswith(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"):
        return "png", struct.unpack_from(">II", data, 16)
    if data.startswith((b"GIF87a", b"GIF89a")):
        return "gif", struct.unpack_from("<HH", data, 6)
    if data.startswith(b"\xff\xd8\xff"):
        return "jpeg", _jpeg_size(data)
    if data.startswith(b"RIFF") and data[8:15] == b"WEBPVP8":
        return "webp", _webp_size(data)
    raise ValueError("it is not a PNG, JPEG, GIF or WebP file")


def _jpeg_size(data: bytes) -> tuple[int, int]:
    position = 2
    for _ in range(_MOST_JPEG_SEGMENTS):
        _, marker, length, _, height, width = struct.unpack_from(">BBHBHH", data, position)
        if marker in _JPEG_FRAMES:
            return width, height
        position += 1 if marker == 0xFF else 2 + length  # A marker may be padded with 0xFF.
    raise ValueError("its header gives no size")


def _webp_size(data: bytes) -> tuple[int, int]:
    if data[15] == ord("X"):
        return int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1
    if data[15] == ord("L"):
        [bits] = struct.unpack_from("<I", data, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", data, 26)
    return width & 0x3FFF, height & 0x3FFF
