"""Scoring with an explanation: run a rubric, then turn the record of its calls into a `Score` tree."""

import asyncio
from inspect import isawaitable
from typing import TYPE_CHECKING, Any

from rlmenv.concurrency import run_blocking
from rlmenv.errors import describe
from rlmenv.rubrics.calls import Call, current_call, invoke, is_quick, run_async, run_sync, turns, wait
from rlmenv.rubrics.score import Marked, Score, ScoreStatus

if TYPE_CHECKING:
    from rlmenv.rubrics.base import Rubric


async def explain(rubric: "Rubric", action: Any, observation: Any) -> tuple[float, Score]:
    """The number that a direct call gives, and its tree. Users' sync code stays off the event loop."""
    call = _begin(rubric)
    token = turns.set(asyncio.Lock())
    try:
        if rubric.is_awaitable:
            number = await run_async(call, action, observation)
        else:
            number = await invoke(run_sync, call, action, observation, inline=is_quick(rubric, observation))
    finally:
        turns.reset(token)
    return float(number), _tree(rubric._rubric_label, rubric, call, [])


def explain_blocking(rubric: "Rubric", action: Any, observation: Any) -> tuple[float, Score]:
    """`explain` for blocking code. A sync rubric runs on the caller's own thread."""
    if rubric.is_awaitable:
        return run_blocking(explain(rubric, action, observation))
    call = _begin(rubric)
    number = run_sync(call, action, observation)
    return float(wait(number) if isawaitable(number) else number), _tree(rubric._rubric_label, rubric, call, [])


def _begin(rubric: "Rubric") -> Call:
    """A parent may evaluate its own child. Any other evaluation inside a `forward` stands alone."""
    outer = current_call.get()
    is_child = outer is not None and any(rubric is inner for inner in outer.rubric._rubric_outline().descendants)
    return Call(rubric, outer if is_child else None)


def _tree(name: str, rubric: "Rubric", call: Call | None, unclaimed: list[Call]) -> Score:
    """`unclaimed` holds an ancestor's calls, which may have reached past this node, as into a `RubricDict`."""
    own = list(call.calls) if call else []
    children: list[Score] = []
    for child_name, child, child_call in _claim(rubric, own, unclaimed):
        children.append(_tree(child_name, child, child_call, own or unclaimed))
    for index, stray in enumerate(own):  # Called but not a child, as from a plain list.
        children.append(_tree(f"{stray.rubric._rubric_label}_{index}", stray.rubric, stray, []))

    if call is None:
        return Score(name, None, ScoreStatus.SKIPPED, "not called", tuple(children))
    result = call.result
    if result is None:  # Its parent caught its error, or stopped waiting for it.
        reason = describe(call.error) if call.error else "did not finish"
        return Score(name, None, ScoreStatus.FAILED if call.error else ScoreStatus.SKIPPED, reason, tuple(children))
    if type(result) is Marked:
        value = None if result.status is ScoreStatus.SKIPPED else float(result)
        return Score(name, value, result.status, result.reason, tuple(children))
    return Score(name, result, ScoreStatus.SCORED, None, tuple(children))


def _claim(rubric: "Rubric", *pools: list[Call]) -> list[tuple[str, "Rubric", Call | None]]:
    """Give each child its call, and take that from `pools`. Of repeated calls a failure shows, else the last."""
    claimed = []
    named = list(rubric.named_children())
    for index, (name, child) in enumerate(named):
        pool = next((pool for pool in pools if any(call.rubric is child for call in pool)), [])
        matches = [call for call in pool if call.rubric is child]
        if len(matches) > 1 and any(later is child for _, later in named[index + 1 :]):
            del matches[1:]
        for call in matches:
            pool.remove(call)
        shown = next((call for call in matches if _has_failed(call)), matches[-1]) if matches else None
        claimed.append((name, child, shown))
    return claimed


def _has_failed(call: Call) -> bool:
    is_fallback = type(call.result) is Marked and call.result.status is ScoreStatus.FAILED
    return is_fallback or call.error is not None or any(map(_has_failed, call.calls))
