"""This module takes one call from `rubric(action, observation)` or `evaluate` to its number and its `Score`.

1. `call` or `explain` starts a `CallRecord`.
2. `_run_sync` or `_run_async` runs the pre-hooks, `forward` and the hooks. Each child that `forward` calls comes back
   to step 1, and its record joins its parent's.
3. The record checks the result, or names the component in an error.
4. `explain` turns the records into a `Score` tree.

Records are kept in a context variable and not on the rubric, so concurrent calls of one rubric cannot mix.
"""

from collections.abc import Awaitable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from rlmenv.concurrency import run_blocking
from rlmenv.errors import describe
from rlmenv.rubrics.answers import final_answer
from rlmenv.rubrics.score import Marked, Score, ScoreError, ScoreStatus, bad_score, is_failed, is_skipped, to_finite
from rlmenv.rubrics.tree import Hook, Node, contains, has_async_part, walk
from rlmenv.rubrics.user_code import invoke, is_pending, keeping_loop_free, resolve
from rlmenv.types import Usage

LONGEST_QUICK_TEXT = 4096  # Reading a longer one would hold up the event loop.
_NO_USAGE = Usage()
_RAISED_IN = "_rlmenv_raised_in"
_AWAIT_ADVICE = "To use an async child's score, write `async def forward` and await the child."

current_record: ContextVar["CallRecord | None"] = ContextVar("current_record", default=None)
"""The record of the call whose `forward` is running."""


# 1. Starting a call


def call(rubric: Node, action: Any, observation: Any) -> Any:
    """Score one step. The result is a float, or an awaitable of one if anything in the tree is async."""
    record = CallRecord(rubric, current_record.get())
    if record.is_async:
        record.needs_await = True
        return _run_async(record, action, observation)
    return _run_sync(record, action, observation)


async def explain(rubric: Node, action: Any, observation: Any) -> tuple[float, Score]:
    """Score one step, and give both the number that a direct call gives and its `Score`.

    Users' sync code runs on a thread. A tree of built-in rubrics, such as the REPL's default, needs none.
    """
    record = _record_to_explain(rubric)
    run = _run_async if record.is_async else _run_sync
    with keeping_loop_free():
        number = await invoke(run, record, action, observation, inline=is_quick(rubric, observation))
    return float(number), _score_tree(rubric._rubric_label, rubric, [record], [])


def explain_blocking(rubric: Node, action: Any, observation: Any) -> tuple[float, Score]:
    """Do what `explain` does, from blocking code. A sync rubric runs on the caller's own thread."""
    if has_async_part(rubric):
        return run_blocking(explain(rubric, action, observation))
    record = _record_to_explain(rubric)
    number = resolve(_run_sync(record, action, observation))
    return float(number), _score_tree(rubric._rubric_label, rubric, [record], [])


def _record_to_explain(rubric: Node) -> "CallRecord":
    """A parent may evaluate its own child. Any other evaluation inside a `forward` stands alone."""
    outer = current_record.get()
    is_child = outer is not None and rubric is not outer.rubric and contains(outer.rubric, rubric)
    record = CallRecord(rubric, outer if is_child else None)
    record.caller = outer
    return record


def is_quick(rubric: Node, observation: Any) -> bool:
    """Tell whether a rubric may run on the event loop: it is all our own code, and has no huge answer to parse."""
    answer = final_answer(observation)
    if isinstance(answer, str) and len(answer) > LONGEST_QUICK_TEXT:
        return False
    return all(node._is_builtin() and not (node._forward_pre_hooks or node._forward_hooks) for node in walk(rubric))


def must_be_awaited(rubric: Node) -> bool:
    """Tell a rubric's own `forward` whether anything in its tree is async. Its record knows, which saves a walk."""
    record = current_record.get()
    return record.is_async if record is not None and record.rubric is rubric else has_async_part(rubric)


# 2. Running it


def _run_sync(record: "CallRecord", action: Any, observation: Any) -> Any:
    rubric = record.rubric
    token = current_record.set(record)
    try:
        if rubric._forward_pre_hooks:
            _run_hooks(rubric._forward_pre_hooks, rubric, action, observation)
        result = rubric.forward(action, observation)
        if is_pending(result):  # As from a `lambda` that calls an async function. The caller must await it.
            return _run_async(record, action, observation, pending=result)
        score = record.finish(result)
        if rubric._forward_hooks:
            _run_hooks(rubric._forward_hooks, rubric, action, observation, float(score))
        return score
    except Exception as error:
        record.fail(error)
        raise
    finally:
        current_record.reset(token)


