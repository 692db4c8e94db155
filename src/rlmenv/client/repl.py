"""The client of the REPL environment."""

from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from rlmenv.client.channel import Channel
from rlmenv.client.generic import EnvClient, SyncEnvClient
from rlmenv.client.uploads import LargeContext
from rlmenv.concurrency import run_blocking
from rlmenv.env.wire import Feature, is_large
from rlmenv.episode.schema import AnswerType
from rlmenv.errors import ConfigError
from rlmenv.types import REPLAction, REPLObservation, REPLState, StepResult


class REPLEnv(EnvClient[REPLAction, REPLObservation, REPLState]):
    """The methods of `LocalREPLEnv`, async, on a server. `.sync()` gives the blocking client."""

    _uploaded: LargeContext | None = None

    async def reset(
        self, context: Any = None, task_prompt: str | None = None, **overrides: Any
    ) -> StepResult[REPLObservation]:
        """Start an episode. The keywords are those of `REPLEnvironment.reset_async`, and `task_id`."""
        arguments = {"context": context, "task_prompt": task_prompt, **overrides}
        if not isinstance(output_type := arguments.get("output_type"), dict | None):
            arguments["output_type"] = _schema_of(output_type)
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
        return (await self.state()).namespace_keys

    async def close(self) -> None:
        self._uploaded = None
        await super().close()

    def sync(self) -> "SyncREPLEnv":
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
        return run_blocking(self.async_client.reset(context, task_prompt, **overrides))

    def execute(self, code: str, timeout_s: float | None = None) -> StepResult[REPLObservation]:
        return run_blocking(self.async_client.execute(code, timeout_s))

    def submit_final_answer(self, answer: object) -> StepResult[REPLObservation]:
        return run_blocking(self.async_client.submit_final_answer(answer))

    def get_variable(self, name: str) -> StepResult[REPLObservation]:
        return run_blocking(self.async_client.get_variable(name))

    def list_variables(self) -> list[str]:
        return run_blocking(self.async_client.list_variables())


class _EveryField(GenerateJsonSchema):
    def field_is_required(self, field: Any, total: bool) -> bool:
        return super().field_is_required(field, total) or bool(field["schema"]["type"] == "default")


def _schema_of(output_type: Any) -> Any:
    """A Python type's JSON Schema with its definitions written in place, since a server follows no references.

    A schema neither fills in defaults nor drops stray keys, as the type would. So it asks for exactly the type's
    fields: otherwise a right answer could be accepted, and then scored as wrong.
    """
    try:
        schema = pydantic.TypeAdapter(output_type).json_schema(schema_generator=_EveryField)
        definitions = schema.pop("$defs", {})
        return _inlined(schema, definitions)
    except (pydantic.PydanticUserError, NameError, TypeError, RecursionError) as error:
        raise ConfigError(
            f"output_type {output_type!r} has no finite JSON Schema. Use a type such as list[int] or a pydantic model."
        ) from error


def _inlined(part: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(part, list):
        return [_inlined(item, definitions) for item in part]
    if not isinstance(part, dict):
        return part
    if isinstance(reference := part.get("$ref"), str):
        beside = {key: value for key, value in part.items() if key != "$ref"}
        return _inlined(definitions[reference.rpartition("/")[2]] | beside, definitions)
    if part.get("type") == "object" and "properties" in part:
        part = part | {"additionalProperties": part.get("additionalProperties", False)}
    return {key: _inlined(value, definitions) for key, value in part.items()}
