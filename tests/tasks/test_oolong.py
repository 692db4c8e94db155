import json

import pytest

from rlmenv.tasks import load_tasks
from tests.tasks.scoring import score

REAL = {"id": "a1", "context_window_id": "w1", "context_window_text": "A transcript", "question": "Which?"}
SYNTH = REAL | {
    "id": 17,
    "context_len": 1024,
    "dataset": "spam",
    "context_window_text_with_labels": "A transcript || Label: ham",
}


def load(tmp_path, *rows, **options):
    path = tmp_path / "oolong.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return load_tasks(path, **options)


@pytest.mark.parametrize(
    ("answer_type", "stored", "answer", "reward"),
    [
        ("NUMERIC", "[10]", "Answer: 10", 1),
        ("NUMERIC", "[10]", "Answer: 12", 0.75**2),
        ("LABEL", "['ham', 'spam']", "Label: spam", 1),
        ("LABEL", "['ham']", "Label: spam", 0),
        ("USER", "[48213]", "User: [48213]", 1),
        ("USER", "[48213]", "User: 48214", 0),
        ("DATE", "[datetime.date(2023, 1, 6)]", "Date: 01/06/2023", 1),
        ("DATE", "[datetime.date(2023, 1, 6)]", "2023-01-06", 1),
        ("DATE", "[datetime.date(2023, 1, 6)]", "Date: 06/01/2023", 0),
        ("COMPARISON", "['more common than']", "Answer: ham is more common than spam", 1),
        ("COMPARISON", "['the same frequency']", "Not more common. Answer: same frequency", 1),
        ("COMPARISON", "['more common than']", "Answer: ham is less common than spam", 0),
        ("COMPARISON", "['more common than']", "more common or less common", 0),
    ],
)
def test_synth_answers(tmp_path, answer_type, stored, answer, reward):
    [task] = load(tmp_path, SYNTH | {"answer": stored, "answer_type": f"ANSWER_TYPE.{answer_type}"})
    assert score(task, answer) == reward


@pytest.mark.parametrize(
    ("stored", "answer", "reward"),
    [
        ("84", r"\boxed{84}", 1),
        ("84", "85", 0.75),
        ("Attack", r"It is \boxed{\text{attack}}.", 1),
        ("Attack", "Stealth", 0),
        ("Acrobatics, Constitution Save", r"\boxed{Constitution Save, Acrobatics}", 1),
        ("Acrobatics, Constitution Save", "['Acrobatics', 'Stealth']", 0.5),
    ],
)
def test_real_answers(tmp_path, stored, answer, reward):
    [task] = load(tmp_path, REAL | {"answer": stored})
    assert score(task, answer) == reward


def test_rows_are_picked_share_their_window_and_never_show_the_labels(tmp_path):
    row = SYNTH | {"answer": "['ham']", "answer_type": "ANSWER_TYPE.LABEL"}
    rows = [row, row | {"id": 18, "context_len": 2048}, row | {"id": 19}]
    first, second = load(tmp_path, *rows, where={"dataset": "spam", "context_len": 1024})
    assert (first.id, second.id, first.expected_answer) == ("17", "19", ["ham"])
    assert (first.load_context(), first.context_key) == ("A transcript", second.context_key)
    assert first.metadata["dataset"] == "spam"
    assert "ham" not in str(first.metadata)


def synth(tmp_path, answer_type, stored, **options):
    return load(tmp_path, SYNTH | {"answer": stored, "answer_type": f"ANSWER_TYPE.{answer_type}"}, **options)[0]


def test_rows_are_known_by_their_answer_type_alone(tmp_path):
    row = {"question": "Which?", "context": "A transcript", "answer": "['spam']", "answer_type": "ANSWER_TYPE.LABEL"}
    task, other = load(tmp_path, row, row | {"answer_type": "extractive"})
    assert (task.metric, other.metric) == ("oolong", "exact")
    assert [score(task, answer) for answer in ("Label: spam", "['spam']", "Label: ham")] == [1, 1, 0]
    [tied] = load(tmp_path, row | {"answer": ["ham", "spam"]})
    assert [score(tied, answer) for answer in ("ham", '["ham", "spam"]', '["ham", "eggs"]')] == [1, 1, 0]


