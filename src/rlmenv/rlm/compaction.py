"""Shorten a history that nears the model's window. The whole of it stays readable in the REPL."""

from dataclasses import replace

from rlmenv.episode.guest.repl import RESERVED_NAMES
from rlmenv.failures import kind_of
from rlmenv.rlm.run import Run
from rlmenv.text import excerpt
from rlmenv.trace.events import HistoryCompacted, Purpose, without_attempt
from rlmenv.types import Message

HISTORY_VARIABLE = "chat_history"

_LISTED_VARIABLES = 60
_ASK_FOR_NOTES = (
    "This conversation is about to be shortened. Write brief notes for yourself, with no code: each task so far and "
    "its answer, what you have learnt, what your variables hold, and what is left to do."
)


async def compact(run: Run, question: str, call_id: str) -> bool:
    """Replace the older turns with the model's notes on them, before the call `call_id`. Say whether there were any."""
    scope, history, repl = run.scope, run.history, run.episode.repl
    turns = history.visible[history.preamble_length :]
    if len(turns) < 3:
        return False
    before = history.as_call(scope, call_id, Purpose.TURN).count_tokens()
    fixed = scope.model.client.count_tokens([*history.visible[: history.preamble_length], _user(question)])
    # A token is at least two characters of most text, so three parts of this size fill under half of what is free.
    share = max(200, (min(scope.model.window or before, before) - fixed) * 3 // 10)
    notes = await _take_notes(run, call_id) if len(turns) > 3 else ""
    names = [name for name in repl.names if name not in RESERVED_NAMES][:_LISTED_VARIABLES]
    recap = [
        f"Earlier messages are left out here; the variable `{HISTORY_VARIABLE}` lists them all.",
        f"Your variables: {', '.join(names)}." if names else "",
        f"Your notes on them:\n{excerpt(notes, share)}" if notes else "",
    ]
    recent = [{**message, "content": excerpt(message["content"], share)} for message in turns[-2:]]
    if run.turns == 0 and len(turns[-1]["content"]) <= len(question):
        recent[-1] = turns[-1]  # A new question is never cut.
    history.replace_turns([_user("\n\n".join([*filter(None, recap), question])), *recent])
    messages = history.transcript[history.preamble_length :]
    repl.set_variable(HISTORY_VARIABLE, messages)
    after = history.as_call(scope, call_id, Purpose.TURN).count_tokens()
    scope.emit(
        HistoryCompacted(
            id=scope.id,
            parent=scope.parent,
            tokens_before=before,
            tokens_after=after,
            turn=without_attempt(call_id),
            variables={HISTORY_VARIABLE: messages},
        )
    )
    return True


async def _take_notes(run: Run, call_id: str) -> str:
    """Ask the model for notes. A small model writes none, and a budget that is nearly spent buys none."""
    scope, visible, request = run.scope, run.history.visible, _user(_ASK_FOR_NOTES)
    if scope.model.client.small:
        return ""
    call = run.history.as_call(scope, f"{call_id}.notes", Purpose.SUMMARY)
    whole = replace(call, messages=[*visible[:-1], request], spare_calls=1)  # The turn itself needs that one.
    # If even that is too long or is refused, it is sent once more without the last exchange.
    shorter = replace(whole, id=f"{call_id}.notes2", messages=[*visible[:-3], request], kept_messages=0, kept_tokens=0)
    for call in (whole, shorter):
        try:
            return (await scope.caller.call(call)).text.strip()
        except Exception as error:
            if kind_of(error).is_outage:
                raise
    return ""


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
