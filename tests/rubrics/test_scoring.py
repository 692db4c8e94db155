import asyncio
import dataclasses
import gc
import inspect
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy
import pytest

from rlmenv import CustomMetricRubric, Gate, REPLRubric, Rubric, RubricDict, Sequential, WeightedSum, run_blocking
from rlmenv.rubrics import as_rubric, failed
from rlmenv.rubrics.scoring import explain_blocking
from tests.rubrics.parts import AsyncFixed, Fixed, call, ending

either_kind = pytest.mark.parametrize("leaf", [Fixed, AsyncFixed])
either_route = pytest.mark.parametrize("route", [call, lambda rubric: rubric.evaluate(None, None)])


@pytest.mark.parametrize("value", [True, 1, numpy.float32(1), numpy.bool_(True), Decimal(1)])
def test_any_number_becomes_a_plain_float(value):
    score = Fixed(value)(None, None)
    assert (type(score), score) == (float, 1.0)


@either_kind
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, None, "1", numpy.str_("1"), [1], numpy.ones(2), 1j])
async def test_a_bad_score_raises_and_names_its_component(leaf, value):
    with pytest.raises(ValueError, match=rf"rubric_1\.rubric \({leaf.__name__}\) returned"):
        await call(Sequential(Fixed(), Gate(leaf(value))))


@either_kind
@either_route
async def test_an_error_keeps_its_type_and_gains_one_note(leaf, route):
    tree = WeightedSum([Fixed(), Gate(leaf(KeyError("x")))], [0.5, 0.5])
    with pytest.raises(KeyError) as raised:
        await route(tree)
    assert raised.value.__notes__ == [f"Raised in rubric rubric_1.rubric ({leaf.__name__})."]


def test_an_error_leaves_no_stale_score():
    tree = Gate(Fixed())
    tree(None, None)
    tree.rubric.value = OSError()
    with pytest.raises(OSError):
        tree(None, None)
    assert (tree.last_score, tree.rubric.last_score) == (None, None)


def test_stop_iteration_from_a_child_is_an_error_and_not_a_result():
    with pytest.raises(StopIteration):
        Sequential(Fixed(StopIteration(1.0)))(None, None)


@either_kind
@either_route
async def test_hooks_fire_once_in_order(leaf, route):
    events = []
    tree = Sequential(leaf(0.5))

    async def async_hook(rubric, action, observation, *score):
        await asyncio.sleep(0)
        events.append(("async", *score))

    tree.register_forward_pre_hook(async_hook)
    tree.register_forward_pre_hook(lambda *_: events.append("before"))
    tree[0].register_forward_pre_hook(lambda *_: events.append("child"))
    tree.register_forward_hook(lambda rubric, *rest: events.append((rubric.last_score, rest)))
    tree.register_forward_hook(async_hook)
    await route(tree)
    assert events == [("async",), "before", "child", (0.5, (None, None, 0.5)), ("async", 0.5)]


def test_a_handle_removes_only_its_own_hook():
    rubric, seen = Fixed(), []

    def hook(*_):
        seen.append(1)

    first = rubric.register_forward_hook(hook)
    with rubric.register_forward_hook(hook):
        first.remove()
        first.remove()
        rubric(None, None)
    rubric(None, None)
    assert seen == [1]


def test_a_hook_that_raises_is_named():
    tree = Gate(Fixed())
    tree.rubric.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as raised:
        tree(None, None)
    assert raised.value.__notes__ == ["Raised in rubric rubric (Fixed)."]


async def test_only_an_async_descendant_makes_a_call_awaitable():
    tree = Sequential(Fixed(0.0), Gate(Fixed()))
    assert tree(None, None) == 0.0
    tree[1].rubric = AsyncFixed()
    result = tree(None, None)
    assert inspect.iscoroutine(result)
    assert await result == 0.0


async def test_a_sync_forward_may_hand_back_an_awaitable():
    rubric = as_rubric(lambda action, observation: asyncio.sleep(0, 0.5))
    assert await rubric(None, None) == 0.5
    assert (await rubric.evaluate(None, None)).value == 0.5
    assert Gate(rubric, 0.5)(None, None) == 0.5
    assert (await Gate(rubric, 0.5).evaluate(None, None)).children[0].value == 0.5


@either_kind
async def test_evaluate_keeps_users_sync_code_off_the_loop(leaf):
    threads, loops = [], []

    def note(*_):
        threads.append(threading.current_thread())
        return 1.0

    async def note_loop(*_):
        loops.append(asyncio.get_running_loop())

    hooked = REPLRubric()
    hooked.register_forward_hook(note)
    hooked.register_forward_hook(note_loop)
    tree = WeightedSum([note, CustomMetricRubric(note), hooked, leaf()], [0.25] * 4)
    tree.register_forward_pre_hook(note)
    tree.set_expected("a")
    assert (await tree.evaluate(None, ending("a"))).value == 1.0
    assert len(threads) == 4
    assert threading.current_thread() not in threads
    assert loops == [asyncio.get_running_loop()]


def test_a_tree_of_built_ins_evaluates_without_suspending():
    with pytest.raises(StopIteration) as finished:
        REPLRubric().evaluate(None, ending(None)).send(None)
    assert finished.value.value.value == -0.1


async def test_a_huge_answer_is_parsed_off_the_loop():
    others = []
    asyncio.get_running_loop().call_soon(others.append, "ran")
    await REPLRubric().evaluate(None, ending("word " * 10_000))
    assert others == ["ran"]


async def test_sync_parts_of_one_evaluation_never_overlap():
    busy = threading.Lock()

    def exclusive(action, observation):
        assert busy.acquire(blocking=False)
        threading.Event().wait(0.01)
        busy.release()
        return 1.0

    tree = WeightedSum([exclusive, exclusive, Sequential(exclusive, AsyncFixed())], [0.5, 0.25, 0.25])
    assert (await tree.evaluate(None, None)).value == 1.0


