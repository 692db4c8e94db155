"""An answer that is, or holds, an array."""

from collections import Counter, namedtuple
from dataclasses import make_dataclass

import numpy as np
import pandas as pd
import pytest

from rlmenv import LocalRLMRunner
from rlmenv.episode.guest.answers import Answers
from rlmenv.episode.guest.values import to_json
from tests.support.scripts import Script, repl

MANY = list(range(2000))
DAY = np.array(["2026-01-02"], "datetime64[ns]")


def text_of(value):
    answers = Answers({})
    answers.FINAL(value)
    return answers.collect(None)["text"]


class OtherArray:
    shape, dtype = (2000,), "int"

    def __array__(self):
        return np.array(MANY)


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (np.array(MANY), MANY),
        (np.array([MANY, MANY]), [MANY, MANY]),
        (np.array([0.123456789012, 1e10]), [0.123456789012, 1e10]),
        (np.array([0.1], "float32"), [0.1]),
        (np.array([0.5], "longdouble"), [0.5]),
        (np.ma.array([1.0, 2.0], mask=[0, 1]), [1.0, None]),
        (DAY, ["2026-01-02T00:00:00.000000000"]),
        (np.float32(0.1), 0.1),
        (np.str_("a"), "a"),
        (pd.Series(MANY), MANY),
        (pd.Series(["x" * 500]), ["x" * 500]),
        (pd.Series([0.1], dtype="float32"), [0.1]),
        (pd.Series([1, None], dtype="Int64"), [1, None]),
        (pd.Series(DAY), ["2026-01-02 00:00:00"]),
        (pd.Series([7, 7, 3]).value_counts(), {7: 2, 3: 1}),
        (pd.Series([1, 2], ["a", "a"]), [("a", 1), ("a", 2)]),
        (pd.Series([np.array(MANY)]), [MANY]),
        (pd.Index(MANY), MANY),
        (pd.MultiIndex.from_tuples([("a", 1)]), [("a", 1)]),
        (pd.Categorical(["a"] * 99), ["a"] * 99),
        (pd.DataFrame({"n": MANY, "x": 0.5}), [{"n": n, "x": 0.5} for n in MANY]),
        (pd.DataFrame({"k": ["a", "a"], "n": [1, 2]}).groupby("k").sum(), [{"k": "a", "n": 3}]),
        ({"a": [np.array(MANY)], np.str_("b"): (np.int64(1), np.True_)}, {"a": [MANY], "b": (1, True)}),
        (Counter(np.array([5, 5])), {5: 2}),
        ({np.int64(1)}, {1}),
        (make_dataclass("Found", ["rows"])(np.array(MANY)), {"rows": MANY}),
        (OtherArray(), MANY),
    ],
)
def test_an_array_is_written_whole(value, plain):
    assert text_of(value) == str(plain)


def test_a_value_with_no_array_is_written_as_python_writes_it():
    loop = [1]
    loop.append(loop)
    for value in (Counter("aab"), namedtuple("Point", "x")(1), {"a": 1}.keys(), loop, np.ndarray, pd.Timestamp(DAY[0])):
        assert text_of(value) == str(value)


def test_a_huge_array_is_refused_before_it_is_copied():
    with pytest.raises(ValueError, match="1,000,000,000,000 elements"):
        text_of(np.broadcast_to(0, (10**6, 10**6)))


def test_a_typed_answer_has_a_frames_rows_and_a_series_values():
    frame = pd.DataFrame({"n": [1]}, index=["a"])
    assert (to_json(frame), to_json(frame["n"])) == ([{"index": "a", "n": 1}], [1])


def test_an_array_leaves_the_sandbox_whole():
    script = Script(repl("import numpy\nrows = {'n': numpy.arange(2000)}"), "FINAL_VAR(rows)")
    assert LocalRLMRunner(script).run("", "q").final_answer == str({"n": MANY})
