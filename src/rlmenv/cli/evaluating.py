"""`rlmenv eval`: load the tasks, run them, show the summary."""

import json
import re
import secrets
import shlex
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlmenv.cli.eval_progress import watch
from rlmenv.cli.failures import FAILED, say
from rlmenv.cli.models import ModelFlags
from rlmenv.errors import ConfigError, ModelAccessError, describe
from rlmenv.eval import COMPARISON, EvalStoppedError, EvalSummary, evaluate, formatting, read_summary
from rlmenv.eval.folder import REPORT
from rlmenv.eval.plan import plain_name
from rlmenv.tasks import load_tasks, parse_size
from rlmenv.text import printable

_INTERRUPTED = 130
_ADDRESS = re.compile(r"auto|local|ray://\S+|[\w.\[\]:-]+:[0-9]{1,5}")


@dataclass(frozen=True)
class Request:
    tasks: str
    loading: dict[str, Any]
    columns: list[str]
    out: Path | None
    ray: bool
    address: str | None
    compare: bool
    methods: str | None
    truncate_to: str | None
    as_json: bool
    quiet: bool
    models: ModelFlags
    options: dict[str, Any]
    limits: dict[str, Any]


def run_request(request: Request) -> int:
    """Returns the exit status. Whatever can be checked without a model is checked first."""
    source, address = _source_and_address(request)
    options: dict[str, Any] = request.options | _method_options(request) | {"ray": address or request.ray}
    tasks = load_tasks(source, columns=_parse_columns(request.columns), **request.loading)
    out = request.out or Path(
        "evals", f"{time.strftime('%Y%m%d-%H%M')}-{plain_name(tasks.name)}-{secrets.token_hex(2)}"
    )
    resume = f"To resume, run the same command{'' if request.out else f' with --out {shlex.quote(str(out))}'}."
    runner_options = request.models.runner_options() | request.limits
    with_model = {"model": runner_options.pop("llm_chat_fn"), **runner_options}
    try:
        with watch(out, quiet=request.quiet) as on_progress:
            summary = evaluate(tasks, out=out, on_progress=on_progress, **options, **with_model)
    except KeyboardInterrupt:
        say(f"Stopped. {resume}")
        return _INTERRUPTED
    except (EvalStoppedError, ModelAccessError) as error:
        say(f"rlmenv: {describe(error)} {resume}")
        if request.as_json and (out / REPORT).exists():
            print(json.dumps(read_summary(out).to_dict() | {"stopped": describe(error)}), flush=True)
        return FAILED
    _show(summary, out, as_json=request.as_json)
    return FAILED if summary.errors or not summary.scored else 0


def _source_and_address(request: Request) -> tuple[str, str | None]:
    """An option's value cannot be optional, so the address of `--ray ADDRESS` arrives as an argument."""
    source, address = request.tasks, request.address
    if address is None:
        return source, None
    if not _ADDRESS.fullmatch(address):
        source, address = address, source
    if not request.ray or not _ADDRESS.fullmatch(address):
        raise ConfigError(
            "eval takes one TASKS: put commas between families, or quote a glob. "
            "A cluster's address follows --ray, as in --ray 10.0.0.1:6379."
        )
    return source, address


def _method_options(request: Request) -> dict[str, Any]:
    if request.compare and request.methods is not None:
        raise ConfigError(f"--compare is short for --methods {','.join(COMPARISON)}. Give only one of the two.")
    options: dict[str, Any] = {}
    if request.compare or request.methods is not None:
        options["methods"] = COMPARISON if request.compare else request.methods
    if request.truncate_to is not None:
        options["truncate_to"] = parse_size(request.truncate_to)
    return options


def _parse_columns(pairs: list[str]) -> dict[str, str]:
    columns = {field: column for field, _, column in (pair.partition("=") for pair in pairs)}
    if not all(columns.values()):
        raise ConfigError("--column takes FIELD=COLUMN, such as task_prompt=question.")
    return columns


def _show(summary: EvalSummary, out: Path, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(summary.to_dict()), flush=True)
        for line in formatting.warnings(summary):
            say(line)
    else:
        rows = [[printable(cell) for cell in row] for row in formatting.table_by_method(summary)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        print(printable("\n".join([*lines, "", formatting.totals(summary), *formatting.warnings(summary)])), flush=True)
    say(f"Report: {out / REPORT}")
