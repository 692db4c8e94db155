"""This module holds the client of the REPL environment, which also uploads large contexts and sends output types."""

import json
import threading
import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import pydantic
import pydantic_core
from pydantic.json_schema import GenerateJsonSchema

from rlmenv.client.env_client import EnvClient, SyncEnvClient
from rlmenv.client.session_socket import SOCKET_LOOP, SessionSocket
from rlmenv.concurrency import in_thread, run_blocking
from rlmenv.context import WIRE_JSON, Fingerprint, fingerprint, text_pieces
from rlmenv.episode.answer_types import AnswerType
from rlmenv.errors import ConfigError, InputError
from rlmenv.protocol import Feature, is_large
from rlmenv.rubrics.task import TaskInfo
from rlmenv.types import REPLAction, REPLObservation, REPLState, StepResult


class REPLEnv(EnvClient[REPLAction, REPLObservation, REPLState]):
    """This client has the methods of `LocalREPLEnv`, async and on a server. `.sync()` gives the blocking client."""

    _uploaded: "_LargeContext | None" = None

    async def reset(
        self, context: Any = None, task_prompt: str | None = None, **overrides: Any
    ) -> StepResult[REPLObservation]:
        """Start an episode. The keywords are those of `REPLEnvironment.reset_async`.

        On a server with tasks, `task_id`, or `split` and `index`, choose one of those instead.
        """
        arguments = {"context": context, "task_prompt": task_prompt, **overrides}
        if (task := arguments.get("task_info")) is not None:
            if not isinstance(task, TaskInfo):
                raise ConfigError(f"task_info must be a TaskInfo, not a {type(task).__name__}. Use task_metadata.")
            own = {"task_prompt": task.task_prompt, "expected_answer": task.expected_answer}
            arguments |= {name: value for name, value in own.items() if arguments.get(name) is None}
        if isinstance(metadata := arguments.get("task_metadata"), Mapping):
            arguments["task_metadata"] = _sendable(metadata)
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

    async def give_up(self) -> StepResult[REPLObservation]:
        """End the episode with no answer, as if its steps had run out.

        A server that has no message for this is sent empty steps until they do.
        """
        socket = self._socket
        if socket is not None and Feature.GIVE_UP in socket.features:
            return self._parse_result(await SOCKET_LOOP.run(self._request({"type": "give_up"})))
        while not (step := await self.step(REPLAction())).done:
            pass
        return step

    async def get_variable(self, name: str) -> StepResult[REPLObservation]:
        """Take a step that prints the variable's `repr`."""
        return await self.step(REPLAction.showing(name))

    async def list_variables(self) -> list[str]:
        """List the names in the REPL, helpers included, without taking a step."""
        return (await self.state()).namespace_keys

    async def close(self) -> None:
        """End the session, and any step under way. Only `reset` and `connect` open another."""
        self._uploaded = None
        await super().close()

    def sync(self) -> "SyncREPLEnv":
        """Return the same session, with blocking methods."""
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

    async def _reset_payload(self, arguments: dict[str, Any], socket: SessionSocket) -> dict[str, Any]:
        if task := arguments.pop("task_info", None):
            arguments = _sent_form(task, socket.features) | arguments
        if Feature.UPLOAD not in socket.features or not is_large(arguments.get("context")):
            return arguments
        self._uploaded = await _LargeContext.of(arguments["context"])  # Held, so the next reset need not hash it.
        return arguments | {"context": None, "context_ref": await self._uploaded.upload(socket)}


class SyncREPLEnv(SyncEnvClient[REPLAction, REPLObservation, REPLState]):
    """This is a `REPLEnv` with blocking methods."""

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

    def give_up(self) -> StepResult[REPLObservation]:
        """End the episode with no answer, as if its steps had run out."""
        return run_blocking(self.async_client.give_up())

    def get_variable(self, name: str) -> StepResult[REPLObservation]:
        """Take a step that prints the variable's `repr`."""
        return run_blocking(self.async_client.get_variable(name))

    def list_variables(self) -> list[str]:
        """List the names in the REPL, helpers included, without taking a step."""
        return run_blocking(self.async_client.list_variables())


