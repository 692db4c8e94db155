"""The briefings: what the loop tells a model, in three forms for models of three kinds."""

from rlmenv.episode.episode import Episode
from rlmenv.errors import ConfigError
from rlmenv.llm.base import Reply
from rlmenv.rlm import prompts
from rlmenv.rlm.messages import describe_context, format_observations
from rlmenv.rlm.replies import has_open_block, has_unrun_code
from rlmenv.rlm.scope import Scope
from rlmenv.text import excerpt
from rlmenv.types import Message, REPLObservation

_FEW_TURNS = 2
_SHOWN_TO_SMALL_MODELS = 2400

_NOTHING_TO_RUN = "Your reply had no code to run. Write a ```repl block, or give your answer with FINAL(value)."
_BLOCK_LEFT_OPEN = "Your last code block was never closed, so it did not run. Send it again, shorter if it was cut off."
_REPLY_CUT_OFF = "Your reply was cut off at the token limit. Think less, and write a shorter one."
_ONLY_THINKING = "Your reply was all thinking, which is never run. End your thinking, then write a ```repl block."
_UNRUN_CODE = (
    "Some of your code did not run, so no answer after it was taken. Tool calls, tags and other fences do nothing "
    "here. Put the code in a ```repl block and wait for its output, or give FINAL(value) alone."
)
_OUT_OF_TURNS = (
    "You have run out of REPL iterations. Give your best answer now, from what you have seen: "
    "write FINAL(the answer), or FINAL_VAR(name) if a variable holds it."
)


class Briefing:
    """The full briefing. Only new messages carry what changes, so the prompt's prefix stays stable for caches."""

    stop: tuple[str, ...] = ()

    def __init__(self, scope: Scope, episode: Episode) -> None:
        self._scope = scope
        self._episode = episode

    def preamble(self) -> list[Message]:
        """Write the messages that come before the first question."""
        return [self._system(self._scope.options.system_prompt or prompts.RLM_SYSTEM_PROMPT)]

    def question(self, *, first: bool) -> str:
        """Write the message that poses the task. Later questions leave out what the model was already told."""
        parts = self._setting() if first else ["A new task follows. Your variables are as you left them."]
        return "\n\n".join([*parts, self._task(), self._left(self._scope.options.max_iterations)])

    def feedback(self, reply: Reply, observations: list[REPLObservation], turns_left: int) -> str:
        """Write the message after a turn that gave no answer."""
        return f"{self._outcome(reply, observations)}\n\n{self._left(turns_left) if turns_left else _OUT_OF_TURNS}"

    def _outcome(self, reply: Reply, observations: list[REPLObservation]) -> str:
        parts = [format_observations(observations)] if observations else []
        if has_open_block(reply.text):
            parts.append(_BLOCK_LEFT_OPEN)
        elif hint := self._hint(reply):
            parts.append(hint)
        elif not observations:
            parts.append(_REPLY_CUT_OFF if reply.truncated else _NOTHING_TO_RUN)
        return "\n\n".join(parts)

    def _hint(self, reply: Reply) -> str:
        """Say why something that the model meant to be run was not."""
        if reply.reasoning and not (reply.text.strip() or reply.truncated):
            return _ONLY_THINKING
        return _UNRUN_CODE if has_unrun_code(reply.text) else ""

    def _system(self, prompt: str) -> Message:
        if tools := self._scope.options.episode.tools:
            prompt += "\n\nThese tools are also functions in the REPL:\n"
            prompt += "\n".join(f"- {tool.description}" for tool in tools)
        return {"role": "system", "content": prompt}

    def _setting(self) -> list[str]:
        shape, scope = self._episode.repl.shape, self._scope
        facts = [describe_context(shape)]
        if scope.options.system_prompt == prompts.RLM_SYSTEM_PROMPT_NO_SUBCALLS:
            return facts
        if window := scope.sub_model.window:
            facts.append(f"Keep each sub-call's prompt under {window * 2:,} characters.")
        if not scope.may_recurse:
            facts.append("At this depth `rlm_query` starts no child: it is a plain `llm_query`.")
        return [" ".join(facts)]

    def _task(self, label: str = "Task") -> str:
        task = self._episode.task
        return f"{label}: {task.prompt}" + (f"\n{task.answer_type.instruction()}" if task.answer_type else "")

    def _left(self, turns: int) -> str:
        scope = self._scope
        parts = [f"{turns} turns", *scope.ledger.remaining()]
        if scope.may_recurse and scope.children.limit is not None:
            parts.append(f"{scope.children.limit - len(scope.children.started):,} children")
        return f"[Left: {', '.join(parts)}.]"


class CompactBriefing(Briefing):
    """The briefing for small models, which copy the worked examples and are thrown by anything else."""

    stop = ("\n```\n",)

    def preamble(self) -> list[Message]:
        return [self._system(prompts.RLM_SYSTEM_PROMPT_COMPACT), *prompts.COMPACT_EXAMPLES]

    def question(self, *, first: bool) -> str:
        shape = self._episode.repl.shape
        setting = [] if shape.type_name == "str" else [describe_context(shape, listed=5)]
        return "\n".join([*setting, self._task("Question")])

    def feedback(self, reply: Reply, observations: list[REPLObservation], turns_left: int) -> str:
        went_well = bool(observations) and observations[-1].result.success
        label = prompts.COMPACT_READ_OUTPUT if went_well else "Try another way. Question"
        ending = self._task(label) if turns_left else _OUT_OF_TURNS
        warning = f"{self._left(turns_left)}\n" if 0 < turns_left <= _FEW_TURNS else ""
        outcome = excerpt(self._outcome(reply, observations), _SHOWN_TO_SMALL_MODELS)
        return f"{outcome}\n\n{warning}{ending}"


class BareBriefing(CompactBriefing):
    """The briefing for models that were trained on the protocol: no examples and no reminders."""

    def preamble(self) -> list[Message]:
        return [self._system(prompts.RLM_SYSTEM_PROMPT_BARE)]

    def feedback(self, reply: Reply, observations: list[REPLObservation], turns_left: int) -> str:
        outcome = excerpt(self._outcome(reply, observations), _SHOWN_TO_SMALL_MODELS)
        return outcome + ("" if turns_left else f"\n\n{_OUT_OF_TURNS}")

    def _hint(self, reply: Reply) -> str:
        return ""  # Such a model knows only the messages that it was trained on.


BRIEFINGS = {"full": Briefing, "compact": CompactBriefing, "bare": BareBriefing}


def briefing_for(scope: Scope, episode: Episode) -> Briefing:
    """Choose the briefing of the user's system prompt, or the one that the model declares or that suits its size."""
    if (prompt := scope.options.system_prompt) is not None:
        return BRIEFINGS[prompts.BRIEFING_OF_PROMPT.get(prompt, "full")](scope, episode)
    client = scope.model.client
    name = client.briefing or ("compact" if client.small else "full")
    if name not in BRIEFINGS:
        raise ConfigError(
            f"{scope.model.label} declares the briefing {excerpt(name, 80)!r}. Set rlmenv_briefing in its config.json "
            f"to one of {', '.join(BRIEFINGS)}, or remove it."
        )
    return BRIEFINGS[name](scope, episode)