async def test_concurrent_evaluations_of_one_tree_do_not_mix():
    async def echo(action, observation):
        await asyncio.sleep(0.001 * (action % 3))
        return action

    tree = WeightedSum([echo, Gate(lambda action, observation: action)], [0.5, 0.5])
    scores = await asyncio.gather(*(tree.evaluate(number, None) for number in range(1, 30)))
    assert [set(score.as_metadata()["scores"].values()) for score in scores] == [{n} for n in range(1, 30)]


async def test_the_score_tree_is_immutable_json_data():
    score = await Sequential(Fixed(failed("no verdict", 0.0)), Fixed()).evaluate(None, None)
    assert json.loads(json.dumps(score.to_dict())) == {
        "name": "Sequential",
        "value": 0.0,
        "status": "scored",
        "reason": None,
        "children": [
            {"name": "rubric_0", "value": 0.0, "status": "failed", "reason": "no verdict", "children": []},
            {"name": "rubric_1", "value": None, "status": "skipped", "reason": "not called", "children": []},
        ],
    }
    assert score.as_metadata() == {
        "scores": {"rubric_0": 0.0, "rubric_1": None},
        "failed_scores": {"rubric_0": "no verdict"},
    }
    with pytest.raises(dataclasses.FrozenInstanceError):
        score.value = 1.0


@either_kind
async def test_a_users_parent_gets_a_score_tree_too(leaf):
    class Dispatch(Rubric):
        def __init__(self):
            self.games = RubricDict({"pong": Fixed(0.1), "go": Gate(leaf(0.5), 0.5)})

        def forward(self, action, observation):
            return self.games[action](action, observation)

    tree = Dispatch()
    assert tree.is_awaitable == (leaf is AsyncFixed)
    score = await tree.evaluate("go", None)
    assert score.value == 0.5
    assert score.as_metadata()["scores"] == {"games": None, "games.pong": None, "games.go": 0.5, "games.go.rubric": 0.5}


async def test_a_caught_error_and_an_unregistered_part_still_show():
    class Forgiving(Rubric):
        def __init__(self):
            self.risky = Fixed(OSError("down"))
            self.plain_list = [Fixed(failed("garbled"))]

        def forward(self, action, observation):
            try:
                return self.risky(action, observation)
            except OSError:
                return self.plain_list[0](action, observation)

    score = await Forgiving().evaluate(None, None)
    assert score.as_metadata()["failed_scores"] == {"risky": "OSError: down", "Fixed_0": "garbled"}


async def test_adding_an_unawaited_child_says_what_to_do():
    class Halve(Rubric):
        def __init__(self):
            self.judge = AsyncFixed()

        def forward(self, action, observation):
            pending = self.judge(action, observation)
            pending.close()
            return pending / 2

    with pytest.raises(TypeError, match="async def forward"):
        await Halve()(None, None)


@pytest.mark.parametrize(("value", "message"), [(Fixed, "Pass an instance"), (0.5, "function of"), (None, "function")])
def test_what_cannot_score_is_refused(value, message):
    with pytest.raises(TypeError, match=message):
        Gate(value)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
async def test_an_async_child_that_is_only_tested_for_truth_raises():
    class Forgets(Rubric):
        def __init__(self):
            self.check = AsyncFixed(0.0)

        def forward(self, action, observation):
            return 1.0 if self.check(action, observation) else 0.0

    with pytest.raises(ValueError, match=r"check \(AsyncFixed\) was called, but never awaited"):
        await Forgets()(None, None)
    gc.collect()


async def test_an_async_hook_below_a_users_sync_parent_runs_on_the_callers_loop():
    loops = []

    async def note_loop(*_):
        loops.append(asyncio.get_running_loop())

    child = Fixed()
    child.register_forward_hook(note_loop)
    await as_rubric(lambda action, observation: child(action, observation)).evaluate(None, None)
    assert loops == [asyncio.get_running_loop()]


async def test_sync_code_may_run_an_async_rubric_on_a_loop_of_its_own():
    inner = Sequential(Fixed(), AsyncFixed(0.5))
    outer = as_rubric(lambda action, observation: asyncio.run(inner(action, observation)))
    assert (await outer.evaluate(None, None)).value == 0.5


def test_forward_sees_the_last_score():
    class Counts(Rubric):
        def forward(self, action, observation):
            return (self.last_score or 0) + 1

    tree = Gate(Counts())
    assert [tree(None, None) for _ in range(3)] == [1, 2, 3]


def test_a_child_that_is_called_on_another_thread_keeps_its_score():
    class Pooled(Rubric):
        def __init__(self):
            self.part = Fixed(0.5)

        def forward(self, action, observation):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(self.part, action, observation).result()

    rubric = Pooled()
    assert (rubric(None, None), rubric.part.last_score) == (0.5, 0.5)


async def test_replacing_forward_with_an_async_function_makes_a_call_awaitable():
    tree = Gate(Fixed(), 0.5)
    assert tree(None, None) == 1.0
    tree.rubric.forward = AsyncFixed(0.5).forward
    assert tree.is_awaitable
    assert await tree(None, None) == 0.5


def test_async_code_on_the_engines_loop_may_block_on_a_tree_with_an_async_hook():
    part = Fixed()
    part.register_forward_hook(lambda *_: asyncio.sleep(0))

    async def callback():
        number, _ = explain_blocking(WeightedSum([part, AsyncFixed()], [0.5, 0.5]), None, None)
        return number

    assert run_blocking(callback()) == 1.0
