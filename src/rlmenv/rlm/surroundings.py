"""What a model is told of the things around its context: the input's files, those left out, and its own `output/`."""

from rlmenv.episode.workspace import Workspace
from rlmenv.inputs.notices import show_name, show_size
from rlmenv.rlm.scope import RunOptions

_NAMED_PATHS = 10
_SQLITE = (
    "Open a SQLite file with sqlite3.connect('input/NAME'). Only if a query then says that it cannot open or write the "
    "database, copy it with any NAME-wal file into your working folder, and open the copy."
)
_INCOMPLETE = "If the answer may depend on something that you could not read, say so in it."


def describe_surroundings(
    workspace: Workspace | None, options: RunOptions, *, is_child: bool, brief: bool
) -> list[str]:
    """Write the lines. `brief` is for a small model, which is told only what it could not do without."""
    lines = []
    if workspace is not None and not is_child:
        lines += describe_inputs(workspace, brief=brief)
        delivery = workspace.delivery
        if delivery is not None and (delivery.out is not None or (workspace.was_loaded and not brief)):
            size = show_size(options.max_out_bytes)
            lines.append(f"Files that you write under `output/` are delivered to the user, up to {size} in all.")
    elif workspace is not None and workspace.inputs.files and not brief:
        # No names, so that a child's messages, and with them its cached turns, outlast a change to another file.
        lines.append("Any path under `input/` that your task names is a file that you can read.")
    return lines + describe_readable(options)


def describe_readable(options: RunOptions) -> list[str]:
    """Name the paths that the user has let code read."""
    paths = [show_name(str(path)) for path in options.episode.sandbox.readable_paths]
    more = f" and {len(paths) - _NAMED_PATHS:,} more" if len(paths) > _NAMED_PATHS else ""
    return [f"Code may also read these paths: {', '.join(paths[:_NAMED_PATHS])}{more}."] if paths else []


def describe_inputs(workspace: Workspace, *, brief: bool = False) -> list[str]:
    """Say where the input's files are, which of them are not in the context, and what was left out."""
    inputs, lines = workspace.inputs, []
    if inputs.files and (inputs.only_files or not brief):
        is_one = len(inputs.files) == 1 and not isinstance(inputs.context, dict)
        place = (
            f"`input/{show_name(next(iter(inputs.files)))}`"
            if is_one
            else "`input/` has a link to each file, by its path"
        )
        lines.append(f"The input is also on disk, read-only, for a library to open: {place}.")
    lines += inputs.lines()
    if any("SQLite" in reason for reason in inputs.only_files.values()):
        lines.append(_SQLITE)  # One in write-ahead mode cannot be opened in a read-only folder.
    return lines + [_INCOMPLETE] * bool((inputs.only_files or inputs.left_out) and workspace.was_loaded and not brief)
