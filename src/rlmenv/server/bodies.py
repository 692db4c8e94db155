"""HTTP bodies, read within a limit and written as the socket writes them."""

from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from rlmenv.env.wire import MAX_MESSAGE_BYTES, ErrorCode, decode, encode
from rlmenv.server.failures import Refusal


async def read_body(request: Request, limit: int = MAX_MESSAGE_BYTES) -> bytes:
    declared = request.headers.get("content-length", "")
    size, chunks = 0, []
    if not (declared.isdecimal() and int(declared) > limit):
        try:
            async for chunk in request.stream():
                chunks.append(chunk)
                if (size := size + len(chunk)) > limit:
                    break
            else:
                return b"".join(chunks)
        except ClientDisconnect:
            raise Refusal.invalid("The client hung up before its request was complete.") from None
    raise Refusal(ErrorCode.VALIDATION_ERROR, f"A request may take {limit:,} bytes.", status=413)


async def read_object(request: Request) -> dict[str, Any]:
    try:
        body = await decode(await read_body(request) or b"{}")
    except ValueError as error:
        raise Refusal(ErrorCode.INVALID_JSON, f"Invalid JSON: {error}") from None
    if not isinstance(body, dict):
        raise Refusal.invalid("The body must be a JSON object.")
    return body


def json_response(content: Any, status: int = 200) -> Response:
    return Response(encode(content), status, media_type="application/json")