def test_a_date_in_any_usual_spelling(tmp_path):
    task = synth(tmp_path, "DATE", "[datetime.date(2023, 1, 6)]")
    right = [
        "1/6/2023",
        "Date: [01/06/2023]",
        "Jan 06, 2023",
        "January 6th, 2023",
        "6 January 2023",
        "2023/1/6",
        "1/6/23",
    ]
    right += ["Friday, the 6th of January 2023", "the 6th of January, 2023.", "06-Jan-2023"]
    right += ["2023-01-06 00:00:00", "datetime.date(2023, 1, 6)", "Answer: **Jan. 6, 2023**", "01-06-2023", "20230106"]
    wrong = [
        "January 2023",
        "January 6",
        "June 1, 2023",
        "Jan 7, 2023",
        "Jan 6 or 7, 2023",
        "1/6/2023, 1/7/2023",
        "2023",
    ]
    wrong += ["Date: 1/7/2023 or Date: 1/6/2023", "Date: Jan 06, 2023 || User: 4 || Instance: hello", ""]
    assert [answer for answer in right + wrong if score(task, answer)] == right


def test_a_month_in_any_usual_spelling(tmp_path):
    task = synth(tmp_path, "MONTH_YEAR", "['September 2022']")
    right = ["Answer: September 2022", "Sep 2022", "sept. 2022", "September, 2022", "2022-09", "9/2022", "09/2022"]
    right += ["Answer: [September] [2022]", "September of 2022", "2022 September"]
    wrong = ["September", "2022", "October 2022", "September 2023", "September or October 2022", "September 1, 2022"]
    assert [answer for answer in right + wrong if score(task, answer)] == right


def test_hedging_gains_nothing_and_a_correction_still_counts(tmp_path):
    task = synth(tmp_path, "LABEL", "['spam']")
    hedges = ["Label: ham or spam", "Label: spam, ham", "['ham', 'spam']", "Label: ham\nLabel: spam", "ham spam"]
    assert not any(score(task, answer) for answer in [*hedges, "Label: ham or Label: spam"])
    assert score(task, "Label: ham\nNo, I miscounted.\nLabel: spam") == score(task, "Label: spam\nLabel: spam") == 1
    assert score(synth(tmp_path, "USER", "[4]"), "Date: Jan 06, 2023 || User: 4 || Instance: hello") == 0
    [real] = load(tmp_path, REAL | {"answer": "Arcana, Stealth"})
    assert score(real, r"\boxed{Arcana, Stealth, History}") == 0


# Each reward is the one that the script in abertsch72/oolong gives, also where a person would disagree.
@pytest.mark.parametrize(
    ("answer_type", "stored", "rewards"),
    [
        ("LABEL", "['ham', 'spam']", {"Label: **[ham]**": 1, "ham": 1, "Label: spam": 0, "Label: Ham": 0, "ham.": 0}),
        ("LABEL", "['ham']", {"After much thought I pick ham": 1, "I pick ham": 0, " " * 30: 0}),
        ("NUMERIC", "[10]", {"Answer: 10": 1, "Answer: 12": 0.5625, "Answer: 10.": 0, "Answer: 10 lines": 0}),
        ("USER", "[48213]", {"User: [48213]": 1, "User: 48214": 0}),
        ("DATE", "[datetime.date(2023, 1, 6)]", {"Date: 01/06/2023": 1, "Date: 6 Jan 2023": 1, "Date: 6/1/2023": 0}),
        ("MONTH_YEAR", "['May 2022']", {"Answer: May 2022": 1, "Answer: 2022-05": 0}),
        ("COMPARISON", "['more common than']", {"Answer: ham is more common than spam": 1, "Answer: less common": 0}),
        (
            "COMPARISON",
            "['the same frequency']",
            {"Answer: same frequency": 1, "Answer: more common, or same frequency": 0},
        ),
        (None, "84", {r"\boxed{84}": 1, r"\boxed{85} \boxed{84}": 0.75, "84": 0}),
        (None, "Attack", {r"\boxed{1} \boxed{\text{attack}}": 1, " ATTACK ": 1, "It is Attack": 0}),
        (
            None,
            "Arcana, Stealth",
            {r"\boxed{History, Stealth, Arcana}": 1, r"\boxed{Arcana, stealth}": 0.5, r"\boxed{Arcana}": 0},
        ),
    ],
)
def test_the_official_metric(tmp_path, answer_type, stored, rewards):
    row = SYNTH | {"answer_type": f"ANSWER_TYPE.{answer_type}"} if answer_type else REAL
    [task] = load(tmp_path, row | {"answer": stored}, metric="oolong_official")
    assert {answer: score(task, answer) for answer in rewards} == rewards
