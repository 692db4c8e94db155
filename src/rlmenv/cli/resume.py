"""Recording and resuming from the command line, for `ask --trace`, `ask --resume` and `ask --like`.

A trace may come from anyone. It can suggest an endpoint, a looser sandbox or a rubric, but only the user can
choose one.
"""

import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel, ValidationError, create_model

from rlmenv.budget import Ledger
from rlmenv.cli.flags import ALL_MODELS, REQUESTS, WORK
from rlmenv.cli.models import ROLES, SUB, Flags, flag_name
from rlmenv.cli.output import describe_usage, say
from rlmenv.errors import ConfigError, InputError
from rlmenv.inputs import Inputs
from rlmenv.llm.model_strings import provider_of, runs_in_process
from rlmenv.options import with_options
from rlmenv.replay.header import Header
from rlmenv.replay.recorded_input import FROM_TRACE, can_be_read_again, load_as_recorded, recorded_input
from rlmenv.rlm.scope import RunOptions
from rlmenv.rubrics import Rubric, skipped
from rlmenv.runner.conversation import Conversation
from rlmenv.runner.runner import LocalRLMRunner
from rlmenv.text import one_line
from rlmenv.trace.credentials import HIDDEN
from rlmenv.trace.reader import read_trace
from rlmenv.trace.writer import TraceFile, create_private, new_path
from rlmenv.types import StopReason

_MODELS, RECORDED_RUBRIC = "ask_models", "ask_rubric"
# At a router, an extra body can choose the provider or switch on a web search, so it is part of the endpoint.
_ENDPOINT_FLAGS = ("model", "sub_model", "base_url", *(f"{role}extra_body" for role in ROLES))
_HEADERS = tuple(f"{role}headers" for role in ROLES)
_REQUEST_FLAGS = {role + name for role in ROLES for name in REQUESTS}
_SANDBOX_FLAGS = {
    "step_timeout_s": "--step-timeout",
    "memory_limit_mb": "--memory-limit-mb",
    "disk_limit_mb": "--disk-limit-mb",
    "isolation": "--isolation",
    "readable_paths": "--allow-read",
}
# A default may set these on a resume. They are the user's own to choose, and shape no reply that a trace could restore.
_FREE_ON_RESUME = (
    *(*_SANDBOX_FLAGS, *_HEADERS, *(role + name for role in ROLES for name in ("request_timeout_s", "max_retries"))),
    *("resume", "like", "timeout_s", "interactive", "as_json", "quiet", *WORK),
)


def new_trace(path: str, paths: list[str], loading: dict[str, Any], models: Flags, rubric: str | None) -> TraceFile:
    """Describe a new trace. It refers to input files by path, and stores what came through a pipe."""
    named = paths if all(map(can_be_read_again, paths)) else []
    trace = TraceFile(path, paths=named, loading=loading, metadata=_metadata(models, rubric))
    new_path(trace)  # An existing file is refused before the input is read.
    return trace


def say_how_to_resume(trace: Path | None, repeated: Flags, reason: StopReason | None = None) -> None:
    """Tell the user the command that resumes a run, if it was recorded. `repeated` has the flags that a trace lacks."""
    if trace is not None:
        limit = " with a higher limit" if reason in (StopReason.BUDGET, StopReason.MAX_ITERATIONS) else ""
        words = ["--resume", str(trace), *(str(word) for pair in repeated.items() if pair[1] for word in pair)]
        say(f"To go on without paying again, run this{limit}: rlmenv ask {shlex.join(words)}")


def say_looser_sandbox_flags(recorded: Header, given: dict[str, Any]) -> None:
    """Name the recorded sandbox options that apply only if the user repeats them."""
    words: list[str] = []
    for name, value in recorded.loose_options().items():
        if name in _SANDBOX_FLAGS and name not in given:
            for item in value if isinstance(value, list) else [value]:
                words += [_SANDBOX_FLAGS[name], str(item)]
    if words:
        say(f"The recorded run had a looser sandbox. To allow that again, add: {one_line(shlex.join(words), 1000)}")


