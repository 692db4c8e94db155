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
