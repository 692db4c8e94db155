"""The part of `MathRubric` that runs in the sandbox. The host never imports this module, nor SymPy."""

import json
import re
import signal
from collections.abc import Callable
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify  # type: ignore[import-untyped]

from rlmenv.rubrics.answers import read_number

_PROCESSOR_SECONDS = 2.0

_DELIMITED = re.compile(r"\\boxed|(?<!\\)\$[^$]*[^$\\]\$|\\\(|(?<!\\)\\\[")
_LEAD_IN = re.compile(r"\banswer(?: is:?|\**:)\**", re.IGNORECASE)
_WORD = re.compile(r"(?<![\\a-z])[a-z]{3}|\de[-+]?\d", re.IGNORECASE)
_PYTHON_NAME = re.compile(r"(?<![\\a-z])(?:pi|sin|cos|tan|log|ln|exp)\b")


class MathWorker:
    """This sandbox extension defines `compare()`, which compares the two texts in the cell's payload."""

    def __init__(self, namespace: dict[str, Any], call_host: Callable[[Any], Any], settings: Any) -> None:
        namespace["compare"] = self._compare
        self._is_equal = False

    def before_cell(self, code: str, filename: str, payload: str) -> None:
        self._expected, self._answer = json.loads(payload)

    def on_stdout(self, text: str) -> None:
        """Nothing that is printed counts."""

    def after_cell(self) -> bool:
        return self._is_equal

    def _compare(self) -> None:
        signal.setitimer(signal.ITIMER_PROF, _PROCESSOR_SECONDS)  # It ends this process, even in the middle of C code.
        self._is_equal = is_equal(self._expected, self._answer)


def is_equal(expected: str, answer: str) -> bool:
    """Tell whether two texts state the same mathematics."""
    return bool(verify(_read(expected), _read(answer), timeout_seconds=None))


def _read(text: str) -> Any:
    return parse(_as_tex(text), [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)


def _as_tex(text: str) -> str:
    """Mark the formula in a text that marks none. math-verify would pick a number out of it, such as the 3 of `3x`."""
    if _DELIMITED.search(text):
        return text
    if _WORD.search(text) and (number := read_number(text)) is not None:  # As in "There are 5 apples" or "1e-07".
        return f"${number}$"
    formula = _LEAD_IN.split(text)[-1].strip().removesuffix(".").strip("*`").replace("**", "^")
    return "$${}$$".format(_PYTHON_NAME.sub(r"\\\g<0>", formula))


is_equal(r"\frac{x^2}{\sqrt{2}}", "(x + 1.5)^2")  # The parser builds its tables once here, and not in every worker.
