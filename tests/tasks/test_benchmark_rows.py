"""Rows of our own, in the shapes that RULER, LongBench and GSM8K publish."""

import json

import pytest

from rlmenv.eval import evaluate
from rlmenv.tasks import load_tasks
from tests.tasks.scoring import score

HAYSTACK = "The tide came in. One code for gull is: 4417. One code for tern is: 9023. The tide went out."
SOLUTION = "Each bag holds 6, so 3 hold 3*6=<<3*6=18>>18.\n#### 18"
CHOICES = {"choice_A": "A storm", "choice_B": "The keeper", "choice_C": "Plan B\nfailed", "choice_D": "No one"}
V2 = {"_id": "66f3", "length": "short", "question": "Who lit the lamp?", **CHOICES, "answer": "B", "context": HAYSTACK}


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "rows"
        path.write_text(content if isinstance(content, str) else json.dumps(content) + "\n", encoding="utf-8")
        return load_tasks(path, **options)[0]

    return load


def assert_scores(task, metric, right, wrong):
    assert task.metric == metric
    wrong = [*wrong, "", task.load_context(), task.task_prompt]
    assert {answer: score(task, answer) for answer in right + wrong} == dict.fromkeys(right, 1) | dict.fromkeys(
        wrong, 0
    )


def ruler(question, outputs, start="Remember this."):
    return {"index": 0, "input": f"{start}\n{HAYSTACK}\n{question}", "outputs": outputs, "length": 4000}


def longbench(dataset, question, answers):
    row = {"input": question, "context": HAYSTACK, "answers": answers, "length": 20, "dataset": dataset}
    return row | {"language": "en", "all_classes": None, "_id": "9f2c"}


def test_ruler_with_one_value(load):
    row = ruler("What is the special magic number for gull?", ["4417"])
    task = load(row)
    assert (task.task_prompt, task.load_context()) == ("What is the special magic number for gull?", row["input"])
    right = ["4417", " 4417.", "['4417']", "[4417]", "The special magic number for gull is: **4417**.", r"\boxed{4417}"]
    assert_scores(task, "any_of", right, ["9023", "44170", "4417 or 9023", "['4417', '9023']", "The code is not 4417"])


@pytest.mark.parametrize(
    "row",
    [
        ruler("What are all the special magic numbers for gull, and tern?", ["4417", "9023"]),
        {"context": HAYSTACK, "question": "The codes?", "answer": ["4417", "9023"], "task": "niah_multiquery"},
        {"context": HAYSTACK, "question": "List all the codes.", "answer": ["4417", "9023"]},
    ],
)
def test_ruler_with_values_that_are_all_wanted(load, row):
    task = load(row)
    right = ["9023, 4417", "4417 and 9023.", "['4417', '9023']", "[9023, 4417]", "1. 4417\n2. 9023", "- 4417\n- 9023"]
    right += ["4417 9023", "4417,9023", "The codes are: 4417, and 9023.", "1. 4417 2. 9023", "VAR 4417, VAR 9023"]
    assert_scores(task, "all_of", right, ["1111", "4417, 9023, 1111"])
    assert score(task, "4417") == score(task, "4417, 4417") == score(task, "4417, 1111") == 0.5


@pytest.mark.parametrize(
    "row",
    [
        ruler("Question: Where?", ["oslo", "christiania"], "Answer the question based on the given documents."),
        ruler("Question: Where?", ["Oslo", "Christiania"]),
        ruler("Question: Where?", ["oslo", "christiania", "in oslo"]),
        {"context": HAYSTACK, "question": "Where?", "answer": ["Oslo", "Christiania"], "task": "qa_1"},
        longbench("hotpotqa", "Where?", ["Oslo", "Christiania"]),
        'question,answer,context\nWhere?,"[""Oslo"", ""Christiania""]",Far north.\n',
        "question,answer,context\nWhere?,\"['Oslo', 'Christiania']\",Far north.\n",
        "question,answer,context\nWhere?,['Oslo' 'Christiania'],Far north.\n",
    ],
)
def test_a_list_of_accepted_answers(load, row):
    task = load(row)
    right = ["Oslo", "christiania.", '"Oslo"', "Answer: Oslo", "The answer is Oslo.", str(task.expected_answer)]
    wrong = ["Bergen", "Oslo or Bergen", "Bergen, Oslo", "['Oslo', 'Bergen']", "[]", "Osl"]
    assert_scores(task, "any_of", [*right, json.dumps(task.expected_answer)], wrong)


def test_longbench_sets_whose_input_is_no_question(load):
    count = load(longbench("passage_count_e", "", ["7"]))
    assert "How many" in count.task_prompt
    assert_scores(count, "any_of", ["7", "7.0"], ["8", "6 7 8"])
    retrieval = load(longbench("passage_retrieval_en", "It is about tides.", ["Paragraph 12"]))
    assert retrieval.task_prompt.endswith('"Paragraph 7".\n\nIt is about tides.')
    assert_scores(retrieval, "any_of", ["Paragraph 12"], ["Paragraph 1", "Paragraph 11, Paragraph 12"])
    summary = load(longbench("gov_report", "", ["Two birds have codes."]))
    assert (summary.metric, score(summary, "Two birds have codes"), score(summary, "Two fish")) == (
        "token_f1",
        1,
        1 / 3,
    )


