"""A cost penalty makes a cheap right answer worth more than an expensive one."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

from rlmenv.errors import ConfigError
from rlmenv.rubrics.answers import field_of
from rlmenv.rubrics.containers import Combinator, Rule
from rlmenv.rubrics.score import Marked, ScoreStatus
from rlmenv.rubrics.settings import Positive, Share


class CostPenalty(Combinator):
    """This rubric gives its child's score, less a share that grows with what the episode spent on models.

    Only a last step that scores above 0 is charged. Subtracting the cost from every episode would rank failures by how
    soon they end, and so teach a policy to give up.

    Args:
        rubric: The reward to charge the cost against.
        tokens: The input and output tokens at which the penalty is full.
        calls: The model calls at which it is full.
        cost_usd: The dollars at which it is full. Of several limits, the one that is most used up counts.
        max_penalty: The share of the score that a full penalty takes.
    """

    _rubric_settings: ClassVar = {
        "tokens": Positive | None,
        "calls": Positive | None,
        "cost_usd": Positive | None,
        "max_penalty": Share,
    }

    def __init__(
        self,
        rubric: Any,
        *,
        tokens: float | None = None,
        calls: float | None = None,
        cost_usd: float | None = None,
        max_penalty: float = 0.1,
    ) -> None:
        if tokens is None and calls is None and cost_usd is None:
            raise ConfigError(
                f"{self._rubric_label} needs the spend at which its penalty is full: tokens=, calls= or cost_usd=."
            )
        self.rubric = self._as_child(rubric)
        self.tokens = tokens
        self.calls = calls
        self.cost_usd = cost_usd
        self.max_penalty = max_penalty

    def _rule(self, observation: Any) -> Rule:
        [score] = yield (self.rubric,)
        if score <= 0 or not field_of(observation, "done"):  # A skip is 0.0 too, and is handed on.
            return score
        usage = (field_of(observation, "metadata") or {}).get("usage")
        if usage is None:
            warnings.warn(
                f'{self._rubric_label} charges nothing, because the observation has no metadata["usage"].', stacklevel=1
            )
            return score
        used = self._share_used(usage)
        return Marked(score * (1 - self.max_penalty * used), ScoreStatus.SCORED, f"{used:.0%} of the full penalty")

    def _share_used(self, usage: Mapping[str, Any]) -> float:
        dollars = usage.get("cost_usd")
        if dollars is None and self.cost_usd is not None:  # Otherwise calling a model with no price would be free.
            warnings.warn(
                f"{self._rubric_label} charges its full penalty, because a model has no known price. "
                "State price=(IN, OUT) and sub_price, or limit tokens= in place of cost_usd=.",
                stacklevel=1,
            )
            return 1.0
        tokens = usage.get("input_tokens", 0) + usage.get("output_tokens", 0)
        spends = [(tokens, self.tokens), (usage.get("calls", 0), self.calls), (dollars or 0.0, self.cost_usd)]
        return min(1.0, max((spent / limit for spent, limit in spends if limit is not None), default=0.0))
