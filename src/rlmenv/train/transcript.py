"""The calls of one run or one sub-call as rows of token ids, of which only the model's own are learnt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlmenv.llm.generation import read_ids
from rlmenv.llm.messages import alternate
from rlmenv.train.chat_format import ChatFormat
from rlmenv.train.types import Kind, Sample, TokenSequence
from rlmenv.types import Message

_IGNORED = -100  # The label that transformers leaves out of the loss.


@dataclass(frozen=True)
class Transcript:
    """The calls of one conversation so far.

    Its next prompt continues the sampled ids, because encoding a reply's text again could give others, which the model
    never chose. That holds while the model is shown the conversation as it wrote it. If a thought was dropped or the
    history was compacted, the prompt is encoded afresh, and begins a new sequence.

    Attributes:
        keeps_all: Whether to continue the sampled ids even where the loop or the template would drop a thought.
        asked: The messages of the last call.
        written: The text of its reply, with any thinking.
    """

    format: ChatFormat
    kind: Kind = "root"
    run_id: str = ""
    depth: int = 0
    keeps_all: bool = False
    sequences: tuple[TokenSequence, ...] = ()
    asked: Sequence[Message] = ()
    written: str = ""

    def is_continued_by(self, messages: Sequence[Message]) -> bool:
        """Say whether `messages` are the last call's, with its reply and the feedback on that."""
        if not self.sequences or list(messages[:-2]) != list(self.asked):
            return False
        is_shown_whole = messages[-2]["content"] == self.written
        return self.keeps_all or (is_shown_whole and self.format.can_continue(self.sequences[-1].ids))

    def prompt_for(self, messages: Sequence[Message]) -> list[int]:
        """Give the ids that ask for the reply to `messages`."""
        if not self.is_continued_by(messages):
            return self.format.encode(alternate(messages))
        ids = self.sequences[-1].ids
        return ids + self.format.after_reply(ids, messages[-1])

    def after(self, messages: Sequence[Message], prompt: list[int], sample: Sample, text: str) -> "Transcript":
        """Give the transcript with one more call. It joins the last sequence only if that is a prefix of its prompt."""
        earlier, last = self.sequences, TokenSequence(self.kind, self.run_id, self.depth, [], [], [])
        if earlier and prompt[: len(earlier[-1].ids)] == earlier[-1].ids:
            earlier, last = earlier[:-1], earlier[-1]
        given = len(prompt) - len(last.ids)
        last = replace(
            last,
            ids=[*prompt, *sample.ids],
            mask=[*last.mask, *[0] * given, *[1] * len(sample.ids)],
            logprobs=[*last.logprobs, *[0.0] * given, *sample.logprobs],
        )
        return replace(self, sequences=(*earlier, last), asked=list(messages), written=text)

    def as_context(self) -> "Transcript":
        """Give a transcript that can go on from this one, and in which nothing so far counts as sampled."""
        rows = [replace(last, mask=[0] * len(last.ids), logprobs=[0.0] * len(last.ids)) for last in self.sequences[-1:]]
        return replace(self, sequences=tuple(rows))


def labelled_rows(chat: list[Message], format: ChatFormat, end_tokens: Sequence[int]) -> list[dict[str, list[int]]]:
    """Encode a conversation in the sequences that a rollout would have, with labels on the assistant's turns alone."""
    chat, transcript = alternate(chat), Transcript(format)
    for position, message in enumerate(chat):
        if message["role"] == "assistant":
            prompt, ids = transcript.prompt_for(chat[:position]), format.reply_ids(message["content"], end_tokens)
            text, _ = read_ids(format, prompt, ids, (), end_tokens)
            transcript = transcript.after(chat[:position], prompt, Sample(ids, [0.0] * len(ids)), text)
    return [
        {"input_ids": row.ids, "labels": [id if own else _IGNORED for id, own in zip(row.ids, row.mask, strict=True)]}
        for row in transcript.sequences
    ]
