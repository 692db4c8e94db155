"""What runs on each node: one actor, whose episodes share its sandbox and its copies of the contexts."""

import pickle
import shutil
import tempfile
import uuid
from pathlib import Path
from typing import Any

from rlmenv import __version__
from rlmenv.errors import ConfigError
from rlmenv.eval.contexts import Context
from rlmenv.eval.outages import PERMANENT
from rlmenv.eval.plan import Job
from rlmenv.eval.player import Player
from rlmenv.eval.records import EpisodeResult


class Node:
    """It writes no result. The driver does, once, so a node that dies can neither lose nor repeat one."""

    def __init__(self, version: str, pickled: bytes, traces: bool) -> None:
        if version != __version__:
            raise ConfigError(f"it has rlmenv {__version__}, not {version}")
        self._scratch = Path(tempfile.gettempdir()) / f"rlmenv-eval-{uuid.uuid4().hex}" if traces else None
        setup, rules = pickle.loads(pickled)
        self._player = Player(setup, rules, self._scratch)

    async def ready(self) -> None:
        if self._scratch is not None:
            self._scratch.mkdir(mode=0o700)

    async def play(self, job: Job, context: list[Any]) -> tuple[EpisodeResult, bytes | None] | Exception:
        """The result and its trace. In a list, the context's reference is fetched only if this node lacks it."""

        async def fetch() -> Context:
            fetched: Context = await context[0]
            return fetched

        try:
            result = await self._player.play(job, fetch)
        except PERMANENT as error:
            return error  # Raised, it would arrive with a traceback in its message.
        if self._scratch is None or result.trace is None:
            return result, None
        path = self._scratch / result.trace
        trace = path.read_bytes()
        path.unlink()
        return result, trace

    async def close(self) -> None:
        if self._scratch is not None:
            shutil.rmtree(self._scratch, ignore_errors=True)
