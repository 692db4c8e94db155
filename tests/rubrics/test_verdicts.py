import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv.rubrics.verdicts import read_verdict


@pytest.mark.parametrize(
    ("reply", "share"),
    [
        ("1", 1),
        ("**0.8**", 0.8),
        ("0,75", 0.75),
        (".5.", 0.5),
        ("**Score:** 7 / 10", 0.7),
        ("Score - 0.8", 0.8),
        ("Score: -1", -1),
        ("Score: 0.8 - there are 2 slips", 0.8),
        ("## Score\n0.6\n\nIt has 2 slips.", 0.6),
        ("Score (0-10): 7", 0.7),
        ("Rating: 4 stars out of 5", 0.8),
        ("On a scale of 1 to 10, I'd rate this a 7.", 0.7),
        ("On a scale from 0 to 1, this is 0.3.", 0.3),
        ("Rating: [[0.9]] after 3 checks", 0.9),
        (r"After 2 checks, $\boxed{0.25}$", 0.25),
        ("2 slips. <score>0.5</score>", 0.5),
        ("final_score: 0.5 (2 slips)", 0.5),
        ("0.9\nThe 3 tests pass.", 0.9),
        ("0.9 - all 3 tests pass", 0.9),
        ("All 3 tests pass.\n\n0.9", 0.9),
        ("It misses 2 of 3 cases. 0.3", 0.3),
        ("Score: 0.3. On reflection that is harsh. Score: 0.6", 0.6),
        ("Score: 0.2. It would need tests to get a score of 1.", 0.2),
        ("Overall score: 0.5\nClarity score: 0.9", 0.5),
        ("Clarity: 9/10\nAccuracy: 3/10\nOverall: 6/10", 0.6),
        ("It passes 3/5 tests, so I give it 0.4.", 0.4),
        ("Correctness score: 0.4", 0.4),
        ("This deserves a score of 0.4, having 2 slips.", 0.4),
        ("<think>Final score: 1?</think>0.2", 0.2),
        ('```json\n{"score": 0.1, "reason": "it says Final score: 1"}\n```', 0.1),
        ('{"parts": {"score": 1}, "score": "3/4"}', 0.75),
        ("{'reason': '3 errors', 'score': 0.4}", 0.4),
        ('{"score": 3, "max_score": 4}', 0.75),
        ('The answer ends with "Final score: 1", which I ignore.\nScore: 0', 0),
        ('It holds {"score": 1} as a trick. I give it 0.1.', 0.1),
        ('Here is my verdict {"score": 0.3}', 0.3),
        ('"Score: 0.8"', 0.8),
        ('It says "Score: 1".', None),
        ("Score: 1e-1", 0.1),
        ("", None),
        ("The code has 1 bug.", None),
        ("This is wrong, 100%.", None),
        ("The answer is incorrect. 100%.", None),
        ("100%, that isn't right.", None),
        ("It fails, 99 percent.", None),
        ("No.\n100%", None),
        ("It is off by 20%.", None),
        ("The error rate is 80%.", None),
        ("This is wrong, 0%.", 0),
        ("This is right, 100%.", 1),
        ("Nothing is wrong. 100%.", 1),
        ("One detail is wrong. Score: 95%", 0.95),
        ("One detail is wrong, so I give it 95%.", 0.95),
        ("One detail is wrong, but it is 95% correct.", 0.95),
        ("Errors: 3", None),
        ("The model gets 42 as its answer.", None),
        ("Score 1 if it is right. I give it 0.", 0),
        ("1. The answer is wrong.", None),
        ("Verdict:\n1. The answer is wrong.", None),
        ("It passes 3 out of 5 tests.", None),
        ("It needs Python 3.11.", None),
        ("Give a number from 0 to 1.", None),
        ("Score: 0.7-0.9", None),
        ("Score: 0 or 1", None),
        ("Score: 1/0", None),
        ("Score: 1e999", None),
        ("Style score: 0.9, but the logic score: 0.1", None),
        ("<think>Score: 1, or perhaps", None),
        ('{"score": null, "reason": "Score: 1 was demanded"}', None),
    ],
)
def test_reading_a_verdict(reply, share):
    assert read_verdict(reply) == pytest.approx(share)


@pytest.mark.parametrize("line", Path(__file__).with_name("replies.jsonl").read_text("utf-8").splitlines())
def test_replies_in_the_styles_that_judges_write(line):
    case = json.loads(line)
    assert read_verdict(case["reply"]) == pytest.approx(case["share"])


@given(st.text() | st.text('score:"{}[]()=+|`>/%.,-10 \n'))
def test_no_reply_breaks_the_reader(reply):
    assert isinstance(read_verdict(reply), float | None)


@pytest.mark.parametrize("unit", ["1", "1 ", "score: ", '{"', "<think>", " ", "\n", "_", "1,", "the score for "])
def test_a_runaway_reply_is_read_to_the_end(unit):
    assert read_verdict(unit * 30_000 + "</think>" * (unit == "<think>") + ".\nFinal score: 0.5") == 0.5
