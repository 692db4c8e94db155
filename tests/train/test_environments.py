import contextlib
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from examples import remote_rollouts
from rlmenv import (
    ContextWindowError,
    EpisodeError,
    InputError,
    ModelAccessError,
    ModelUnavailableError,
    REPLRubric,
    create_repl_app,
)
from rlmenv.rubrics import Sequential, skipped
from rlmenv.tasks import TaskSpec, load_tasks
from rlmenv.train import REPLTools, REPLToolsFactory, RLMRollouts
from tests.support.serving import serving, wait_until
from tests.train.fakes import COUNT, NEEDLE, TASKS, Metrics, is_running, scripted_policy


@pytest.fixture(scope="module")
def url():
    with serving(create_repl_app(tasks=TASKS, max_sessions=2)) as address:
        yield address


@pytest.fixture(params=["local", "uploaded", "served"])
def factory(request):
    tasks = None if request.param == "served" else TASKS
    base_url = None if request.param == "local" else request.getfixturevalue("url")
    with REPLToolsFactory(tasks, base_url=base_url, max_iterations=3) as made:
        yield made


def test_trl_finds_two_documented_tools():
    public = {name: fn for name, fn in inspect.getmembers(REPLTools, inspect.isfunction) if name[0] != "_"}
    assert set(public) == {"reset", "get_reward", "run_python", "final_answer"}
    assert all("Args:" in public[name].__doc__ for name in ("run_python", "final_answer"))


def test_a_pickled_factory_plays_episodes_of_its_own(factory):
    original = factory()
    original.reset(task_id=COUNT.id)
    with pickle.loads(pickle.dumps(factory)) as copied:
        tools = copied()
        tools.reset(task_id=COUNT.id)
        tools.final_answer(str(COUNT.expected_answer))
        assert tools.get_reward() == 1.0
    assert original.run_python("1 + 1") == "Output:\n2"


def test_pickled_rollouts_keep_their_tasks_and_options():
    options = {"sub_model": "any-name", "base_url": "http://127.0.0.1:9/v1", "rubric": REPLRubric(failure_reward=-2.0)}
    rollouts = pickle.loads(pickle.dumps(RLMRollouts(TASKS, max_iterations=1, **options)))
    [played] = rollouts._play([COUNT.id], scripted_policy(lambda messages: ""))
    assert played.reward == -2.0


def test_one_instance_plays_episode_after_episode(factory):
    tools = factory()
    assert COUNT.task_prompt in tools.reset(prompt=[], task_id=COUNT.id, other_column=1)
    assert tools.run_python("kept = len(context)\nkept") == f"Output:\n{len(COUNT.load_context())}"
    tools.run_python(f"FINAL({COUNT.expected_answer})")
    assert "is over" in tools.final_answer("something else")
    assert tools.get_reward() == tools.get_reward() == 1.0

    tools.reset(task_id=NEEDLE.id)
    assert "NameError" in tools.run_python("kept")
    tools.final_answer("wrong")
    assert tools.get_reward() == 0.0

    tools.reset(task_id=NEEDLE.id)
    assert tools.get_reward() == -0.1


def test_components_are_logged_and_add_nothing():
    with REPLToolsFactory(TASKS) as factory:
        right, silent, metrics = factory(), factory(), Metrics()
        right.reset(task_id=NEEDLE.id)
        silent.reset(task_id=NEEDLE.id)
        right.final_answer(int(NEEDLE.expected_answer))
        assert factory.log_scores(environments=[right, silent, object()], log_metric=metrics) == [0.0, 0.0, None]
    assert (metrics["rubric/outcome"], metrics["episodes/answered"], metrics["episodes/turns"]) == (1.0, 0.5, 0.5)


@pytest.mark.parametrize("ending", ["answer", "reward", "reset", "close"])
def test_a_sandbox_ends_with_its_episode(ending):
    with REPLToolsFactory(TASKS, isolation="none") as factory:
        tools = factory()
        tools.reset(task_id=COUNT.id)
        pid = int(tools.run_python("import os\nos.getpid()").split()[-1])
        assert is_running(pid)
        endings = {"answer": lambda: tools.final_answer("1"), "reset": lambda: tools.reset(task_id=COUNT.id)}
        (endings | {"reward": tools.get_reward, "close": factory.close})[ending]()
        wait_until(lambda: not is_running(pid))


def test_a_group_loads_its_context_once(monkeypatch):
    loads, load = [], TaskSpec.load_context
    monkeypatch.setattr(TaskSpec, "load_context", lambda task: loads.append(task.id) or load(task))
    with REPLToolsFactory(TASKS) as factory:
        group = [factory() for _ in range(3)]
        for tools in group:
            tools.reset(task_id=COUNT.id)
    assert loads == [COUNT.id]


