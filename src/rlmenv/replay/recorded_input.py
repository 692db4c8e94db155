"""Load a trace's input again, and check that it is what the run read."""

import os
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import Any, Final

from rlmenv.context import context_sha256
from rlmenv.episode.workspace import InputFolder, Workspace
from rlmenv.errors import ConfigError, InputError
from rlmenv.inputs import Inputs, load_as_release_1, load_inputs
from rlmenv.replay.header import Header, RecordedWorkspace
from rlmenv.text import one_line
from rlmenv.trace.events import CellStarted, RunFinished
from rlmenv.trace.format import FORMAT
from rlmenv.trace.reader import Trace

FROM_TRACE: Final[Any] = object()
"""Passed as `context`, it means the one that the trace holds or names. (`None` is a valid context.)"""

_TRACE_OPENING = re.compile(rf'\{{"format":"{FORMAT}",[^\n]{{0,80}}"created":(\d+\.\d+)')
_INPUT_FOLDER = re.compile(r"""\binput/|["']input["']""")


class InputChangedError(InputError):
    """The context is not the one with which the trace was recorded."""


def load_as_recorded(recorded: Header, *paths: str) -> Inputs:
    """Read `paths` as the recorded input was read."""
    loading = recorded.context.loading.model_dump(exclude_none=True, exclude={"exclude", "skip"})
    if recorded.loader == 1:
        return Inputs(load_as_release_1(*paths, **loading))
    exclude, skip = recorded.context.loading.exclude or (), recorded.context.loading.skip or []
    if len(paths) == len(recorded.context.paths) == 1:  # What lay in the folder has moved with it.
        skip = skip + [os.path.join(paths[0], os.path.relpath(each, recorded.context.paths[0])) for each in skip]
    return load_inputs(*paths, exclude=exclude, skip=skip, on_notice=lambda notice: None, **loading)


def recorded_input(trace: Trace, context: Any = FROM_TRACE) -> Workspace:
    """Give the trace's input, or `context`. Either must have the recorded hashes, so a trace cannot fish for a file."""
    recorded, what = Header.of(trace), "the one given"
    if context is FROM_TRACE:
        context, what = _own_input(trace, recorded)
    then = recorded.workspace or RecordedWorkspace()
    for candidate in _without_run_outputs(context, trace, recorded):
        now = _as_it_was_seen(Workspace.of(candidate, recorded.input_name), then)
        if context_sha256(now.inputs.context) == recorded.context.sha256 and now.files_digest() in (None, then.files):
            break
    else:
        raise InputChangedError(f"The input has changed: {what} differs from what the run read. Give the original.")
    if then.files is not None and not now.inputs.files and (now.has_objects or _names_input_folder(trace)):
        raise InputError(f"The run used files that the trace {trace.path} does not hold. Give its input.")
    return now


def can_be_read_again(path: str) -> bool:
    """Say whether `path` is a file, a folder or a glob, rather than a pipe or a device."""
    if path == "-" or re.match(r"/+(?:proc/|dev/(?:fd/|std))", os.path.abspath(path)):
        return False
    return os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path)


def _own_input(trace: Trace, recorded: Header) -> tuple[Any, str]:
    """Give the input that a trace holds or names, and what to call it."""
    known = recorded.context
    if known.stored:
        return trace.stored_context(), "the copy in the trace (it was edited, or a credential in it is hidden)"
    if recorded.task_id is not None:
        from rlmenv.tasks import task_from_id  # The runner imports this module, and starts sooner without the tasks.

        try:
            return task_from_id(recorded.task_id).load_context(), "the task that its id describes"
        except (ConfigError, InputError):  # The task is from a user's file, or was made from their CSV.
            raise InputError(
                f"The trace {trace.path} only refers to its input, as the task {one_line(recorded.task_id)!r} of an "
                "evaluation. Give that task's context."
            ) from None
    if not (known.paths and all(map(can_be_read_again, known.paths))):
        label = one_line(known.source or ", ".join(known.paths), 300)
        raise InputError(f"The trace {trace.path} only refers to its input, as {label!r}. Give that input.")
    try:
        return load_as_recorded(recorded, *known.paths), one_line(", ".join(known.paths), 300)
    except InputError as error:
        raise InputError(f"The trace's input cannot be loaded: {error} If it has moved, give it.") from None


def _without_run_outputs(context: Any, trace: Trace, recorded: Header) -> Iterator[Any]:
    """Yield a folder without what was written into it since: traces, the pages of `view`, and delivered files.

    A page or a delivered file may have been there before the run, so the folder comes with and without those.
    """
    if not (isinstance(context, Inputs) and isinstance(context.context, dict)):
        yield context
        return
    texts = context.context
    openings = {key: _TRACE_OPENING.match(text) for key, text in texts.items() if isinstance(text, str)}
    traces = frozenset(key for key, match in openings.items() if match and float(match[1]) >= recorded.created)
    pages = texts.keys() & {f"{os.path.splitext(key)[0]}.html" for key in traces}
    paths = [path.split("/") for event in trace.events if isinstance(event, RunFinished) for path in event.files]
    delivered = context.files.keys() & {"/".join(parts[start:]) for parts in paths for start in range(len(parts))}
    for keys in dict.fromkeys([traces, traces | pages, traces | delivered, traces | pages | delivered]):
        files, only_files = _without(keys, context.files), _without(keys, context.only_files)
        yield replace(context, context=_without(keys, texts), files=files, only_files=only_files)


def _without(keys: Container[str], entries: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in entries.items() if key not in keys}


def _as_it_was_seen(now: Workspace, then: RecordedWorkspace) -> Workspace:
    """A run that had no files gets none, and a single file that was renamed gets its old name under `input/`."""
    inputs = now.inputs
    if then.files is None:
        inputs = Inputs(inputs.context, inputs.name)
    elif then.key and (key := inputs.key) and key in inputs.files:
        only_files = {then.key: inputs.only_files[key]} if key in inputs.only_files else {}
        inputs = replace(inputs, key=then.key, files={then.key: inputs.files[key]}, only_files=only_files)
    return replace(now, inputs=inputs, folder=InputFolder(inputs.files), was_loaded=then.was_loaded)


def _names_input_folder(trace: Trace) -> bool:
    return any(isinstance(event, CellStarted) and _INPUT_FOLDER.search(event.code) for event in trace.events)
