"""What serving adds to the REPL environment: a client's limits, uploaded contexts and the operator's tasks."""

import difflib
import functools
import inspect
from typing import Any

from rlmenv.env.options import ClientLimits
from rlmenv.env.repl import REPLEnvironment
from rlmenv.env.wire import Feature, is_large, tagged
from rlmenv.errors import ConfigError
from rlmenv.server.contexts import ContextStore, Receiver
from rlmenv.server.driver import Driver, as_data
from rlmenv.server.threads import SessionThread
from rlmenv.text import one_line


class REPLDriver(Driver):
    env: REPLEnvironment

    def __init__(self, env: REPLEnvironment, store: ContextStore) -> None:
        super().__init__(env, SessionThread())
        env.client_limits = env.client_limits or ClientLimits()
        self.uploads = Receiver(store)
        self._store = store

    @property
    def features(self) -> list[Feature]:
        return [*super().features, Feature.UPLOAD]

    async def reset(self, arguments: dict[str, Any]) -> Any:
        arguments = dict(arguments)
        if (reference := arguments.pop("context_ref", None)) is not None:
            if arguments.get("context") is not None:
                raise ConfigError("Give reset either context or context_ref, not both.")
            arguments["context"] = self.uploads.take(reference)
        elif isinstance(context := arguments.get("context"), str) and is_large(context):
            arguments["context"] = await self._store.shared(context)
        _require_known(arguments, _reset_arguments(type(self.env)))
        return await self.call(self._reset, **arguments)

    async def state(self) -> dict[str, Any]:
        state = self.env.state
        omitted = is_large(state.context)
        context = None if omitted else tagged(state.context)
        return as_data(state, exclude={"context"}) | {"context": context, "context_omitted": omitted}

    async def close(self) -> None:
        self.uploads.abandon()
        await super().close()

    def _driving(self, branch: Any) -> Driver:
        return REPLDriver(branch, self._store)


@functools.cache
def _reset_arguments(kind: Any) -> frozenset[str]:
    parameters = [*inspect.signature(kind.reset).parameters, *inspect.signature(kind.reset_async).parameters]
    return frozenset([*parameters, *inspect.signature(REPLEnvironment.reset_async).parameters]) - {"self", "kwargs"}


def _require_known(arguments: dict[str, Any], known: frozenset[str]) -> None:
    """A misspelt `expected_answer` that was dropped in silence would score every episode zero."""
    for name in arguments.keys() - known:
        name = one_line(str(name))
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
        advice = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(sorted(known))}."
        raise ConfigError(f"reset has no argument {name!r}. {advice}")
