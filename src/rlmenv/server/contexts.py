"""Large contexts, uploaded once and then named by their hash."""

import asyncio
import codecs
import contextlib
import hashlib
import sys
import time
from collections import OrderedDict
from typing import Any, Literal

from pydantic import BaseModel, Field

from rlmenv.concurrency import in_thread
from rlmenv.env.wire import MAX_CONTEXT_BYTES, decode_blocking, fingerprint
from rlmenv.errors import InputError

_MAX_ENTRIES = 4096
_STALLED_AFTER_S = 30.0
_OBJECT_BYTES_PER_JSON_BYTE = 4


class Offer(BaseModel):
    """A context that a client is about to use. `size` and `sha256` describe its text, or its JSON, in UTF-8."""

    kind: Literal["text", "json"]
    sha256: str = Field(pattern="^[0-9a-f]{64}$")
    size: int = Field(gt=0)

    @property
    def reference(self) -> str:
        return f"{self.kind}:{self.sha256}"


class Upload:
    """A context on its way in."""

    def __init__(self, offer: Offer) -> None:
        self.offer = offer
        self.missing = offer.size
        self.stalls_at = time.monotonic() + _STALLED_AFTER_S
        self._digest = hashlib.sha256()
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogatepass")
        self.parts: list[str] = []

    def add(self, piece: bytes) -> None:
        self.missing -= len(piece)
        if self.missing < 0:
            raise ValueError("it is longer than its offer said")
        self.stalls_at = time.monotonic() + _STALLED_AFTER_S
        self._digest.update(piece)
        self.parts.append(self._decoder.decode(piece, final=not self.missing))

    def finish(self) -> Any:
        self.stalls_at = float("inf")
        if self._digest.hexdigest() != self.offer.sha256:
            raise ValueError("it does not match its hash")
        text, self.parts = "".join(self.parts), []
        return text if self.offer.kind == "text" else decode_blocking(text)


class ContextStore:
    """The most recently used contexts, within `capacity` bytes. Uploads under way get as much again."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._kept: OrderedDict[str, tuple[Any, int]] = OrderedDict()
        self._uploads: dict[str, Upload] = {}
        self._changed = asyncio.Event()

    def get(self, reference: str) -> Any:
        if reference not in self._kept:
            return None
        self._kept.move_to_end(reference)
        return self._kept[reference][0]

    async def shared(self, text: str) -> str:
        """The kept copy of a context that came whole, so that a group of sessions holds one between them."""
        digest, size = await in_thread(fingerprint, text)
        return self.get(f"text:{digest}") or self.keep(Offer(kind="text", sha256=digest, size=size), text)  # type: ignore[no-any-return]

    def keep(self, offer: Offer, value: Any) -> Any:
        size = sys.getsizeof(value) if isinstance(value, str) else offer.size * _OBJECT_BYTES_PER_JSON_BYTE
        size = min(size, self.capacity)
        if offer.size <= self.capacity and offer.reference not in self._kept:
            while self.size + size > self.capacity or len(self._kept) >= _MAX_ENTRIES:
                self.size -= self._kept.popitem(last=False)[1][1]
            self._kept[offer.reference] = value, size
            self.size += size
        return value

    async def begin(self, offer: Offer) -> Upload | None:
        """`None` if the context is here. Waits while another session uploads the same one, or there is no room."""
        if offer.size > (limit := min(MAX_CONTEXT_BYTES, self.capacity)):
            setting = "" if limit == MAX_CONTEXT_BYTES else " (--context-cache-mb)"
            raise InputError(f"The context takes {offer.size:,} bytes, past the limit of {limit:,}{setting}. Split it.")
        while offer.reference not in self._kept:
            for stalled in [upload for upload in self._uploads.values() if upload.stalls_at <= time.monotonic()]:
                self.end(stalled)
            incoming = sum(upload.offer.size for upload in self._uploads.values())
            if offer.reference not in self._uploads and incoming + offer.size <= self.capacity:
                upload = self._uploads[offer.reference] = Upload(offer)
                return upload
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _STALLED_AFTER_S / 4)
        return None

    def is_under_way(self, upload: Upload) -> bool:
        return self._uploads.get(upload.offer.reference) is upload

    def end(self, upload: Upload) -> None:
        if self.is_under_way(upload):
            del self._uploads[upload.offer.reference]
            upload.parts = []
            self._changed.set()
            self._changed = asyncio.Event()


class Receiver:
    """One session's uploads. It holds what was last offered until its reset, so that eviction cannot come between."""

    def __init__(self, store: ContextStore) -> None:
        self._store = store
        self._upload: Upload | None = None
        self._held: dict[str, Any] = {}

    @property
    def expects_piece(self) -> bool:
        return self._upload is not None

    async def offer(self, offer: Offer) -> int:
        """The number of bytes that the client must send."""
        self.abandon()
        self._upload = await self._store.begin(offer)
        if self._upload is not None:
            return offer.size
        self._held = {offer.reference: self._store.get(offer.reference)}
        return 0

    async def add(self, piece: bytes) -> int:
        """The number of bytes still to come."""
        upload = self._upload
        assert upload is not None
        try:
            if not self._store.is_under_way(upload):
                raise ValueError(f"nothing came for {_STALLED_AFTER_S:g} s")
            await in_thread(upload.add, piece)
            if not upload.missing:
                value = self._store.keep(upload.offer, await in_thread(upload.finish))
                self.abandon()
                self._held = {upload.offer.reference: value}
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
            self._store.end(self._upload)
        self._upload, self._held = None, {}
