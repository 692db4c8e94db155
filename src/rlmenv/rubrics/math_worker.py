"""The part of `MathRubric` that runs in the sandbox. The host never imports this module, nor SymPy."""

import contextlib
import json
import math
import re
import signal
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify  # type: ignore[import-untyped]

from rlmenv.rubrics.numerals import read_number

_PROCESSOR_SECONDS = 2.0
_DECIMALS = 6

_DELIMITED = re.compile(r"\\boxed|(?<!\\)\$[^$]*[^$\\]\$|\\\(|(?<!\\)\\\[")
_LEAD_IN = re.compile(r"\banswer(?: is:?|\**:)\**", re.IGNORECASE)
_PROSE = re.compile(r"(?<![\\a-z])[a-z]{2}|\d [a-z]|\de[-+]?\d", re.IGNORECASE)
_UNIT = re.compile(r"\\(?:text|mathrm|mbox)|(?<![\\a-z])[a-z]{3}[\s$}]*\Z", re.IGNORECASE)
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
    wanted = _read(expected)
    return bool(verify(wanted, _read(answer), float_rounding=_decimals(wanted), timeout_seconds=None))


def _decimals(wanted: Any) -> int:
    """Give the places to which decimals are compared. At a fixed six, 0.0 would equal every tiny number."""
    with contextlib.suppress(TypeError, ValueError, IndexError, ArithmeticError):
        if not isinstance(wanted[0], str):
            return max(_DECIMALS, 2 - math.floor(math.log10(abs(float(wanted[0])))))
    return _DECIMALS


def _read(text: str) -> Any:
    """Parse the formula in a text. A unit is dropped only if it is spelt out, or else `2t` would equal `2`."""
    tex = _as_tex(text)
    normalization = replace(LatexExtractionConfig().normalization_config, units=bool(_UNIT.search(tex)))
    config = LatexExtractionConfig(boxed_match_priority=0, normalization_config=normalization)
    return parse(tex, [config], parsing_timeout=None)


def _as_tex(text: str) -> str:
    """Mark the formula in a text that marks none. math-verify would pick a number out of it, such as the 3 of `3x`."""
    if _DELIMITED.search(text):
        return text
    if _PROSE.search(text) and (number := read_number(text)) is not None:  # As in "There are 5 apples" or "1e-07".
        is_decimal = re.search(r"\.\d", text) and number.denominator > 1
        return f"${Decimal(number.numerator) / number.denominator:f}$" if is_decimal else f"${number}$"
    formula = _LEAD_IN.split(text)[-1].strip().removesuffix(".").strip("*`").replace("**", "^")
    return "$${}$$".format(_PYTHON_NAME.sub(r"\\\g<0>", formula))


is_equal(r"\frac{x^2}{\sqrt{2}}", "(x + 1.5)^2")  # The parser builds its tables once here, and not in every worker.
