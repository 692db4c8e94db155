"""The briefings: what the loop tells a model, in three forms for models of three kinds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rlmenv.budget import Ledger
from rlmenv.context import ContextShape
from rlmenv.episode.episode import Task
from rlmenv.episode.workspace import Workspace
from rlmenv.errors import ConfigError
from rlmenv.llm.base import Reply
from rlmenv.rlm import prompts
from rlmenv.rlm.advice import REPEATED, advice_on, useful_packages
from rlmenv.rlm.examples import ASK_CHILDREN, LABEL_RECORDS, NEW_INPUT, READ_PASSAGES, after_output, worked_examples
from rlmenv.rlm.large_input import HOW_TO_GO_ON, HOW_TO_STREAM, HOW_TO_STREAM_JSON, is_too_large_to_split, streaming
from rlmenv.rlm.messages import describe_context, format_observations
from rlmenv.rlm.models import Model
from rlmenv.rlm.overview import Format, Overview
from rlmenv.rlm.replies import answer_text, has_open_block, has_unrun_code
from rlmenv.rlm.scope import RunOptions
from rlmenv.rlm.surroundings import describe_surroundings
from rlmenv.text import excerpt
from rlmenv.types import Message, REPLAction, REPLObservation

_FEW_TURNS = 2
_MOSTLY_SAMPLED = 4000  # The sample of an input as short as this is no small part of it.
_SHOWN_TO_SMALL_MODELS = 1200
_SHOWN_TO_TRAINED_MODELS = 2400
# A small model learns nothing from the frames of a traceback, and a CPU takes seconds to read them.
_FRAMES = re.compile(r"^Traceback \(most recent call last\):\n(?:  .*\n)+", re.MULTILINE)
_SOURCES = r"context|find_passages|(?:llm|rlm)_\w+|open|input|cite"  # Code that names one of these has looked.

_CITING = (
    "`cite(quote)` records a passage of the input as evidence, and raises if it is not there word for word. "
    "Cite the few passages that your answer rests on."
)
_SEEING = "`llm_query(prompt, images=[path])` shows a model pictures, and the path 'a.pdf#page=2' a scanned page."
_GUESSED = (
    "That reply was not run, because no code has looked for its answer, and the sample is only a small part of "
    "`context`. Work the answer out with code. If you are sure without that, send the same reply again."
)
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


@dataclass(frozen=True)
class Situation:
    """All that a briefing is written from. `sub_window` is the sub-model's window, if that is known."""

    task: Task
    shape: ContextShape
    options: RunOptions
    may_recurse: bool
    sub_window: int | None = None
    is_follow_up: bool = False
    workspace: Workspace | None = None
    is_child: bool = False

    def left(self, ledger: Ledger, children: int) -> list[str]:
        """Say what remains of the budget, after what `ledger` has spent and so many children."""
        limit = self.options.budget.max_children_total
        return [
            *ledger.remaining(),
            *([f"{limit - children:,} children"] if self.may_recurse and limit is not None else []),
        ]


@dataclass(frozen=True)
class Turn:
    """A turn that gave no answer, and what remains after it. `is_guess` says that its answer was held back."""

    reply: Reply
    actions: Sequence[REPLAction]
    observations: Sequence[REPLObservation]
    is_guess: bool
    turns_left: int
    left: Sequence[str]


