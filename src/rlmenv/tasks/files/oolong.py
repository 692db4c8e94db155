"""The rows of the published OOLONG data sets, oolongbench/oolong-synth and oolongbench/oolong-real."""

import re
from collections.abc import Mapping
from typing import Any

from rlmenv.rubrics.text import read_collection

CONTEXT_COLUMN = "context_window_text"
LABELLED_CONTEXT_COLUMN = "context_window_text_with_labels"

_METRICS = {"ANSWER_TYPE.USER": "oolong_user", "ANSWER_TYPE.COMPARISON": "oolong_comparison"}
_DATE = re.compile(r"datetime\.date\((\d+), (\d+), (\d+)\)")


def answer_and_metric(values: Mapping[str, Any], answer: Any) -> tuple[Any, str]:
    """oolong-synth stores the text of a Python list of right answers. oolong-real has no `answer_type`."""
    if "answer_type" not in values:
        return answer, "oolong_real"
    if isinstance(answer, str):
        # Its questions ask for a date as MM/DD/YYYY.
        spelt = _DATE.sub(lambda d: f"'{d[2]:0>2}/{d[3]:0>2}/{d[1]}', '{d[1]}-{d[2]:0>2}-{d[3]:0>2}'", answer)
        choices = read_collection(spelt)
        answer = answer if choices is None else choices
    return answer, _METRICS.get(str(values["answer_type"]), "oolong")
