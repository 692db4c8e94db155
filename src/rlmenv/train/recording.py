"""The client through which one episode calls the policy. It keeps the ids of every call in the episode's tree."""

import copy
import re
from collections.abc import Sequence
from dataclasses import replace

from rlmenv.errors import ContextWindowError, ModelError
from rlmenv.llm.base import LLMClient, Reply
from rlmenv.llm.reasoning import SampledReply
from rlmenv.rlm.calls import SENDING, ModelCall
from rlmenv.trace.events import Purpose, without_attempt
from rlmenv.train.policy import Policy
from rlmenv.train.transcript import Transcript
from rlmenv.train.types import Kind, TokenSequence
from rlmenv.types import Message

_LEVEL = re.compile(r"\.[sb]\d")  # In an id, each sub-call or call of a backend goes one level down.


class Recorder(LLMClient):
    """The model of one episode, at every depth."""

    def __init__(self, policy: Policy, max_tokens: int, depth: int = 0) -> None:
        super().__init__("local")
        self.model, self.price, self.small, self.briefing = policy.model, policy.price, policy.small, policy.briefing
        self.max_tokens: int = max_tokens
        self._policy, self._depth = policy, depth
        self._transcripts: dict[str, Transcript] = {}

    @property
    def sequences(self) -> list[TokenSequence]:
        """Every sequence that has a sampled id. A run's come before those of the calls that it made."""
        in_order = sorted(self._transcripts.items(), key=lambda item: [int(n) for n in re.findall(r"\d+", item[0])])
        return [sequence for _, transcript in in_order for sequence in transcript.sequences if any(sequence.mask)]

    def forget_samples(self) -> None:
        """Keep what was sampled so far only as the context of what follows."""
        self._transcripts = {id: each.as_context() for id, each in self._transcripts.items() if each.kind == "root"}

    def branch(self) -> "Recorder":
        """Give a copy that records on its own from here."""
        branch = copy.copy(self)
        branch._transcripts = dict(self._transcripts)
        return branch

    async def prepare(self) -> None:
        await self._policy.prepare()
        self.context_window = self._policy.context_window

    def count_tokens(self, messages: Sequence[Message]) -> int:
        return self._policy.count_tokens(messages)

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        model: str | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        if model is not None:  # As under `ask` with a local model. Another name would escape the stated window.
            raise ModelError(f"Only {self.model} is loaded, not {model!r}. Leave `model` out.")
        call = SENDING.get()
        transcript = self._transcript_of(call)
        prompt = transcript.prompt_for(messages)
        longest = min([max_tokens or self.max_tokens, *self._room_after(prompt, transcript, messages, call)])
        if longest < 1:
            raise ContextWindowError("The conversation has filled the model's window, or max_completion_length.")
        sample, text = await self._policy.sample(prompt, longest, stop)
        self._transcripts[transcript.run_id] = transcript.after(messages, prompt, sample, text)
        return SampledReply.of(text, prompt, sample.ids, sample.truncated)

    def _transcript_of(self, call: ModelCall) -> Transcript:
        kind: Kind = "subcall" if call.purpose is Purpose.SUBCALL else "root" if call.for_root else "child"
        id = without_attempt(call.id) if kind == "subcall" else call.parent
        depth = self._depth + len(_LEVEL.findall(id))
        return self._transcripts.get(id) or Transcript(self._policy.format, kind, id, depth)

    def _room_after(
        self, prompt: list[int], transcript: Transcript, messages: Sequence[Message], call: ModelCall
    ) -> list[int]:
        """Give each bound on the reply's length. The user may have stated a smaller window than the model's."""
        return [window - len(prompt) for window in (self._policy.context_window, call.model.window) if window]


class OneSequenceRecorder(Recorder):
    """The root model of an episode that must be one sequence, for a trainer that takes one row for each episode.

    Its replies keep their thinking. It states no window, since compaction would rewrite the ids being recorded.
    """

    def __init__(self, policy: Policy, max_tokens: int, depth: int, max_completion_length: int | None) -> None:
        super().__init__(policy, max_tokens, depth)
        self._max_completion_length = max_completion_length

    async def prepare(self) -> None:
        await self._policy.prepare()

    def _transcript_of(self, call: ModelCall) -> Transcript:
        return replace(super()._transcript_of(call), keeps_all=True)

    def _room_after(
        self, prompt: list[int], transcript: Transcript, messages: Sequence[Message], call: ModelCall
    ) -> list[int]:
        if transcript.sequences and not transcript.is_continued_by(messages):
            return [0]  # The loop has offered a shorter history, which is not the recorded one.
        bounds = super()._room_after(prompt, transcript, messages, call)
        if self._max_completion_length:
            mask = transcript.sequences[0].mask if transcript.sequences else []
            opening = mask.index(1) if 1 in mask else len(prompt)
            bounds.append(opening + self._max_completion_length - len(prompt))
        return bounds
