import hashlib
import itertools
import json
import pickle
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlmenv import LocalREPLEnv
from rlmenv.tasks import FAMILIES, SPLITS, load_tasks, task_from_id
from tests.tasks.scoring import score
from tests.tasks.solvers import solve

every_family = pytest.mark.parametrize("family", FAMILIES)


def check(task, label_of):
    context = task.load_context()
    assert solve(task, context, label_of) == task.expected_answer
    size, length = task.metadata["size"], len(context.encode())
    if task.metadata["family"] in ("labels", "pairs"):
        assert abs(length - size) < 300 + 0.05 * size
    else:
        assert size - 80 < length <= size


@every_family
@pytest.mark.parametrize("split", SPLITS)
def test_answers_follow_from_the_prompt_and_the_context(family, split, labelled_csv, label_of):
    for task in load_tasks(family, split=split, sizes="1KB,8KB", count=24, csv=labelled_csv):
        check(task, label_of)
        assert score(task, task.expected_answer) == 1.0
        assert score(task, "I do not know") == 0.0


@every_family
def test_answers_hold_in_a_context_of_several_blocks(family, labelled_csv, label_of):
    for task in load_tasks(family, sizes="530KB", count=4 if family == "aggregate" else 1, csv=labelled_csv):
        check(task, label_of)


@settings(max_examples=50)
@given(st.sampled_from(list(FAMILIES)), st.integers(1000, 6000), st.integers(0, 2**64), st.integers(0, 10**12))
def test_answers_hold_for_any_size_seed_and_index(labelled_csv, label_of, family, size, seed, index):
    check(load_tasks(family, sizes=size, seed=seed, count=index + 1, csv=labelled_csv)[-1], label_of)


@pytest.mark.slow
@every_family
def test_answers_hold_at_the_largest_size(family, labelled_csv, label_of):
    check(load_tasks(family, sizes="100MB", csv=labelled_csv)[3], label_of)


def test_tasks_stay_the_same_everywhere(labelled_csv):
    hasher = hashlib.sha256()
    for split in SPLITS:
        for task in load_tasks(",".join(FAMILIES), split=split, sizes="3KB", count=72, csv=labelled_csv):
            hasher.update(json.dumps([task.id, task.task_prompt, task.expected_answer, task.load_context()]).encode())
    assert hasher.hexdigest()[:16] == "6718505bf998325d"


@every_family
def test_train_and_test_share_no_keys_users_services_or_texts(family, labelled_csv):
    def names(split):
        tasks = load_tasks(family, split=split, sizes="10KB", count=12, csv=labelled_csv)
        pattern = r"of [a-z]+-|service=\w+|user=\w+|User: \d+|Text: .+"
        return {name for task in tasks for name in re.findall(pattern, task.load_context())}

    train, test = names("train"), names("test")
    assert train and test and not train & test


@every_family
def test_the_unseen_split_asks_the_test_questions_in_other_words(family, labelled_csv):
    train, test, unseen = (list(load_tasks(family, split=s, sizes="1KB", count=60, csv=labelled_csv)) for s in SPLITS)
    for usual, other in zip(test, unseen, strict=True):
        assert (usual.context_key, usual.expected_answer) == (other.context_key, other.expected_answer)

    def templates(tasks):
        def template(task):
            values = sorted(map(str, task.metadata["terms"].values()), key=len, reverse=True)
            return re.sub("|".join(map(re.escape, values)), "_", task.task_prompt)

        return set(map(template, tasks))

    assert len(templates(train)) >= 3 and len(templates(unseen)) >= 2
    assert not templates(unseen) & templates(train + test)


@every_family
def test_no_fixed_answer_scores_well(family, labelled_csv):
    answers = Counter(str(task.expected_answer) for task in load_tasks(family, sizes="1MB", csv=labelled_csv))
    assert max(answers.values()) <= 12


def test_a_needle_has_distractors():
    for task in load_tasks("needle?size=1KB&count=10"):
        context, key, attribute = task.load_context(), *task.metadata["terms"].values()
        assert context.count(key) == 4
        assert context.count(f"{attribute} of {key[:-1]}") >= 4


def test_pairs_are_scored_by_f1_and_listing_them_all_does_not_pay(labelled_csv):
    for task in load_tasks("pairs?size=5KB&count=6", csv=labelled_csv):
        users = sorted(set(re.findall(r"User: (\d+)", task.load_context())))
        assert 0 < score(task, "\n".join(f"({a}, {b})" for a, b in itertools.combinations(users, 2))) <= 0.5
        lines = [f"({a}, {b})" for a, b in task.expected_answer]
        assert score(task, "\n".join(reversed(lines))) == 1.0
        assert score(task, lines[0]) == pytest.approx(2 / (1 + len(lines)))


def test_tasks_have_equal_context_keys_exactly_when_their_contexts_are_equal(labelled_csv):
    tasks = load_tasks(",".join(FAMILIES), sizes="1KB,2KB", count=144, csv=labelled_csv)
    both = {(task.context_key, task.load_context()) for task in tasks}
    assert len(both) == len(dict(both)) == len({context for _, context in both}) == 5 * 24 + 4


def test_listing_tasks_writes_no_context(labelled_csv, monkeypatch):
    source = load_tasks("needle")[0].context_source
    monkeypatch.setattr(type(source), "load", lambda self: pytest.fail("a context was written"))
    tasks = load_tasks(",".join(FAMILIES), sizes="100MB", count=10**12, csv=labelled_csv)
    assert len(pickle.dumps(tasks)) < 2000 and tasks.fingerprint
    assert all(len(pickle.dumps(task)) < 5000 for task in tasks[-12:])


@every_family
def test_an_id_or_a_pickle_rebuilds_the_task(family, labelled_csv):
    tasks = load_tasks(family, split="unseen", sizes=["1KB", 1234], seed=7, csv=labelled_csv)
    task = tasks[15]
    assert task.id == f"{family}-unseen-1234B-7-7"
    for copy in (tasks.get(task.id), task_from_id(task.id, csv=labelled_csv), pickle.loads(pickle.dumps(task))):
        assert copy == task and hash(copy) == hash(task)
        assert copy.load_context() == task.load_context()


def test_a_task_is_solved_and_rewarded_in_the_real_environment():
    task = load_tasks("count?size=50KB")[0]
    wanted = "level={level} service={service} ".format_map(task.metadata["terms"])
    with LocalREPLEnv(rubric=task.rubric()) as env:
        env.reset(context=task.load_context(), task_prompt=task.task_prompt, expected_answer=task.expected_answer)
        assert env.execute(f"FINAL(context.count({wanted!r}))").reward == 1.0