async def _run_async(
    record: "CallRecord", action: Any, observation: Any, pending: Awaitable[Any] | None = None
) -> float:
    rubric = record.rubric
    record.needs_await = False
    token = current_record.set(record)
    try:
        if pending is None:
            await _run_hooks_async(rubric._forward_pre_hooks, rubric, action, observation)
            pending = invoke(rubric.forward, action, observation, inline=rubric._is_builtin())
        result = await pending
        record.require_awaited_children()
        score = record.finish(result)
        await _run_hooks_async(rubric._forward_hooks, rubric, action, observation, float(score))
        return score
    except Exception as error:
        record.fail(error)
        raise
    finally:
        current_record.reset(token)


def _run_hooks(hooks: list[Hook], *args: Any) -> None:
    for hook in tuple(hooks):  # A hook may remove itself.
        token = current_record.set(None)  # A rubric that a hook calls is no part of this score.
        try:
            resolve(hook(*args))
        finally:
            current_record.reset(token)


async def _run_hooks_async(hooks: list[Hook], *args: Any) -> None:
    for hook in tuple(hooks):
        token = current_record.set(None)
        try:
            await invoke(hook, *args)
        finally:
            current_record.reset(token)


# 3. Recording it


def report_usage(usage: Usage) -> None:
    """Add what a judge has spent to the running call, and to every call that led to it."""
    record = current_record.get()
    while record is not None:
        record.spent += (usage,)
        record = record.parent or record.caller


def report_details(details: Iterable[Score]) -> None:
    """Give the running call's `Score` children that are no rubrics, such as the criteria of a checklist."""
    if (record := current_record.get()) is not None:
        record.details = tuple(details)


def raised_in(error: Exception) -> str:
    """Give the dotted name of the component that raised `error`. It is empty for the outermost rubric."""
    return str(vars(error).get(_RAISED_IN, ""))


class CallRecord:
    """A record holds what happened in one call of one rubric.

    Attributes:
        root: The record of the outermost call.
        is_async: Whether anything in the rubric's tree is async.
        needs_await: Whether the call gave an awaitable that has not started.
        calls: The records of the rubrics that `forward` called.
        result: The checked score, with its status if `forward` marked it. It is `None` until there is one.
        error: The error that this call raised, or the latest that it caught from a child.
        caller: For an `evaluate` inside another rubric's `forward`, that rubric's record.
        spent: What each model call used, in this call and those below it.
        details: Further children for its `Score`.
    """

    caller: "CallRecord | None" = None
    spent: tuple[Usage, ...] = ()
    details: tuple[Score, ...] = ()

    def __init__(self, rubric: Node, parent: "CallRecord | None") -> None:
        self.rubric = rubric
        self.parent = parent
        self.root: CallRecord = self if parent is None else parent.root
        self.is_async: bool
        if parent is None:
            self._tree = walk(rubric)
            self._times_scored = {id(node): node._rubric_times_scored for node in self._tree}
            self.is_async = any(node._has_async_forward() for node in self._tree)
        else:
            parent.calls.append(self)
            is_in_sync_tree = not self.root.is_async and id(rubric) in self.root._times_scored
            self.is_async = not is_in_sync_tree and has_async_part(rubric)  # A sync tree is walked only once.
        self.needs_await = False
        self.calls: list[CallRecord] = []
        self.result: float | None = None
        self.error: Exception | None = None

    def finish(self, result: Any) -> float:
        """Check and keep what `forward` returned, and give the score for the caller.

        That is a plain float, except that a parent learns of a skip, since its own score may rest on it.
        """
        if (number := to_finite(result)) is None:
            raise bad_score(f"Rubric {self._component()}", result)
        self.result = result if type(result) is Marked else number
        is_skip = is_skipped(result)
        attributes = self.rubric.__dict__  # A frozen dataclass would refuse `setattr`, and a wrapper would pass it on.
        attributes["last_score"] = None if is_skip else number
        attributes["_rubric_times_scored"] = self.rubric._rubric_times_scored + 1
        if self.parent is None:
            self._clear_stale_scores()
            return number
        return self.result if is_skip else number

    def fail(self, error: Exception) -> None:
        """Keep `error`, and name this component in a note on it, unless it came from a child that is named already."""
        if error is not self.error:
            vars(error)[_RAISED_IN] = self._path()
            note = f"Raised in rubric {self._component()}."
            if isinstance(error, TypeError) and not isinstance(error, ScoreError) and self._unawaited_child():
                note += f" {_AWAIT_ADVICE}"
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)
        self.error = error
        if self.parent is None:
            self._clear_stale_scores()
        else:
            self.parent.error = error

    def require_awaited_children(self) -> None:
        """Catch a user's sync `forward` that tests an async child, as in `if self.judge(...)`, which is always true."""
        rubric = self.rubric
        if rubric._is_builtin() or rubric._wraps_user_code or rubric._has_async_forward():
            return
        if child := self._unawaited_child():
            raise ScoreError(f"Rubric {child._component()} was called, but never awaited. {_AWAIT_ADVICE}")

    def _unawaited_child(self) -> "CallRecord | None":
        return next((child for child in self.calls if child.needs_await), None)

    def _clear_stale_scores(self) -> None:
        """A rubric that has not scored since the outermost call began must not go on showing an older score."""
        for node in self._tree:
            if node._rubric_times_scored == self._times_scored[id(node)]:
                vars(node)["last_score"] = None

    def _component(self) -> str:
        """The rubric's dotted name from the outermost rubric, and its class."""
        return f"{path} ({self.rubric._rubric_label})" if (path := self._path()) else self.rubric._rubric_label

    def _path(self) -> str:
        return next((path for path, node in self.root.rubric.named_rubrics() if node is self.rubric), "")


