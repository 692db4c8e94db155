"""Write the page: the static files and the trace's steps, in one file that loads nothing else."""

import base64
import contextlib
import hashlib
import json
import os
import stat
import string
import uuid
from functools import cache
from pathlib import Path

from rlmenv.errors import InputError
from rlmenv.trace.reader import read_trace
from rlmenv.viewer.data import page_data

_STATIC = Path(__file__).with_name("static")
_SCRIPTS = ("text.js", "state.js", "tree.js", "timeline.js", "detail.js", "controls.js")  # One module, in this order.
_SIGNATURE = b'<meta name="generator" content="rlmenv view">'


def write_view(trace_path: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path:
    """Write a trace as one HTML file, and return its path. The run need not have finished.

    Args:
        trace_path: A file written by `trace=` or `--trace`.
        out: The file to write, or a folder for it. By default it is the trace's path, with the suffix `.html`.

    Raises:
        InputError: The trace cannot be read, or the page cannot be written.
    """
    source = Path(trace_path).expanduser()
    shown = page_data(read_trace(source), source.name)
    try:
        data = json.dumps(shown, separators=(",", ":"), allow_nan=False)
    except ValueError:
        raise InputError(f"The trace {source} is damaged: a time, a cost or a score is not a finite number.") from None
    page = _template().substitute(_assets(), data=data.replace("<", "\\u003c"))  # So that no text ends the script.
    target = _target(source, out)
    try:
        _write_whole(target, page, stat.S_IMODE(source.stat().st_mode) & 0o666 | 0o600)
    except OSError as error:
        raise InputError(f"{target} cannot be written ({error.strerror}). Choose another place with --out.") from None
    return target


def _target(source: Path, out: str | os.PathLike[str] | None) -> Path:
    target = source.parent if out is None else Path(out).expanduser()
    if os.path.isdir(target) or os.fspath(out or "").endswith(os.sep):
        target /= source.with_suffix(".html").name
        if os.path.exists(target) and not _is_view(target):
            raise InputError(f"{target} exists, and is not an earlier view. Name a file with --out.")
    if os.path.exists(target) and target.samefile(source):
        raise InputError(f"The page would overwrite the trace {source}. Name another file with --out.")
    return target


def _is_view(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return _SIGNATURE in file.read(1024)
    return False


def _write_whole(target: Path, page: str, mode: int) -> None:
    """A reader finds the old page or the new one, never half. `mode` keeps a private trace's page private."""
    if target.exists() and not target.is_file():  # Such as /dev/stdout, which must not be replaced.
        target.write_text(page, encoding="utf-8")
        return
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8") as file:
            file.write(page)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@cache
def _template() -> string.Template:
    return string.Template(_read("page.html"))


@cache
def _assets() -> dict[str, str]:
    script, style = "\n".join(map(_read, _SCRIPTS)), _read("viewer.css")
    policy = (
        f"default-src 'none'; script-src '{_digest(script)}'; style-src '{_digest(style)}'; "
        "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    )
    return {"script": script, "style": style, "policy": policy}


def _read(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
