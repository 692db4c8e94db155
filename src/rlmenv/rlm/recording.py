"""A conversation's trace: a new one, or one that is taken up again."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl

from rlmenv.options import flatten_options
from rlmenv.rlm.model import Model
from rlmenv.rlm.options import RunOptions
from rlmenv.rubrics import Rubric
from rlmenv.trace.events import Resumed
from rlmenv.trace.reader import Trace
from rlmenv.trace.writer import TraceFile, TraceWriter


@dataclass(frozen=True)
class Reopened:
    """A trace to go on with. `metadata` replaces its own."""

    trace: Trace
    metadata: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Recording:
    """All that a trace's header is made from."""

    options: RunOptions
    model: Model
    sub_model: Model
    rubric: Rubric
    seed: int

    def open(self, target: TraceFile | Reopened, context: Any, question: str) -> TraceWriter:
        """This blocks while a large context is hashed or stored."""
        if isinstance(target, TraceFile):
            settings = {"python": platform.python_version(), "seed": self.seed, **self._settings()}
            return TraceWriter.create(target, context, settings, self.secrets())
        writer = TraceWriter.reopen(target.trace, self.secrets())
        metadata = {} if target.metadata is None else {"metadata": dict(target.metadata)}
        try:
            writer(Resumed(id=question, parent=None, settings=self._settings() | metadata))
        except BaseException:
            writer.close()
            raise
        return writer

    def _settings(self) -> dict[str, Any]:
        options = flatten_options(self.options)
        return {
            "model": self.model.label,
            "sub_model": self.sub_model.label,
            "rubric": type(self.rubric).__name__,
            "tools": {tool.name: tool.description for tool in options.pop("tools")},
            "options": options,
        }

    def secrets(self) -> list[str]:
        """The clients' keys, and the query values of their addresses."""
        found = []
        for client in (self.model.client, self.sub_model.client):
            found += [value for name, value in vars(client).items() if name.endswith(("key", "token", "secret"))]
            found += [value for _, value in parse_qsl(str(getattr(client, "endpoint", "")).partition("?")[2])]
        return [value for value in found if isinstance(value, str)]
