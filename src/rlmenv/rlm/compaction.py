"""Shorten a history that nears the model's window. The whole of it stays readable in the REPL."""

import contextlib

from rlmenv.episode.cells import Cells
from rlmenv.episode.guest.repl import RESERVED_NAMES
from rlmenv.errors import BudgetExceededError, ContextWindowError
from rlmenv.rlm.calls import Call, call_model
from rlmenv.rlm.history import History
from rlmenv.rlm.scope import Scope
from rlmenv.text import excerpt
from rlmenv.trace.events import HistoryCompacted, Purpose
from rlmenv.trace.ids import SECOND_ATTEMPT
from rlmenv.types import Message

HISTORY_VARIABLE = "chat_history"

_FULL_AT = 0.8
_LISTED_VARIABLES = 60
_ASK_FOR_NOTES = (
    "This conversation is about to be shortened. Write brief notes for yourself, with no code: each task so far and "
    "its answer, what you have learnt, what your variables hold, and what is left to do."
)


def history_tokens(scope: Scope, history: History) -> int:
    """The provider's count for what it has seen, and ours for the rest."""
    return history.kept_tokens + scope.model.client.count_tokens(history.visible[history.kept_messages :])


def is_due(scope: Scope, history: History, turn: str) -> bool:
    """Whether to compact before `turn`: when the window is nearly full, or where a resumed run did so before."""
    if scope.recall.reply(turn) is not None:
        return turn in scope.recall.compactions
    if (window := scope.model.window) is None:
        return False
    reply_room = min(scope.model.client.max_tokens or window, window // 4)
    return history_tokens(scope, history) > min(_FULL_AT * window, window - reply_room)


async def compact(
    scope: Scope, history: History, cells: Cells, question: str, turn: str, *, again: bool = False
) -> bool:
    """Replace the older turns with the model's notes on them. Returns whether there was anything to shorten."""
    turns = history.visible[history.preamble_length :]
    if len(turns) < 3:
        return False
    before = history_tokens(scope, history)
    fixed = scope.model.client.count_tokens([*history.visible[: history.preamble_length], _user(question)])
    # A token is at least two characters of most text, so three parts of this size fill under half of what is free.
    share = max(200, (min(scope.model.window or before, before) - fixed) * 3 // 10)
    notes = await _take_notes(scope, history, turn, again) if len(turns) > 3 else ""
    names = [name for name in cells.names if name not in RESERVED_NAMES][:_LISTED_VARIABLES]
    recap = [
        f"Earlier messages are left out here; the variable `{HISTORY_VARIABLE}` lists them all.",
        f"Your variables: {', '.join(names)}." if names else "",
        f"Your notes on them:\n{excerpt(notes, share)}" if notes else "",
    ]
    recent = [{**message, "content": excerpt(message["content"], share)} for message in turns[-2:]]
    if turns[-1]["content"].endswith(question.rpartition("\n\n")[2]) and len(turns[-1]["content"]) <= len(question):
        recent[-1] = turns[-1]  # A new question is never cut.
    history.replace_turns([_user("\n\n".join([*filter(None, recap), question])), *recent])
    messages = history.transcript[history.preamble_length :]
    cells.set_variable(HISTORY_VARIABLE, messages)
    after = history_tokens(scope, history)
    scope.emit(
        HistoryCompacted(
            id=scope.id,
            parent=scope.parent,
            tokens_before=before,
            tokens_after=after,
            turn=turn,
            variables={HISTORY_VARIABLE: messages},
        )
    )
    return True


async def _take_notes(scope: Scope, history: History, turn: str, again: bool) -> str:
    if turn in scope.recall.notes or scope.recall.reply(turn):
        return scope.recall.notes.get(turn, "").strip()
    budget = scope.ledger.budget.max_llm_calls
    name = f"{turn}{SECOND_ATTEMPT if again else ''}.notes"
    # If even the request for notes is too long, it is sent once more without the last exchange.
    attempts = (name, -1, (history.kept_messages, history.kept_tokens)), (f"{name}2", -3, (0, 0))
    for call_id, end, kept in attempts:
        if scope.model.client.small or (budget is not None and budget - scope.ledger.spent.calls < 2):
            break
        messages = [*history.visible[:end], _user(_ASK_FOR_NOTES)]
        with contextlib.suppress(ContextWindowError, BudgetExceededError):
            reply = await call_model(scope, Call(call_id, scope.id, Purpose.SUMMARY, scope.model, messages, *kept))
            return reply.text.strip()
    return ""


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
