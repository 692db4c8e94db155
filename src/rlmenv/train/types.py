"""The terms of training, which every sampler and every trainer's adapter shares.

A `TokenSampler` turns a prompt's ids into a `Sample`. Playing a task with one gives a `Rollout`, which holds a
`TokenSequence` for each conversation that the policy took part in: the root's, each child's and each sub-call's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeAlias

from rlmenv.llm.request_options import Share, ShareOrZero
from rlmenv.options import Amount, AmountOrZero, Checked, CountOrZero
from rlmenv.train.outcomes import Outcome
from rlmenv.types import Usage

Kind: TypeAlias = Literal["root", "child", "subcall"]
KINDS: tuple[Kind, ...] = ("root", "child", "subcall")


@dataclass(frozen=True)
class Sample:
    """One reply, as the ids that were sampled.

    Attributes:
        ids: Every sampled id, with the end token or the ids of a stop string if one of those ended the reply.
        logprobs: Each id's log-probability at the sampling temperature.
        truncated: Whether the token limit or the window ended the reply.
    """

    ids: list[int]
    logprobs: list[float]
    truncated: bool = False


@dataclass(frozen=True)
class Sampling(Checked):
    """The settings that shape a sampler's distribution, under vLLM's names."""

    temperature: AmountOrZero
    top_p: Share
    top_k: CountOrZero
    min_p: ShareOrZero
    repetition_penalty: Amount


class TokenSampler(Protocol):
    """The policy, as an engine that continues token ids. Many calls may be in flight at once.

    A sampler raises `ContextWindowError` for a prompt that is too long, which is the policy's doing. Any other failure
    is an outage. It may have a `window` attribute, with the tokens that a prompt and its reply share.
    """

    async def sample(self, prompt_ids: list[int], *, max_tokens: int, stop: Sequence[str]) -> Sample:
        """Sample up to `max_tokens` ids. The reply ends at the model's end token, or after any text in `stop`."""


@dataclass(frozen=True)
class TokenSequence:
    """Calls of the policy whose ids continue one another, as one row to train on.

    Attributes:
        kind: Whose calls they are.
        run_id: The id of the run or the sub-call, as in a trace. A run whose history was rewritten has several rows.
        depth: 0 for the root. A child or a sub-call is one deeper than the run that asked for it.
        ids: The first prompt, then each reply and whatever came between two replies.
        mask: For each id, 1 if it was sampled and 0 if it was not.
        logprobs: For each id, its log-probability when it was sampled, or 0.0.
        weight: What the rollout's advantage is multiplied by, at each sampled id. It is 0 for a kind that is not
            trained.
    """

    kind: Kind
    run_id: str
    depth: int
    ids: list[int]
    mask: list[int]
    logprobs: list[float]
    weight: float = 1.0


@dataclass(frozen=True)
class Rollout:
    """One episode that the policy played.

    Attributes:
        sequences: The root's come first. If the episode has no reward, all of them have a weight of 0.
        outcome: The reward, with the rubric's components.
        usage: The calls and tokens of the whole tree.
        error: The failure that left the episode with no reward, if one did.
    """

    sequences: list[TokenSequence]
    outcome: Outcome
    usage: Usage = field(default_factory=Usage)
    error: Exception | None = None

    @property
    def reward(self) -> float | None:
        """The episode's reward. It is `None` after an outage, and such a rollout must be left out of its group."""
        return self.outcome.reward
