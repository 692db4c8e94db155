"""The client of the REPL environment."""

from typing import Any

from rlmenv.client.channel import Channel
from rlmenv.client.generic import EnvClient, SyncEnvClient
from rlmenv.client.output_types import schema_of
from rlmenv.client.uploads import LargeContext
from rlmenv.concurrency import run_blocking
from rlmenv.env.wire import Feature, is_large
from rlmenv.episode.schema import AnswerType
from rlmenv.types import REPLAction, REPLObservation, REPLState, StepResult


class REPLEnv(EnvClient[REPLAction, REPLObservation, REPLState]):
    """The methods of `LocalREPLEnv`, async, on a server. `.sync()` gives the blocking client."""

    _uploaded: LargeContext | None = None

    async def reset(
        self, context: Any = None, task_prompt: str | None = None, **overrides: Any
    ) -> StepResult[REPLObservation]:
        """Start an episode. The keywords are those of `REPLEnvironment.reset_async`.

        On a server with tasks, `task_id`, or `split` and `index`, choose one of those instead.
        """
        arguments = {"context": context, "task_prompt": task_prompt, **overrides}
        if not isinstance(output_type := arguments.get("output_type"), dict | None):
            arguments["output_type"] = schema_of(output_type)
            if (expected := arguments.get("expected_answer")) is not None:
                arguments["expected_answer"] = AnswerType(output_type).as_expected(expected)
        return await super().reset(**{name: value for name, value in arguments.items() if value is not None})

    async def execute(self, code: str, timeout_s: float | None = None) -> StepResult[REPLObservation]:
        """Run one cell."""
        return await self.step(REPLAction(code=code), timeout_s)

    async def submit_final_answer(self, answer: object) -> StepResult[REPLObservation]:
        """End the episode with this answer."""
        return await self.step(REPLAction.submitting(answer))

    async def get_variable(self, name: str) -> StepResult[REPLObservation]:
        """Take a step that prints the variable's `repr`."""
        return await self.step(REPLAction.showing(name))

    async def list_variables(self) -> list[str]:
        """The names in the REPL, helpers included, without taking a step."""
        return (await self.state()).namespace_keys

    async def close(self) -> None:
        self._uploaded = None
        await super().close()

    def sync(self) -> "SyncREPLEnv":
        """The same session, with blocking methods."""
        return SyncREPLEnv(self)

    def _step_payload(self, action: REPLAction) -> dict[str, Any]:
        if not isinstance(action, REPLAction):
            raise TypeError(f"step takes a REPLAction, not a {type(action).__name__}. Write REPLAction(code=...).")
        return action.model_dump(exclude_defaults=True)

    def _parse_result(self, payload: dict[str, Any]) -> StepResult[REPLObservation]:
        outcome = {"reward": payload.get("reward"), "done": payload.get("done", False)}
        return StepResult.of(REPLObservation.model_validate(payload["observation"] | outcome))

    def _parse_state(self, payload: dict[str, Any]) -> REPLState:
        return REPLState.model_validate(payload)

    async def _reset_payload(self, arguments: dict[str, Any], channel: Channel) -> dict[str, Any]:
        if Feature.UPLOAD not in channel.features or not is_large(arguments.get("context")):
            return arguments
        self._uploaded = await LargeContext.of(arguments["context"])  # Held, so that the next reset need not hash it.
        return arguments | {"context": None, "context_ref": await self._uploaded.make_known(channel)}


class SyncREPLEnv(SyncEnvClient[REPLAction, REPLObservation, REPLState]):
    """A `REPLEnv` with blocking methods."""

    async_client: REPLEnv

    def reset(
        self, context: Any = None, task_prompt: str | None = None, **overrides: Any
    ) -> StepResult[REPLObservation]:
        """Start an episode. The keywords are those of `REPLEnv.reset`."""
        return run_blocking(self.async_client.reset(context, task_prompt, **overrides))

    def execute(self, code: str, timeout_s: float | None = None) -> StepResult[REPLObservation]:
        """Run one cell."""
        return run_blocking(self.async_client.execute(code, timeout_s))

    def submit_final_answer(self, answer: object) -> StepResult[REPLObservation]:
        """End the episode with this answer."""
        return run_blocking(self.async_client.submit_final_answer(answer))

    def get_variable(self, name: str) -> StepResult[REPLObservation]:
        """Take a step that prints the variable's `repr`."""
        return run_blocking(self.async_client.get_variable(name))

    def list_variables(self) -> list[str]:
        """The names in the REPL, helpers included, without taking a step."""
        return run_blocking(self.async_client.list_variables())
