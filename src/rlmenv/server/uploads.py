"""This module receives large contexts, which a client uploads once and then names by their hash.

The client offers a context's hash and size. If the server lacks it, the client sends it in binary pieces.
"""

import asyncio
import codecs
import contextlib
import math
import time
from typing import Any, Literal

from pydantic import BaseModel, Field

from rlmenv.concurrency import in_thread
from rlmenv.context import WIRE_JSON, ContextCache, fingerprint, text_pieces
from rlmenv.errors import InputError
from rlmenv.protocol import MAX_UPLOAD_BYTES

STALL_TIMEOUT_S = 60.0
"""Another session may take the place of an upload that has had no piece for this long."""


class Offer(BaseModel):
    """An offer names a context that a client is about to use, by the size and hash of its text or JSON in UTF-8."""

    kind: Literal["text", "json"]
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    size: int = Field(gt=0)

    @property
    def reference(self) -> str:
        """This is the context's key in the cache, and a reset's `context_ref`."""
        return f"{self.kind}:{self.sha256}"


class _Upload:
    """A context on its way in."""

    def __init__(self, offer: Offer) -> None:
        self.offer = offer
        self.missing = offer.size
        self.stalls_at = time.monotonic() + STALL_TIMEOUT_S
        self.parts: list[str] = []
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogatepass")

    def add(self, piece: bytes) -> None:
        self.missing -= len(piece)
        if self.missing < 0:
            raise ValueError("it is longer than its offer said")
        self.stalls_at = time.monotonic() + STALL_TIMEOUT_S if self.missing else math.inf
        self.parts.append(self._decoder.decode(piece, final=not self.missing))

    def finish(self) -> Any:
        parts, self.parts = self.parts, []
        text = join_in_place(parts)
        if fingerprint(text_pieces(text)).sha256 != self.offer.sha256:
            raise ValueError("it does not match its hash")
        return text if self.offer.kind == "text" else WIRE_JSON.loads(text)


def join_in_place(parts: list[str]) -> str:
    """Join `parts` a few at a time, and empty the list.

    One `join` would hold the GIL for seconds a gigabyte, and stall the server. CPython grows a local string in place.
    Where it copies instead, the growing steps keep the total linear.
    """
    text, taken = "", 0
    while True:  # Python 3.11 optimises no loop that ends in a condition.
        if not parts:
            return text
        count = 1 + taken // 32
        text += "".join(parts[:count])
        del parts[:count]
        taken += count


class UploadRegistry:
    """A registry tracks a server's uploads under way: one for each context, and together no larger than the cache."""

    def __init__(self, cache: ContextCache) -> None:
        self.cache = cache
        self._under_way: dict[str, _Upload] = {}
        self._changed = asyncio.Event()

    async def begin(self, offer: Offer) -> _Upload | None:
        """Start an upload, or return `None` if the cache has the context.

        This waits while another session uploads the same context, or while there is no room.
        """
        if offer.size > (limit := min(MAX_UPLOAD_BYTES, self.cache.capacity)):
            setting = "" if limit == MAX_UPLOAD_BYTES else " (--context-cache-mb)"
            raise InputError(f"The context takes {offer.size:,} bytes, past the limit of {limit:,}{setting}. Split it.")
        while self.cache.get(offer.reference) is None:
            for stalled in [upload for upload in self._under_way.values() if upload.stalls_at <= time.monotonic()]:
                self.end(stalled)
            incoming = sum(upload.offer.size for upload in self._under_way.values())
            if offer.reference not in self._under_way and incoming + offer.size <= self.cache.capacity:
                upload = self._under_way[offer.reference] = _Upload(offer)
                return upload
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), STALL_TIMEOUT_S / 4)
        return None

    def is_under_way(self, upload: _Upload) -> bool:
        """Say whether an upload still has its place."""
        return self._under_way.get(upload.offer.reference) is upload

    def end(self, upload: _Upload) -> None:
        """Drop an upload, finished or not, and wake the sessions that wait."""
        if self.is_under_way(upload):
            del self._under_way[upload.offer.reference]
            upload.parts = []
            self._changed.set()
            self._changed = asyncio.Event()


class SessionUploads:
    """This is one session's side of the uploads.

    It holds the context that was last offered until the session's reset, so that eviction cannot come between.
    """

    def __init__(self, registry: UploadRegistry) -> None:
        self._registry = registry
        self._cache = registry.cache
        self._upload: _Upload | None = None
        self._held: dict[str, Any] = {}

    @property
    def expects_piece(self) -> bool:
        """This is true while the next binary message is a piece of an upload."""
        return self._upload is not None

    async def offer(self, offer: Offer) -> int:
        """Take an offer, and return the number of bytes that the client must send."""
        self.abandon()
        self._upload = await self._registry.begin(offer)
        if self._upload is not None:
            return offer.size
        self._held = {offer.reference: self._cache.get(offer.reference)}
        return 0

    async def add(self, piece: bytes) -> int:
        """Take a piece, and return the number of bytes still to come."""
        upload = self._upload
        assert upload is not None
        try:
            await in_thread(upload.add, piece)
            if not self._registry.is_under_way(upload):  # Asked last, since it may have lost its parts meanwhile.
                raise ValueError(f"nothing came for {STALL_TIMEOUT_S:g} s")
            if not upload.missing:
                context = await self._cache.add(upload.offer.reference, await in_thread(upload.finish))
                self.abandon()
                self._held = {upload.offer.reference: context}
        except ValueError as error:
            self.abandon()
            raise InputError(f"The upload failed: {error}. Offer the context again.") from None
        return upload.missing

    def take(self, reference: object) -> Any:
        """Return the context that a reset names, and stop holding it."""
        held, self._held = self._held, {}
        context = held.get(reference, self._cache.get(reference)) if isinstance(reference, str) else None
        if context is None:
            raise InputError("The server does not hold the context that context_ref names. Upload it again.")
        return context

    def abandon(self) -> None:
        """Give up any upload under way, and any context that is held."""
        if self._upload is not None:
            self._registry.end(self._upload)
        self._upload, self._held = None, {}