def test_longbench_v2(load):
    task = load(json.dumps([V2], indent=4))
    assert task.task_prompt == (
        "Who lit the lamp?\n\n(A) A storm\n(B) The keeper\n(C) Plan B failed\n(D) No one\n\n"
        "Answer with the letter of the right choice only."
    )
    right = ["B", "b", "(B)", "B.", "**B**", "B) The keeper", "(B) The keeper.", "The keeper", "Option B", r"\boxed{B}"]
    right += ["A is out, and so is D. The correct answer is (B).", "Answer: B", "B. A log says that he did.", "['B']"]
    right += ["The answer is B because he was there", "The answer is: option B"]
    wrong = [
        "A",
        "(C)",
        "ABCD",
        "A B C D",
        "B, A, C, D",
        "B or C",
        "(B) (C)",
        "b, c",
        "B/C",
        "B\nA\nC\nD",
        "['B', 'C']",
    ]
    wrong += [
        "The answer is (B). The answer is (C).",
        "B) No one",
        "Not B",
        "Plan B failed",
        "B. Or A.",
        "Both",
        "B and A",
    ]
    assert_scores(task, "choice", right, wrong)
    assert_scores(load(V2 | {"answer": "A"}), "choice", ["A", "A storm"], ["A keeper", "A, B, C, D", "A or B"])


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Who?", "choices": ["Ada", "Bo"]},
        {"question": "Who?", "options": '["A. Ada", "B. Bo"]'},
        {"question": "Who?", "options": {"A": "Ada", "B": "Bo"}},
        {"question": "Who?", "A": "Ada", "B": "Bo", "C": ""},
        {"question": "Who?\nA. Ada\nB. Bo"},
        {"question": "Who?\nA. Ada\nB. Bo", "choices": ["Ada", "Bo"]},
    ],
)
def test_other_layouts_of_choices(load, row):
    task = load(row | {"answer": "B", "context": HAYSTACK})
    assert task.task_prompt.count("Ada") == task.task_prompt.count("Bo") == 1
    assert_scores(task, "choice", ["(B)", "Bo"], ["A", "Ada", "Ada or Bo"])


def test_gsm8k(load):
    task = load({"question": "How many eggs are in 3 bags of 6?", "answer": SOLUTION})
    assert (task.expected_answer, task.metadata["solution"], task.load_context()) == ("18", SOLUTION, task.task_prompt)
    right = ["18", "18.0", "$18", "18 eggs", SOLUTION, r"3 x 6 is \boxed{18}.", "With 3 bags of 6, the answer is 18."]
    assert_scores(task, "final_number", right, ["17", "17 or 18", "#### 17\n#### 18", "#### 18 or 19", "18 is #### 3"])
    assert_scores(load({"question": "Owed?", "answer": "So:\n#### -1,250"}), "final_number", ["-1250"], ["1250"])


@pytest.mark.parametrize(
    ("text", "metric", "right", "wrong"),
    [
        ("Rent?,1250.50", "numeric", ["1250.5", "1250.50", "1,250.50"], ["1250", "125050"]),
        ('Rent?,"1,250.50"', "numeric", ["1250.5", "1,250.50"], ["1.25"]),
        ("Rent?;1.250,50", "any_of", ["1250.5", "1250,5", "1.250,50"], ["1.25", "125050"]),
        ("Rent?;1,250", "exact", ["1,250"], ["1.25"]),
        ("Agent?,007", "exact", ["007"], ["7"]),
        ("Version?,3.10.1", "exact", ["3.10.1"], ["3.1"]),
    ],
)
def test_numbers_in_csv(load, text, metric, right, wrong):
    lines = f"context,question,answer\nNone of these,{text}\n"
    assert_scores(load(lines.replace(",", ";", 3) if ";" in text else lines), metric, right, wrong)


@pytest.mark.parametrize("answer", ["3.10", "['a', 'b']", [3, 1, 2], [["a", 1]], {"a": 1}, "B", "#### Notes", 7])
def test_other_answers_are_compared_as_they_are_written(load, answer):
    task = load({"question": "What?", "answer": answer, "context": HAYSTACK})
    assert (task.expected_answer, task.metric) == (answer, "exact")


@pytest.mark.parametrize("answer", [["a", "b"], SOLUTION, 2.5])
def test_a_named_metric_wins_and_takes_the_answer_as_written(load, caplog, answer):
    row = {"question": "What?", "answer": answer, "context": HAYSTACK}
    for task in (load(row, metric="exact"), load(row | {"metric": "exact"})):
        assert (task.expected_answer, task.metric) == (answer, "exact")
    assert not caplog.text
    assert score(load(row | {"answer": SOLUTION}, metric="numeric"), "18") == 1


def test_an_evaluation_says_once_what_was_assumed(tmp_path, caplog):
    path = tmp_path / "gsm.jsonl"
    path.write_text(f"{json.dumps({'question': '3 bags of 6?', 'answer': SOLUTION})}\n" * 2)
    assert evaluate(path, lambda messages: "FINAL(18)").mean_reward == 1
    metric, context = caplog.messages
    assert "gsm.jsonl, 2 of 2 tasks: scored by final_number" in metric
    assert "'question' is the context too" in context