def test_a_row_may_name_a_file_and_with_no_expected_answer_has_no_reward(tmp_path):
    (path := tmp_path / "notes.txt").write_text("one two three")
    with REPLToolsFactory() as factory:
        tools = factory()
        for expected, reward in (("3", 1.0), (None, None)):
            tools.reset(context_file=str(path), task_prompt="How many words?", expected_answer=expected)
            tools.run_python("FINAL(len(context.split()))")
            assert tools.get_reward() == reward
        with pytest.raises(InputError, match="This one has: task_id"):
            tools.reset(task_id=COUNT.id)
        with pytest.raises(EpisodeError):
            tools.get_reward()


def test_a_rubric_that_is_skipped_after_a_scored_part_gives_no_reward():
    rubric = Sequential(lambda action, observation: 1.0, lambda action, observation: skipped("No reference."))
    with REPLToolsFactory(TASKS, rubric=rubric) as factory:
        tools = factory()
        tools.reset(task_id=COUNT.id)
        tools.final_answer("1")
        assert tools.get_reward() is None


def test_a_judge_that_is_down_gives_no_reward():
    def judge(action, observation):
        raise ConnectionError("The judge is down.")

    with REPLToolsFactory(TASKS, rubric=REPLRubric(judge)) as factory:
        tools = factory()
        tools.reset(task_id=COUNT.id)
        tools.final_answer("1")
        assert tools.get_reward() is None and factory.log_scores([tools], Metrics()) == [None]


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize(
    ("option", "call", "error", "reward"),
    [
        ("sub_model", "llm_query('x')", ModelUnavailableError("down"), None),
        ("sub_model", "rlm_query('x')", ModelUnavailableError("down"), None),
        ("llm_query_fn", "llm_query('x')", ModelAccessError("no credit"), None),
        ("llm_batch_fn", "llm_query_batched(['x'])", ConnectionError("down"), None),
        ("subcall_fn", "rlm_query('x')", ConnectionError("down"), None),
        ("sub_model", "llm_query('x')", ContextWindowError("too long"), 0.0),
        ("sub_model", "llm_query('x', model='invented')", ModelAccessError("no such model"), 0.0),
        ("llm_query_fn", "llm_query('x', model='invented')", KeyError("invented"), 0.0),
    ],
)
def test_a_subcalls_outage_gives_no_reward_and_the_models_own_mistake_does(served, option, call, error, reward):
    def model(prompt, model=None):
        raise error

    options = {option: model, "rlm_max_depth": 2}
    with contextlib.ExitStack() as stack:
        if served:
            options = {"base_url": stack.enter_context(serving(create_repl_app(**options)))}
        tools = stack.enter_context(REPLToolsFactory(TASKS, **options))()
        tools.reset(task_id=COUNT.id)
        assert "1 of 1 sub-calls failed" in tools.run_python(call)
        tools.final_answer("a guess")
        assert tools.get_reward() == reward
        tools.reset(task_id=COUNT.id)
        tools.final_answer("a guess")
        assert tools.get_reward() == 0.0


@pytest.mark.parametrize("answers", [True, False])
def test_a_lost_server_gives_no_reward(answers):
    with serving(create_repl_app()) as url:
        tools = REPLToolsFactory(TASKS, base_url=url)()
        tools.reset(task_id=COUNT.id)
    if answers:
        tools.run_python("FINAL(1)")
    assert tools.get_reward() is None


def test_a_server_that_stops_during_the_last_step_gives_no_reward():
    asked, stopped = threading.Event(), threading.Event()

    def model(prompt):
        asked.set()
        stopped.wait()

    with ThreadPoolExecutor(1) as thread:
        with serving(create_repl_app(llm_query_fn=model)) as url:
            tools = REPLToolsFactory(TASKS, base_url=url, max_iterations=1)()
            tools.reset(task_id=COUNT.id)
            thread.submit(tools.run_python, "llm_query('Well?')")
            wait_until(asked.is_set)
        stopped.set()
    assert tools.get_reward() is None


async def test_the_plain_loop_gives_advantages_and_step_rewards(capsys):
    with serving(create_repl_app(tasks=load_tasks("count?split=train&size=1MB"))) as url:
        await remote_rollouts.main(url)
    assert capsys.readouterr().out.splitlines()[:2] == [
        "count-train-1MB-0-0: reward 1.0, advantage +0.5, by step [0.9, 1.0]",
        "count-train-1MB-0-0: reward 0.0, advantage -0.5, by step [0.0, 0.0]",
    ]
