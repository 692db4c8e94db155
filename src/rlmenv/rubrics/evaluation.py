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
    if not rubric.is_awaitable and is_quick(rubric, observation):  # As on every step of the default rubric.
        number = await invoke(run_sync, call, action, observation, inline=True)
    else:
        token = turns.set(asyncio.Lock())
        try:
            number = await invoke(run_async if rubric.is_awaitable else run_sync, call, action, observation)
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
    if members := rubric._rubric_children:
        # All claim first, so that no grandchild takes a call that a child made.
        claims = [_claim(members, key, own) or _claim(members, key, unclaimed) for key in members]
        for key, claim in zip(members, claims, strict=True):
            children.append(_tree(key, members[key], claim, own or unclaimed))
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


def _claim(members: dict[str, "Rubric"], key: str, pool: list[Call]) -> Call | None:
    """Take the calls of the child `key` from `pool`. Of repeated calls a failure shows, else the last."""
    child = members[key]
    if len(pool) < 2:
        return pool.pop() if pool and pool[0].rubric is child else None
    matches = [call for call in pool if call.rubric is child]
    if len(matches) > 1 and key != [name for name in members if members[name] is child][-1]:
        del matches[1:]  # It is a child under a later name too, which gets the rest.
    for call in matches:
        pool.remove(call)
    return next(filter(_has_failed, matches), matches[-1]) if matches else None


def _has_failed(call: Call) -> bool:
    is_fallback = type(call.result) is Marked and call.result.status is ScoreStatus.FAILED
    return is_fallback or call.error is not None or any(map(_has_failed, call.calls))
