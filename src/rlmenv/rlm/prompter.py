"""`Prompter`, which writes the runner's messages for a loop of a user's own."""

from collections.abc import Sequence
from typing import Any

from rlmenv.budget import Ledger
from rlmenv.context import ContextShape, require_size
from rlmenv.episode.answer_types import AnswerType
from rlmenv.episode.episode import Task
from rlmenv.episode.guest.repl import HELPER_NAMES
from rlmenv.errors import EpisodeError
from rlmenv.llm.base import Reply
from rlmenv.llm.reasoning import split_reasoning
from rlmenv.options import Text, check, with_options
from rlmenv.rlm.briefing import Situation, Turn, briefing_for
from rlmenv.rlm.history import assistant_message
from rlmenv.rlm.replies import actions_in, assigned_names, last_answer_in
from rlmenv.rlm.scope import RunOptions
from rlmenv.types import Message, REPLAction, REPLObservation, Usage


class Prompter:
    """A prompter holds the messages of one question, exactly as `LocalRLMRunner` would send them.

    Send `messages` to your model, give its reply to `read`, step an environment with each action that you get, and
    give the observations to `observe`. A prompter never shortens its messages to fit a window.

    Args:
        context: The input, which is text or any JSON-like value.
        task_prompt: The question.
        context_name: What the input is called, such as a file's name.
        output_type: The type of the answer, as the environment was given it.
        sub_context_window: The window of the model that answers sub-calls, if it is known.
        **options: The runner's `system_prompt`, `tools` and limits. The default prompt is the full one.

    Attributes:
        messages: The conversation so far.
        stop: The strings after which the runner lets the model stop.
        turns_left: The turns that remain. At 0, the next reply is the model's last guess.
    """

    def __init__(
        self,
        context: Any,
        task_prompt: str,
        *,
        context_name: str | None = None,
        output_type: Any = None,
        sub_context_window: int | None = None,
        **options: Any,
    ) -> None:
        check("context_name", context_name, Text | None)
        run = self._options = with_options(RunOptions(), options)
        answer_type = None if output_type is None else AnswerType(output_type)
        task = Task(context, task_prompt, answer_type=answer_type, context_name=context_name)
        require_size(context)
        shape = ContextShape.of(context, run.episode.context_preview_length)
        self._briefing = briefing_for(Situation(task, shape, run, run.max_depth > 1, sub_context_window), None)
        question = self._briefing.question(self._left(Usage(), 0), first=True)
        self.messages: list[Message] = [*self._briefing.preamble(), {"role": "user", "content": question}]
        self.stop = self._briefing.stop
        self.turns_left = run.max_iterations
        self._cells_left = run.max_cells
        self._assigned: set[str] = set()
        self._defined: Sequence[str] = ("context", "answer")
        self._unobserved: tuple[Reply, list[REPLAction], bool] | None = None

    def read(self, reply: str | Reply) -> list[REPLAction]:
        """Add the model's reply, and give the actions to take, in order, until one ends the episode."""
        if self.messages[-1]["role"] != "user":
            raise EpisodeError("The last reply has had no feedback. Call observe(observations) before the next.")
        if isinstance(reply, str):
            reasoning, text = split_reasoning(reply)
            reply = Reply(text, 0, 0, reasoning=reasoning)
        self.messages.append(assistant_message(reply.text))
        variables = self._assigned.union(self._defined).difference(HELPER_NAMES)
        if not self.turns_left:
            return [guess] if (guess := last_answer_in(reply.text, variables)) else []
        actions = actions_in(reply.text, variables)
        is_guess = self._briefing.holds_back(actions, self.turns_left)
        actions = [] if is_guess else actions[: self._cells_left]
        self._unobserved = reply, actions, is_guess
        return actions

    def observe(self, observations: Sequence[REPLObservation], *, used: Usage | None = None, children: int = 0) -> None:
        """Add the message that follows a turn with no answer. It says what is left after `used` and `children`."""
        if self._unobserved is None:
            raise EpisodeError(
                "No turn is waiting for feedback. Call read(reply) first, and stop after the last guess."
            )
        (reply, actions, is_guess), self._unobserved = self._unobserved, None
        self._assigned = self._assigned.union(*(assigned_names(action.code) for action in actions))
        self._defined = observations[-1].available_variables if observations else self._defined
        self._cells_left -= len(observations)
        self.turns_left = self.turns_left - 1 if self._cells_left > 0 else 0
        turn = Turn(reply, actions, observations, is_guess, self.turns_left, self._left(used or Usage(), children))
        self.messages.append({"role": "user", "content": self._briefing.feedback(turn)})

    def _left(self, used: Usage, children: int) -> list[str]:
        return self._briefing.situation.left(Ledger(self._options.budget, used), children)