class Briefing:
    """The full briefing, for one question. Only new messages carry what changes, so that caches can serve the rest."""

    stop: tuple[str, ...] = ()
    _listed_files = 30

    def __init__(self, situation: Situation) -> None:
        self.situation = situation
        self._options = situation.options
        self._outputs: dict[str, tuple[str, str | None]] = {}
        self._may_be_guessing = not situation.is_follow_up and situation.shape.length > _MOSTLY_SAMPLED
        self._is_large = is_too_large_to_split(situation.shape.length, self._options.episode.sandbox)

    @cached_property
    def overview(self) -> Overview:
        """What the model is told of its input."""
        task = self.situation.task
        told = Overview.of(task.context, self.situation.shape, task.prompt or "", task.context_name, self._listed_files)
        if not self._is_large:
            return told
        text = f"{streaming(told.text)}\n{HOW_TO_STREAM_JSON if told.format is Format.JSON else HOW_TO_STREAM}"
        return replace(told, text=text, reading=streaming(told.reading), has_sentences=False)

    def preamble(self) -> list[Message]:
        """Write the messages that come before the first question."""
        return [self._system(self._options.system_prompt or prompts.RLM_SYSTEM_PROMPT)]

    def question(self, left: Sequence[str], *, first: bool) -> str:
        """Write the message that poses the task. Later questions leave out what the model was already told."""
        parts = self._setting() if first else ["A new task follows. Your variables are as you left them."]
        return "\n\n".join([*parts, self._task(), _left(self._options.max_iterations, left)])

    def holds_back(self, actions: Sequence[REPLAction], turns_left: int) -> bool:
        """Say whether a reply is a guess that should not end the run. Only one is, and never in the last turn."""
        sources = "|".join([_SOURCES, *(tool.name for tool in self._options.episode.tools)])
        if self._may_be_guessing and any(re.search(rf"\b(?:{sources})\b", action.code) for action in actions):
            self._may_be_guessing = False
        answers = (answer_text(action) for action in actions if self._may_be_guessing)
        if (answer := next((each for each in answers if each is not None), None)) is None:
            return False
        self._may_be_guessing = False
        calls, turns_taken = self._options.budget.max_llm_calls, self._options.max_iterations - turns_left + 1
        return turns_left > 1 and (calls is None or calls > turns_taken) and not self.overview.quotes(answer)

    def feedback(self, turn: Turn) -> str:
        """Write the message after a turn that gave no answer."""
        advice = self._advice(turn)
        ending = _left(turn.turns_left, turn.left) if turn.turns_left else _OUT_OF_TURNS
        return "\n\n".join(filter(None, [self._outcome(turn), advice if turn.turns_left else "", ending]))

    def _outcome(self, turn: Turn) -> str:
        if turn.is_guess:
            return _GUESSED
        reply, observations = turn.reply, turn.observations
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

    def _advice(self, turn: Turn) -> str:
        """Give the advice on a turn's first failed cell, or else on its last."""
        cells = [(action.code, each.result) for action, each in zip(turn.actions, turn.observations, strict=False)]
        if not cells:
            return ""
        code, result = next((cell for cell in cells if not cell[1].success), cells[-1])
        is_repeated = self._outputs.get(code) == (result.stdout, result.exception)
        # A new dict, because the branches of a run start from copies of one briefing.
        self._outputs = self._outputs | {code: (result.stdout, result.exception) for code, result in cells}
        advice = advice_on(result, self.overview, has_files=self._has_files)
        if (result.exception or "").startswith(("MemoryError", "TimeoutError") if self._is_large else "MemoryError"):
            advice = f"{HOW_TO_STREAM} {HOW_TO_GO_ON}"
        return " ".join(filter(None, [REPEATED if is_repeated else "", advice]))

    @property
    def _has_files(self) -> bool:
        return self.situation.workspace is not None and bool(self.situation.workspace.inputs.files)

    def _surroundings(self, *, brief: bool) -> list[str]:
        situation = self.situation
        return describe_surroundings(situation.workspace, self._options, is_child=situation.is_child, brief=brief)

    def _system(self, prompt: str) -> Message:
        if self._is_large and prompt in (prompts.RLM_SYSTEM_PROMPT, prompts.RLM_SYSTEM_PROMPT_QWEN):
            prompt = streaming(prompt)
        if tools := self._options.episode.tools:
            prompt += "\n\nThese tools are also functions in the REPL:\n"
            prompt += "\n".join(f"- {tool.description}" for tool in tools)
        return {"role": "system", "content": prompt}

    def _setting(self) -> list[str]:
        facts = [self._limits(self._options.episode.sandbox.max_output_length), *[HOW_TO_GO_ON] * self._is_large]
        if packages := useful_packages():
            facts.append(f"You can also import {', '.join(packages)}.")
        if self._options.system_prompt != prompts.RLM_SYSTEM_PROMPT_NO_SUBCALLS:
            if window := self.situation.sub_window:
                facts.append(f"Keep each sub-call's prompt under {window * 2:,} characters.")
            if not self.situation.may_recurse:
                facts.append("At this depth `rlm_query` starts no child: it is a plain `llm_query`.")
            facts += [_SEEING] * self._has_files
        return ["\n".join([self.overview.text, *self._surroundings(brief=False)]), " ".join([*facts, _CITING])]

    def _limits(self, shown: int) -> str:
        sandbox = self._options.episode.sandbox
        limits = f"{sandbox.step_timeout_s:g} s and {sandbox.memory_limit_mb:,} MB"
        return f"A block may take {limits}, and you see {shown:,} characters of its output."

    def _task(self, label: str = "Task") -> str:
        task = self.situation.task
        return f"{label}: {task.prompt}" + (f"\n{task.answer_type.instruction()}" if task.answer_type else "")