class Resumption:
    """A recorded run that is about to go on, or to be repeated. The user's flags override the trace's settings."""

    def __init__(self, path: str) -> None:
        self.trace = read_trace(path)
        self._recorded = Header.of(self.trace)
        self.question = self.trace.questions[-1]
        self.spent = self.trace.usage_of(self.question.id)

    def limits(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the runner's limits."""
        say_looser_sandbox_flags(self._recorded, given)
        return self._recorded.safe_options() | given

    def loading(self, given: dict[str, Any]) -> dict[str, Any]:
        """Return the options with which to load another input."""
        return self._recorded.context.loading.model_dump(exclude_none=True, exclude={"max_bytes"}) | given

    def say_what_is_left(self, limits: dict[str, Any]) -> None:
        """Tell the user what the run has spent, and what remains of the budget."""
        left = Ledger(with_options(RunOptions(), limits).budget, self.spent).remaining()
        say(f"So far: {describe_usage(self.spent)} Left: {', '.join(left) or 'no limit'}.")

    def rubric(self, given: Rubric | None) -> Any:
        """Return the runner's rubric. One that the trace names is code, so it is never loaded from there."""
        recorded = self._recorded.metadata.get(RECORDED_RUBRIC)
        if given is not None or recorded is None:
            return given
        words = one_line(shlex.join(["--rubric", str(recorded)]), 1000)
        say(f"The recorded run had its own rubric, so this one gets no reward. If you trust that code, add: {words}")
        return _no_reward

    def inputs(self, arguments: list[str]) -> Inputs:
        """Load the input, from `arguments` if it has moved. The first command's question may stay before them."""
        if arguments and any(arguments[0] == question.task_prompt for question in self.trace.questions):
            arguments = arguments[1:]
        elif arguments and " " in arguments[0] and not os.path.exists(arguments[0]):
            raise InputError("--resume goes on with the recorded question. To ask more after it, add --interactive.")
        workspace = recorded_input(
            self.trace, load_as_recorded(self._recorded, *arguments) if arguments else FROM_TRACE
        )
        source = ", ".join(arguments or self._recorded.context.paths) or "the text in the trace"
        say(f"Resuming {one_line(self.question.task_prompt)!r} on {one_line(source, 1000)}.")
        return workspace.inputs

    def settled(self, arguments: Flags) -> dict[str, Any]:
        """Give the value that the recorded run had for each of `arguments` that a default must not replace."""
        recorded = self._models()
        if recorded is None:
            recorded = self._models_from_python(arguments.get("model") or self._recorded.model)
            free = ALL_MODELS.keys() - (_REQUEST_FLAGS if recorded else ())
        else:
            free = set() if _same_model(arguments, recorded) else set(ALL_MODELS)
        values = self._recorded.safe_options() | recorded | {"rubric": self._recorded.metadata.get(RECORDED_RUBRIC)}
        return {name: values.get(name) for name in arguments if name not in free and name not in _FREE_ON_RESUME}

    def models(self, given: Flags) -> dict[str, Any]:
        """Fill in missing model flags from the trace, once the user has seen and chosen where the input goes."""
        recorded, model = self._models(), given.get("model")
        if recorded is None:
            if not model:
                raise ConfigError("This trace does not say where its model runs. Name one with --model.")
            recorded = self._models_from_python(model)
        elif not _same_model(given, recorded):
            began = one_line(recorded.get("model") or "the local model")
            say(f"The run began with {began}, and goes on with {model}.")
            return dict(given)
        taken = {name: value for name, value in recorded.items() if name not in given and name not in _HEADERS}
        flags = taken | dict(given)
        unconfirmed = {name for name in _ENDPOINT_FLAGS if taken.get(name)}
        if model and not runs_in_process(model) and not provider_of(flags.get("sub_model") or ""):
            unconfirmed.discard("sub_model")  # It is at the endpoint that the user chose.
        if unconfirmed:
            _confirm_endpoint(flags)
        if shown := [_spelt(name, value) for name, value in taken.items() if name not in _ENDPOINT_FLAGS]:
            say(f"As in the recorded run: {' '.join(shown)}")
        for flag in _HEADERS:
            if missing := [name for name in recorded.get(flag, ()) if name not in _header_names(given.get(flag, ()))]:
                names = one_line(", ".join(missing), 300)
                say(f"A trace keeps no header's value. To send {names} again, add {flag_name(flag)} 'NAME: VALUE'.")
        return flags

    def _models(self) -> dict[str, Any] | None:
        """The model flags that the trace has, if the command recorded it."""
        return _valid_flags(self._recorded.metadata.get(_MODELS))

    def _models_from_python(self, model: str) -> dict[str, Any]:
        """The flags for the request options of a run that Python recorded, if `model` is that run's."""
        header = self._recorded
        flags: dict[str, Any] = {}
        if model.removeprefix(provider_of(model)) == header.model:
            flags |= header.request_options
            if header.sub_model == header.model:
                options = header.sub_request_options.items()
                flags |= {SUB + name: value for name, value in options if value != header.request_options.get(name)}
        flags |= {name: json.dumps(value) for name, value in flags.items() if name.endswith("extra_body")}
        return _valid_flags({name: value for name, value in flags.items() if name in _REQUEST_FLAGS}) or {}

    def reopen(
        self,
        runner: LocalRLMRunner,
        context: Inputs,
        models: Flags,
        rubric: str | None,
        copy_to: str | None,
        out: Path | None,
    ) -> Conversation:
        """Open the recorded conversation. With `copy_to`, it goes on in a copy and the trace stays as it is."""
        trace = self.trace
        if copy_to is not None and os.path.realpath(copy_to) != os.path.realpath(trace.path):
            path = new_path(TraceFile(copy_to))
            try:
                create_private(path).close()
                shutil.copyfile(trace.path, path)
            except OSError as error:
                path.unlink(missing_ok=True)
                raise ConfigError(f"The trace cannot be copied to {path} ({error.strerror}).") from None
            trace = read_trace(path)
        return runner.reopen(
            trace, context=context, metadata=self._recorded.metadata | _metadata(models, rubric), out=out
        )


def _valid_flags(stored: Any) -> dict[str, Any] | None:
    """The model flags among what a trace has stored, or `None` if it is not their kind of data."""
    fields: dict[str, Any] = {name: (kind | None, None) for name, (kind, _) in ALL_MODELS.items()}
    try:
        valid: BaseModel = create_model("Flags", **fields).model_validate(stored)
    except ValidationError:
        return None
    return valid.model_dump(exclude_none=True)


def _same_model(given: Flags, recorded: Flags) -> bool:
    return not given.get("model") or given["model"] == recorded.get("model")


def _header_names(lines: Iterable[str]) -> list[str]:
    return sorted({line.partition(":")[0].strip().lower() for line in lines})


def _spelt(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag_name(name if value else f"no_{name}")
    return shlex.join([flag_name(name), one_line(str(value), 40)])


def _confirm_endpoint(flags: Flags) -> None:
    chosen = [(flag_name(name), value) for name in _ENDPOINT_FLAGS if (value := flags.get(name))]
    words = " ".join(shlex.join(word for pair in chosen for word in pair).split())
    if HIDDEN not in words and sys.stdin.isatty() and sys.stderr.isatty():
        say(f"The trace names: {words}\nYour input would go there, with your key and headers.")
        if typer.confirm("Go on?", err=True):
            return
    raise ConfigError(
        f"Nothing was sent: a trace cannot choose where your input and your key go. To use its model, add: {words}"
    )


def _no_reward(action: object, observation: object) -> float:
    return skipped("The resume was not given the run's --rubric.")


def _metadata(models: Flags, rubric: str | None) -> dict[str, Any]:
    """The flags as a trace stores them, without the headers' values or any credential that the URL holds."""
    address, has_query, _ = (models.get("base_url") or "").partition("#")[0].partition("?")
    base_url = address + (f"?{HIDDEN}" if has_query else "")
    stored = {name: _header_names(value) if name in _HEADERS else value for name, value in models.items()}
    stored["base_url"] = base_url if base_url and "@" not in base_url else None
    return {_MODELS: stored, **({RECORDED_RUBRIC: rubric} if rubric else {})}
