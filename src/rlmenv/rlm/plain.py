"""The baseline strategy: one call, with as much of the context as fits in the prompt, and no code."""

import itertools

from rlmenv.context import as_text
from rlmenv.episode.guest.markers import find_markers
from rlmenv.errors import AccountLimitError, ContextWindowError
from rlmenv.llm.reasoning import is_blank, why_blank
from rlmenv.rlm.calls import ModelCall
from rlmenv.rlm.models import Model
from rlmenv.rlm.run import Run
from rlmenv.trace.events import Purpose
from rlmenv.types import Message, REPLAction

_MOST_CHARACTERS_PER_TOKEN = 5
_CHARACTERS_FOR_UNKNOWN_WINDOW = 4_000_000
_SHRINK = 0.75
_ASSUMED_REPLY_TOKENS = 1024
_ASK_FOR_MARKER = "You may reason first. End with FINAL(your answer), in the form that the task asks for."
_ASK_FOR_ANSWER = "Reply with the answer alone."


class PlainPrompt:
    """The strategy that puts the start of the context in one prompt. It serves one run.

    Attributes:
        shown: How many characters of the context the model saw, which is at most `truncate_to`.
    """

    runs_code = False

    def __init__(self, truncate_to: int | None = None) -> None:
        self.shown = 0
        self._truncate_to = truncate_to

    async def __call__(self, run: Run) -> str:
        scope, model, task = run.scope, run.scope.model, run.episode.task
        await model.client.prepare()
        text = as_text(task.context)
        most = model.window * _MOST_CHARACTERS_PER_TOKEN if model.window else _CHARACTERS_FOR_UNKNOWN_WINDOW
        self.shown = min(len(text), self._truncate_to or most)
        run.turns = 1
        for attempt in itertools.count(1):
            turn, prompt = f"{scope.id}.t{attempt}", self._prompt_that_fits(model, text, task.prompt)
            try:
                reply = await scope.caller.call(ModelCall(turn, scope.id, Purpose.TURN, model, prompt, for_root=True))
                break
            except (ContextWindowError, AccountLimitError):  # The bound was unknown, or our count was low.
                if not self.shown:
                    raise
                self.shown = int(self.shown * _SHRINK)
        if answer := _answer_in(reply.text):
            await run.episode.step(REPLAction.submitting(answer), cell_id=f"{turn}.c1")
        return f"{model.label} wrote no reply. {why_blank(reply)}" if is_blank(reply) else "The reply was empty."

    def _prompt_that_fits(self, model: Model, text: str, question: str | None) -> list[Message]:
        if model.window is not None:
            room = model.window - min(model.client.max_tokens or _ASSUMED_REPLY_TOKENS, model.window // 4)
            while self.shown and (tokens := model.client.count_tokens(self._prompt(model, text, question))) > room:
                self.shown = int(self.shown * min(0.98, room / tokens))
        return self._prompt(model, text, question)

    def _prompt(self, model: Model, text: str, question: str | None) -> list[Message]:
        cut = len(text) - self.shown
        parts = [
            text[: self.shown] + (f"\n[The last {cut:,} characters were cut off.]" if cut else ""),
            f"Task: {question}",
            _ASK_FOR_ANSWER if model.client.small else _ASK_FOR_MARKER,
        ]
        return [{"role": "user", "content": "\n\n".join(parts)}]


def _answer_in(reply: str) -> str:
    """The last marker's value without its quotes, or else the whole reply."""
    markers = list(find_markers(reply))
    if not markers:
        return reply.strip()
    value = markers[-1].value.strip()
    quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "\"'" and value[0] not in value[1:-1]
    return value[1:-1] if quoted else value