class CompactBriefing(Briefing):
    """The briefing for small models, which copy the worked examples and are thrown by anything else."""

    stop = ("\n```\n", "\n``` \n")
    _listed_files = 4

    def preamble(self) -> list[Message]:
        examples = worked_examples(self.overview.format, subcalls=self._offers_labels, children=self._offers_children)
        for example in examples if self._is_large else ():
            example["content"] = streaming(example["content"])
        limits = self._limits(min(_SHOWN_TO_SMALL_MODELS, self._options.episode.sandbox.max_output_length))
        examples[0]["content"] = f"{limits}\n{examples[0]['content']}"
        return [self._system(prompts.RLM_SYSTEM_PROMPT_COMPACT), *examples]

    def question(self, left: Sequence[str], *, first: bool) -> str:
        overview = self.overview
        # A follow-up about prose needs passages of its own. Any other format has been shown.
        about = [f"{NEW_INPUT} {overview.text}" if first else overview.text] if first or overview.passages else []
        about += self._surroundings(brief=True) if first else []
        return "\n".join([*about, *self._methods(), self._task("Question")])

    def feedback(self, turn: Turn) -> str:
        advice = self._advice(turn)
        outcome = excerpt(_FRAMES.sub("", self._outcome(turn)), _SHOWN_TO_SMALL_MODELS)
        if not turn.turns_left:
            return f"{outcome}\n\n{_OUT_OF_TURNS}"
        last = turn.observations[-1].result if turn.observations else None
        if last and last.success and not (last.stderr or advice):
            ending = after_output(last.stdout)
        else:
            ending = "\n".join(filter(None, [advice, *self._methods(), self._task("Question")]))
        warning = f"{_left(turn.turns_left, turn.left)}\n" if turn.turns_left <= _FEW_TURNS else ""
        return f"{outcome}\n\n{warning}{ending}"

    @property
    def _offers_labels(self) -> bool:
        return self.overview.has_sentences and self._options.max_depth > 0

    @property
    def _offers_children(self) -> bool:
        return self.overview.is_mixed and self.situation.may_recurse

    def _methods(self) -> list[str]:
        """A small model leaves plain counting for another method only if that is named right beside the question."""
        offers = {
            READ_PASSAGES: self.overview.passages,
            LABEL_RECORDS: self._offers_labels,
            ASK_CHILDREN: self._offers_children,
        }
        return [method for method, is_offered in offers.items() if is_offered]


class BareBriefing(Briefing):
    """The briefing for models that were trained on the protocol. They know only these messages, so none may change."""

    stop = ("\n```\n",)

    def preamble(self) -> list[Message]:
        return [self._system(prompts.RLM_SYSTEM_PROMPT_BARE)]

    def question(self, left: Sequence[str], *, first: bool) -> str:
        shape = self.situation.shape
        return "\n".join([*([] if shape.type_name == "str" else [describe_context(shape)]), self._task("Question")])

    def holds_back(self, actions: Sequence[REPLAction], turns_left: int) -> bool:
        return False

    def feedback(self, turn: Turn) -> str:
        outcome = excerpt(self._outcome(turn), _SHOWN_TO_TRAINED_MODELS)
        return outcome + ("" if turn.turns_left else f"\n\n{_OUT_OF_TURNS}")

    def _hint(self, reply: Reply) -> str:
        return ""


BRIEFINGS = {"full": Briefing, "compact": CompactBriefing, "bare": BareBriefing}


def briefing_for(situation: Situation, model: Model | None) -> Briefing:
    """Choose the briefing of the user's system prompt, or the one that the model declares or that suits its size."""
    if (prompt := situation.options.system_prompt) is not None or model is None:
        return BRIEFINGS[prompts.BRIEFING_OF_PROMPT.get(prompts.current_wording(prompt or ""), "full")](situation)
    name = model.client.briefing or ("compact" if model.client.small else "full")
    if name not in BRIEFINGS:
        raise ConfigError(
            f"{model.label} declares the briefing {excerpt(name, 80)!r}. Set rlmenv_briefing in its config.json "
            f"to one of {', '.join(BRIEFINGS)}, or remove it."
        )
    return BRIEFINGS[name](situation)


def _left(turns: int, left: Sequence[str]) -> str:
    return f"[Left: {', '.join([f'{turns} turns', *left])}.]"
