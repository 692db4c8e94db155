import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlmenv.rubrics import TaskInfo
from rlmenv.tasks import METRICS

EXPECTED = [
    ("any_of", ["4417", "the Oslo"]),
    ("all_of", ["4417", "9023"]),
    ("choice", "B"),
    ("final_number", "18"),
    *(("oolong", value) for value in (["spam"], [10], ["01/06/2023", "2023-01-06"], ["May 2022"])),
    ("oolong_user", [4]),
    ("oolong_comparison", ["more common than"]),
    *(("oolong_real", value) for value in ("84", "Arcana, Stealth")),
    *(("oolong_official", value) for value in (["spam"], [10], ["01/06/2023"], "84", "Arcana, Stealth")),
]
PIECES = [
    *(
        "Answer:",
        "Label: ",
        "the ",
        " is ",
        "#### ",
        r"\boxed{",
        r"\text{",
        "}",
        "[",
        "]",
        "(",
        "'",
        ",",
        " ",
        "\n",
        ":",
    ),
    *(
        "B",
        "a",
        "9",
        "9" * 5000,
        ".",
        "-",
        "/",
        "e",
        "1j",
        "May",
        "am",
        "UTC",
        "+",
        "inf",
        "\u0301",
        "\ud800",
        "\0",
        "²",
    ),
]


def compare(metric, expected, answer):
    rubric = METRICS[metric]()
    rubric.set_task_info(TaskInfo("Who?\n(A) Ada\n(B) Bo"))
    return rubric.compare(expected, answer)


@settings(max_examples=60)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join))
def test_any_answer_gets_a_score(answer):
    assert all(0 <= compare(metric, expected, answer) <= 1 for metric, expected in EXPECTED)


@pytest.mark.slow
@pytest.mark.parametrize("piece", [r"\boxed{\text{", "Answer:", "9", " ", "[", "a,", "\u0301\u0316"])
@pytest.mark.parametrize("length", [199_000, 10**7])
def test_a_huge_answer_gets_nothing(piece, length):
    answer = "x" + piece * (length // len(piece)) + "}x"
    assert not any(compare(metric, expected, answer) for metric, expected in EXPECTED)