# 4. Explaining it


def _score_tree(name: str, rubric: Node, records: list[CallRecord], unclaimed: list[CallRecord]) -> Score:
    """The `Score` of `rubric`, with one for each child, called or not. It shows a call that failed, or else the last.

    `unclaimed` holds the calls that an ancestor made. They may have reached past `rubric`, as into a `RubricDict`.
    """
    record = next(filter(_has_failed, records[:-1]), records[-1]) if records else None
    own = list(record.calls) if record else []
    members = rubric._rubric_children
    # All children claim their calls first, so that no grandchild takes the call of a child.
    claims = {key: _claim(members, key, own) or _claim(members, key, unclaimed) for key in members}
    children = [_score_tree(key, members[key], claim, own or unclaimed) for key, claim in claims.items()]
    for index, stray in enumerate(own):  # It was called but is no child, as one in a plain list is.
        children.append(_score_tree(f"{stray.rubric._rubric_label}_{index}", stray.rubric, [stray], []))
    if record is None:  # Its children may have been called past it.
        spent = [child.usage for child in children if child.usage.calls]
    else:
        spent = [usage for each in records for usage in each.spent]
        children += record.details
    return Score(name, *_outcome(record), tuple(children), sum(spent, _NO_USAGE))


def _outcome(record: CallRecord | None) -> tuple[float | None, ScoreStatus, str | None]:
    """The value, status and reason of a `Score`."""
    if record is None:
        return None, ScoreStatus.SKIPPED, "not called"
    result = record.result
    if result is None and record.error is not None:  # Its parent caught the error.
        return None, ScoreStatus.FAILED, describe(record.error)
    if result is None:  # Its parent stopped waiting for it.
        return None, ScoreStatus.SKIPPED, "did not finish"
    if isinstance(result, Marked):
        return None if is_skipped(result) else float(result), result.status, result.reason
    return result, ScoreStatus.SCORED, None


def _claim(members: Mapping[str, Node], key: str, pool: list[CallRecord]) -> list[CallRecord]:
    """Take the calls of the child `key` out of `pool`."""
    child = members[key]
    matches = [record for record in pool if record.rubric is child]
    if len(matches) > 1 and key != [name for name in members if members[name] is child][-1]:
        del matches[1:]  # It is a child under a later name too, which gets the rest.
    for record in matches:
        pool.remove(record)
    return matches


def _has_failed(record: CallRecord) -> bool:
    return is_failed(record.result) or record.error is not None or any(map(_has_failed, record.calls))
