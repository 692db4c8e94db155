"""Large contexts, uploaded once and then named by their hash."""

import asyncio
import codecs
import contextlib
import hashlib
import math
import time
from typing import Any, Literal

from pydantic import BaseModel, Field

from rlmenv.concurrency import in_thread
from rlmenv.env.wire import MAX_CONTEXT_BYTES, decode_blocking
from rlmenv.errors import InputError
from rlmenv.server.contexts import ContextStore

_STALLED_AFTER_S = 60.0


class Offer(BaseModel):
    """A context that a client is about to use. `size` and `sha256` describe its text, or its JSON, in UTF-8."""

    kind: Literal["text", "json"]
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    size: int = Field(gt=0)

    @property
    def reference(self) -> str:
        return f"{self.kind}:{self.sha256}"


class _Upload:
    """A context on its way in."""

    def __init__(self, offer: Offer) -> None:
        self.offer = offer
        self.missing = offer.size
        self.stalls_at = time.monotonic() + _STALLED_AFTER_S
        self.parts: list[str] = []
        self._digest = hashlib.sha256()
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogatepass")

    def add(self, piece: bytes) -> None:
        self.missing -= len(piece)
        if self.missing < 0:
            raise ValueError("it is longer than its offer said")
        self.stalls_at = time.monotonic() + _STALLED_AFTER_S if self.missing else math.inf
        self._digest.update(piece)
        self.parts.append(self._decoder.decode(piece, final=not self.missing))

    def finish(self) -> Any:
        if self._digest.hexdigest() != self.offer.sha256:
            raise ValueError("it does not match its hash")
        parts, self.parts = self.parts, []
        text = _joined(parts)
        return text if self.offer.kind == "text" else decode_blocking(text)


def _joined(parts: list[str]) -> str:
    """Empties `parts`. One `join` would hold the GIL for seconds a gigabyte, and stall the server.

    CPython grows a local string in place. Where it copies instead, the growing steps keep the total linear.
    """
    text, taken = "", 0
    while True:  # Python 3.11 optimises no loop that ends in a condition.
        if not parts:
            return text
        count = 1 + taken // 32
        text += "".join(parts[:count])
        del parts[:count]
        taken += count


class Uploads:
    """The uploads under way: one for each context, and together no larger than the store."""

    def __init__(self, store: ContextStore) -> None:
        self.store = store
        self._under_way: dict[str, _Upload] = {}
        self._changed = asyncio.Event()

    async def begin(self, offer: Offer) -> _Upload | None:
        """`None` if the store has the context. Waits while another session uploads it, or there is no room."""
        if offer.size > (limit := min(MAX_CONTEXT_BYTES, self.store.capacity)):
            setting = "" if limit == MAX_CONTEXT_BYTES else " (--context-cache-mb)"
            raise InputError(f"The context takes {offer.size:,} bytes, past the limit of {limit:,}{setting}. Split it.")
        while self.store.get(offer.reference) is None:
            for stalled in [upload for upload in self._under_way.values() if upload.stalls_at <= time.monotonic()]:
                self.end(stalled)
            incoming = sum(upload.offer.size for upload in self._under_way.values())
            if offer.reference not in self._under_way and incoming + offer.size <= self.store.capacity:
                upload = self._under_way[offer.reference] = _Upload(offer)
                return upload
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _STALLED_AFTER_S / 4)
        return None

    def is_under_way(self, upload: _Upload) -> bool:
        return self._under_way.get(upload.offer.reference) is upload

    def end(self, upload: _Upload) -> None:
        if self.is_under_way(upload):
            del self._under_way[upload.offer.reference]
            upload.parts = []
            self._changed.set()
            self._changed = asyncio.Event()


class Receiver:
    """One session's uploads. It holds what was last offered until its reset, so that eviction cannot come between."""

    def __init__(self, uploads: Uploads) -> None:
        self._uploads = uploads
        self._store = uploads.store
        self._upload: _Upload | None = None
        self._held: dict[str, Any] = {}

    @property
    def expects_piece(self) -> bool:
        return self._upload is not None

    async def offer(self, offer: Offer) -> int:
        """The number of bytes that the client must send."""
        self.abandon()
        self._upload = await self._uploads.begin(offer)
        if self._upload is not None:
            return offer.size
        self._held = {offer.reference: self._store.get(offer.reference)}
        return 0

    async def add(self, piece: bytes) -> int:
        """The number of bytes still to come."""
        upload = self._upload
        assert upload is not None
        try:
            await in_thread(upload.add, piece)
            if not self._uploads.is_under_way(upload):  # Asked last, since it may have lost its parts meanwhile.
                raise ValueError(f"nothing came for {_STALLED_AFTER_S:g} s")
            if not upload.missing:
                context = await self._store.keep(upload.offer.reference, await in_thread(upload.finish))
                self.abandon()
                self._held = {upload.offer.reference: context}
        except ValueError as error:
            self.abandon()
            raise InputError(f"The upload failed: {error}. Offer the context again.") from None
        return upload.missing

    def take(self, reference: object) -> Any:
        held, self._held = self._held, {}
        context = held.get(reference, self._store.get(reference)) if isinstance(reference, str) else None
        if context is None:
            raise InputError("The server does not hold the context that context_ref names. Upload it again.")
        return context

    def abandon(self) -> None:
        if self._upload is not None:
            self._uploads.end(self._upload)
        self._upload, self._held = None, {}
