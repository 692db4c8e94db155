"""Score an answer by whether it is the same mathematics as the expected one."""

import importlib.util
import json
from typing import Any

from rlmenv.concurrency import run_blocking
from rlmenv.errors import ConfigError, SandboxError, install_command
from rlmenv.rubrics.outcomes import OutcomeRubric
from rlmenv.sandbox.limits import SandboxOptions
from rlmenv.sandbox.results import CellStatus
from rlmenv.sandbox.sandbox import Sandbox

_EXTENSION = "rlmenv.rubrics.math_worker:MathWorker"


class MathRubric(OutcomeRubric):
    """This rubric gives 1.0 if math-verify finds the answer equal to the expected one. It needs the `math` extra.

    Each comparison runs in a sandbox of its own. SymPy can spend any amount of time and memory on a short answer such
    as `9^{9^{9^9}}`, and math-verify's own time limits work only on a program's main thread.
    """

    def __init__(self) -> None:
        if importlib.util.find_spec("math_verify") is None:
            raise ConfigError(f"MathRubric needs math-verify, from the math extra: run {install_command('math')}.")

    def compare(self, expected: Any, answer: str) -> float:
        return float(run_blocking(_is_equal(str(expected), answer)))

    def _is_builtin(self) -> bool:
        return False  # It waits for a process, so it must not run on an event loop.


async def _is_equal(expected: str, answer: str) -> bool:
    # SymPy imports its parts as it needs them, and math-verify would take a failed import for a wrong answer.
    specs = filter(None, map(importlib.util.find_spec, ("sympy", "mpmath")))
    packages = tuple(folder for spec in specs for folder in spec.submodule_search_locations or ())
    # The worker limits its own processor time, which a busy machine does not use up. This clock only catches a fault.
    options = SandboxOptions(step_timeout_s=120, memory_limit_mb=512, readable_paths=packages)
    async with await Sandbox.open(options, extension=_EXTENSION) as sandbox:
        result = await sandbox.run("compare()", payload=json.dumps([expected, answer]))
    if result.status in (CellStatus.ERROR, CellStatus.TIMEOUT):
        raise SandboxError(f"MathRubric could not run math-verify: {result.exception}")
    return result.report is True  # There is no report if the answer used up the worker's time or memory.
