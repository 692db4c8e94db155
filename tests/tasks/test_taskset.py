import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv import ConfigError, InputError
from rlmenv.tasks import TaskSet, format_size, load_tasks, parse_size, task_from_id


def ids(tasks):
    return [task.id for task in tasks]


@pytest.mark.parametrize(
    ("text", "size"), [("1MB", 10**6), (" 2.5 kb", 2500), ("64KiB", 65536), ("4096", 4096), (4096, 4096), ("1k", 1000)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "MB", "-1KB", "0", "1.5", "1,5MB", "1 tokens", True, None, "9" * 5000])
def test_what_is_not_a_size(text):
    with pytest.raises(ConfigError, match="is not a size"):
        parse_size(text)


@given(st.integers(1, 1000), st.sampled_from([1, 10**3, 10**6]))
def test_a_formatted_size_reads_back(number, scale):
    assert parse_size(format_size(number * scale)) == number * scale


def test_families_and_sizes_take_turns_and_the_source_overrides_the_keywords():
    tasks = load_tasks("needle, count?size=1KB,2MB&count=5&seed=3", split="train", count=99, seed=1)
    assert ids(tasks) == [
        "needle-train-1KB-3-0",
        "count-train-1KB-3-0",
        "needle-train-2MB-3-0",
        "count-train-2MB-3-0",
        "needle-train-1KB-3-1",
    ]
    assert [tasks.get(task.id) for task in tasks] == list(tasks)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("needle?size=999", "from 1KB to 100MB, not 999B"),
        ("needle?size=1GB", "from 1KB to 100MB, not 1000MB"),
        ("needle?count=0", "count must be a whole number"),
        ("needle?count=many", "count must be a whole number"),
        ("needle?seed=-1", "seed must be a whole number"),
        ("needle?split=dev", "train, test, unseen"),
        ("needle?metric=bleu", "metric must be one of"),
        ("needle?cuont=3", "'cuont' is not a setting"),
        ("needle?count", "with a value"),
        ("needle?size=1KB&sizes=2KB", "once"),
        ("needle?where.a=b", "rows of a task file"),
        ("labels", r"labels\?csv=FILE"),
    ],
)
def test_bad_settings(source, message):
    with pytest.raises(ConfigError, match=message):
        load_tasks(source)


def test_an_unknown_source_lists_the_families():
    with pytest.raises(InputError, match=r"neither a file nor a task family \(needle, .*Did you mean needle\?"):
        load_tasks("needles?count=3")


@pytest.mark.parametrize(
    "task_id",
    [
        "needle-test-1KB-0-5",
        "needle-train-1KB-0-0",
        "needle-test-2KB-0-0",
        "needle-test-1KB-1-0",
        "needle-test-1000B-0-0",
        "count-test-1KB-0-0",
        "",
        3,
    ],
)
def test_a_set_refuses_an_id_that_it_does_not_hold(task_id):
    with pytest.raises(InputError, match="run from 'needle-test-1KB-0-0' to 'needle-test-1KB-0-4'"):
        load_tasks("needle?size=1KB&count=5").get(task_id)


@pytest.mark.parametrize("task_id", ["t1", "haystack-test-1KB-0-0"])
def test_only_the_id_of_a_family_rebuilds_a_task(task_id):
    with pytest.raises(InputError, match="not the id of a family's task"):
        task_from_id(task_id)


@pytest.mark.parametrize("part", [slice(3), slice(2, 99), slice(None, None, -2), slice(-3, -1), slice(4, 4)], ids=str)
def test_a_slice_is_a_set(part):
    tasks = load_tasks("needle?size=1KB&count=7")
    assert list(tasks[part]) == list(tasks)[part]
    for task in tasks:
        if task in tasks[part]:
            assert tasks[part].get(task.id) == task
        else:
            with pytest.raises(InputError):
                tasks[part].get(task.id)


def test_a_set_made_in_code():
    tasks = load_tasks("needle?count=3")
    assert ids(TaskSet.of("mine", [tasks[2], tasks[0]])) == [tasks[-1].id, tasks[-3].id]
    with pytest.raises(InputError, match="two tasks with the id"):
        TaskSet.of("mine", [tasks[0], tasks[0]])
    with pytest.raises(IndexError):
        tasks[3]


def test_every_setting_changes_the_fingerprint():
    queries = ["", "count=5", "size=1MB", "seed=1", "split=train", "split=unseen", "metric=numeric"]
    sets = [*(load_tasks(f"needle?{query}") for query in queries), load_tasks("count"), load_tasks("needle")[:3]]
    assert len({tasks.fingerprint for tasks in sets}) == len(sets)
    assert load_tasks("needle", sizes=100_000, count=100).fingerprint == sets[0].fingerprint
