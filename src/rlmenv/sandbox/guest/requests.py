"""Requests from the host to the zygote or a holder. They have a fixed size, so each keeps its own open files."""

import marshal

Request = tuple[str | int | None, ...]

SIZE = 512


def pack(request: Request) -> bytes:
    data = marshal.dumps(request)
    if len(data) > SIZE:
        raise OSError("the path of the temporary folder is too long")
    return data.ljust(SIZE, b"\0")