def _sent_form(task: TaskInfo, features: frozenset[str]) -> dict[str, Any]:
    """Give the arguments that carry a task's metadata, id and metric, as far as the server takes them."""
    metadata = _sendable(task.metadata)
    if Feature.TASK_INFO in features:
        return {"task_info": {"metadata": metadata, "id": task.id, "metric": task.metric}}
    # OpenEnv's server lists no features, and drops an argument that its environment lacks. Ours refuses one.
    return {} if features else {"task_metadata": metadata}


def _sendable(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A dataset's columns may hold anything. A value that cannot be sent, such as a date, travels as its text."""

    def convert(value: Any) -> Any:
        try:
            WIRE_JSON.tag(value)
        except InputError:
            return pydantic_core.to_jsonable_python(value, bytes_mode="base64", fallback=str)
        return value

    return {name: convert(value) for name, value in metadata.items()}


class _LargeContext:
    """A context that is sent once, and named by its hash from then on."""

    def __init__(self, kind: str, text: str) -> None:
        self._kind = kind
        self._text = text
        self._fingerprint: Fingerprint | None = None
        self._hashing = threading.Lock()

    @classmethod
    async def of(cls, context: Any) -> "_LargeContext":
        if isinstance(context, str):
            return _large_texts.setdefault(id(context), cls("text", context))
        return cls("json", await in_thread(_as_json, context))

    async def upload(self, socket: SessionSocket) -> str:
        """Upload the context unless the server has it, and return its reference."""
        sha256, size = self._fingerprint or await in_thread(self._hash)
        offer = {"type": "upload", "data": {"kind": self._kind, "sha256": sha256, "size": size}}
        if (await socket.request(json.dumps(offer)))["missing"]:
            for piece in text_pieces(self._text):
                await socket.request(piece)
        return f"{self._kind}:{sha256}"

    def _hash(self) -> Fingerprint:
        with self._hashing:
            self._fingerprint = self._fingerprint or fingerprint(text_pieces(self._text))
            return self._fingerprint


# Text cannot change, so the clients of one group hash it once between them. An entry holds its text, so its id is safe.
_large_texts: weakref.WeakValueDictionary[int, _LargeContext] = weakref.WeakValueDictionary()


def _as_json(context: Any) -> str:
    return json.dumps(WIRE_JSON.tag(context), ensure_ascii=False, separators=(",", ":"))


class _ExactSchema(GenerateJsonSchema):
    def field_is_required(self, field: Any, total: bool) -> bool:
        return super().field_is_required(field, total) or bool(field["schema"]["type"] == "default")

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        if schema.get("keys_schema", {}).get("type", "any") not in ("any", "str"):
            raise TypeError("A JSON Schema neither checks nor converts keys that are not text.")
        return super().dict_schema(schema)


def _schema_of(output_type: Any) -> dict[str, Any]:
    """Write a type as a JSON Schema with its definitions in place, since a server follows no references.

    A schema neither fills in defaults nor drops stray keys, as the type would. So it asks for exactly the type's
    fields: otherwise a right answer could be accepted, and then scored as wrong. For the same reason, a type whose
    values need converting is refused here, also for a server that would take its schema.
    """
    import jsonref  # type: ignore[import-untyped]  # It imports `requests`, which few clients need to wait for.

    try:
        schema = pydantic.TypeAdapter(output_type).json_schema(schema_generator=_ExactSchema)
        inlined = jsonref.replace_refs(schema, loader=_refuse_to_fetch, merge_props=True)
        return AnswerType.untrusted(_closed({key: part for key, part in inlined.items() if key != "$defs"})).json_schema
    except (
        ConfigError,
        pydantic.PydanticUserError,
        jsonref.JsonRefError,
        NameError,
        TypeError,
        RecursionError,
    ) as error:
        raise ConfigError(
            f"A server cannot check output_type {output_type!r}. Build it from str, int, float, bool, Literal, enums, "
            "list[...], dict[str, ...] and models that do not contain themselves: a list for a set or a tuple, and "
            "str for a date or a key."
        ) from error


def _refuse_to_fetch(address: str) -> NoReturn:
    raise TypeError(f"The schema refers to another document, {address}.")


def _closed(part: Any) -> Any:
    """Copy a schema, so that each object with named fields forbids any others unless it says otherwise."""
    if isinstance(part, list):
        return [_closed(item) for item in part]
    if not isinstance(part, dict):
        return part
    closed = {key: _closed(value) for key, value in part.items()}
    if part.get("type") == "object" and "properties" in part:
        closed.setdefault("additionalProperties", False)
    return closed
