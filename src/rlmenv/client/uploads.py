"""Send a context once, and name it by its hash from then on."""

import json
import threading
import weakref
from typing import Any

from rlmenv.client.channel import Channel
from rlmenv.concurrency import in_thread
from rlmenv.env.wire import fingerprint, tagged
from rlmenv.sandbox.contexts import text_pieces

# Text cannot change, so the clients of one group hash it once between them. An entry holds its text, so its id is safe.
_of_text: "weakref.WeakValueDictionary[int, LargeContext]" = weakref.WeakValueDictionary()


class LargeContext:
    def __init__(self, kind: str, text: str) -> None:
        self._kind = kind
        self._text = text
        self._fingerprint: tuple[str, int] | None = None
        self._hashing = threading.Lock()

    @classmethod
    async def of(cls, context: Any) -> "LargeContext":
        if isinstance(context, str):
            return _of_text.setdefault(id(context), cls("text", context))
        return cls("json", await in_thread(_as_json, context))

    async def make_known(self, channel: Channel) -> str:
        """Upload the context unless the server has it, and give its reference."""
        sha256, size = self._fingerprint or await in_thread(self._hash)
        offer = {"type": "upload", "data": {"kind": self._kind, "sha256": sha256, "size": size}}
        if (await channel.request(json.dumps(offer)))["missing"]:
            for piece in text_pieces(self._text):
                await channel.request(piece)
        return f"{self._kind}:{sha256}"

    def _hash(self) -> tuple[str, int]:
        with self._hashing:
            self._fingerprint = self._fingerprint or fingerprint(self._text)
            return self._fingerprint


def _as_json(context: Any) -> str:
    return json.dumps(tagged(context), ensure_ascii=False, separators=(",", ":"))
