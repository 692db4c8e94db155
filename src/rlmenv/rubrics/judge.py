"""`LLMJudge` fills in a prompt template, asks a model, and scores the step with the model's verdict."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial
from typing import Annotated, Any, ClassVar, TypeAlias

from pydantic import Field, PlainValidator

from rlmenv.llm.base import Reply
from rlmenv.rubrics.answers import field_of, final_answer
from rlmenv.rubrics.judge_base import ErrorPolicy, Judge, Schema, end_of, logger, object_schema, off_loop_if_long
from rlmenv.rubrics.judge_templates import Template, read_template
from rlmenv.rubrics.outcomes import without_expected
from rlmenv.rubrics.quotes import NO_QUOTES, Quotes, Verdict, as_written, verdict_at
from rlmenv.rubrics.score import Marked, ScoreStatus, to_finite
from rlmenv.rubrics.settings import Finite, Flag, Positive, Text
from rlmenv.rubrics.user_code import invoke
from rlmenv.rubrics.verdicts import read_verdict
from rlmenv.types import Price

_FIRST_NUMBER = r"(-?\d+(?:\.\d+)?)"  # Only for subclasses that read `_score_pattern`, as in OpenEnv.
_PLACEHOLDERS = ("action", "observation", "answer", "evidence", "expected", "task_prompt", "task_metadata")
_OTHER_SCALE = re.compile(r"(?<![\d.])(?:[2-9]|1\d)|%|percent|out of|stars", re.IGNORECASE)

# `_parse_score(response)` is for subclasses to override and call, so it can take no second argument.
_quotes: ContextVar[Quotes] = ContextVar("quotes", default=NO_QUOTES)


def _pattern_or_none(value: Any) -> Any:
    try:
        re.compile(value or "")
    except (re.error, TypeError) as problem:
        raise ValueError(problem) from None
    return value or None


_ScorePattern: TypeAlias = Annotated[Any, PlainValidator(_pattern_or_none), Field(description="a regular expression")]


class LLMJudge(Judge):
    """This rubric asks a model to grade a step. Nothing that the model quotes from the policy counts as its verdict.

    Args:
        prompt_template: Text with `{task_prompt}`, `{answer}`, `{evidence}`, `{expected}`, `{action}`, `{observation}`,
            or a part such as `{action.code}` or `{task_metadata[KEY]}`. With `{expected}` in it, the judge is skipped
            when there is no expected answer.
        client: An `LLMClient`, any object with `complete(prompt)`, or a model string such as `"openai:NAME"`.
        score_pattern: A regular expression whose first group is the verdict, in place of the built-in reader.
        default_score: The value, marked failed, of a reply that was cut off or has no readable verdict.
        normalize: Clamp to [0, 1] after scaling.
        scale: Full marks in the prompt: 10 for a prompt that asks for 0 to 10.
        on_error: If the model call fails, `"raise"`, or give `default_score` marked failed (`"default"`).
        max_concurrency: The most calls in flight, for this judge and all its clones together.
        cache: Reuse the verdict on an identical prompt: `True`, or how many to keep.
        price: Dollars per million input and output tokens, in place of the client's own price.
        structured: Ask a hosted model for its verdict as JSON, where the server can enforce that.
    """

    _rubric_settings: ClassVar = {
        "prompt_template": Text,
        "score_pattern": _ScorePattern,
        "default_score": Finite,
        "normalize": Flag,
        "scale": Positive,
        "on_error": ErrorPolicy,
    }

    def __init__(
        self,
        prompt_template: str,
        client: Any,
        *,
        score_pattern: str | None = None,
        default_score: float = 0.0,
        normalize: bool = True,
        scale: float = 1.0,
        on_error: str = "raise",
        max_concurrency: int = 16,
        cache: bool | int = False,
        price: Price | tuple[float, float] | None = None,
        structured: bool = True,
    ) -> None:
        self.prompt_template = prompt_template
        self.score_pattern = score_pattern
        self.default_score = default_score
        self.normalize = normalize
        self.scale = scale
        self.on_error = on_error
        self._set_up_client(client, max_concurrency, cache, price, structured)

    async def forward(self, action: Any, observation: Any) -> float:
        if self._expected is None and "expected" in self._parsed_template.names:
            return without_expected(self)
        prompt = await invoke(self._render_prompt, action, observation, inline=self._is_builtin())
        return await self._score_prompt(
            prompt, self._verdict_schema(), partial(self._score_reply, self._policy_texts(action, observation))
        )

    def _render_prompt(self, action: Any, observation: Any) -> str:
        """The prompt for one step. Override it to build your own."""
        template = self._parsed_template
        return template.render(self._rubric_label, self._template_values(template, action, observation))

    def _parse_score(self, response: str) -> float:
        """The score in a reply. Override it to read your own format."""
        quotes = _quotes.get()
        share = quotes.read(response, partial(self._read_share, quotes))
        if share is None:
            return self._fall_back(f"no readable verdict in {end_of(response)}")
        if not self.normalize or 0 <= share <= 1:
            return share
        reason = f"the verdict in {end_of(response)} is beyond scale={self.scale:g}, so it was clamped"
        logger.warning("%s: %s.", self._rubric_label, reason)
        warnings.warn(
            f"{self._rubric_label} clamped a verdict beyond scale={self.scale:g}. If the prompt asks for 0 to 10, pass "
            "scale=10.",
            stacklevel=1,
        )
        return Marked(min(1.0, max(0.0, share)), ScoreStatus.SCORED, reason)

    @property
    def _parsed_template(self) -> Template:
        return read_template(self.prompt_template, _PLACEHOLDERS)

    @property
    def _score_pattern(self) -> re.Pattern[str]:
        return re.compile(self.score_pattern or _FIRST_NUMBER)

    def _overrides(self, method: str) -> bool:
        return method in vars(self) or getattr(type(self), method) is not getattr(LLMJudge, method)

    def _verdict_schema(self) -> Schema | None:
        """The form of a structured verdict, unless the user reads one of their own or the scale is in doubt."""
        if self.score_pattern is not None or self._overrides("_parse_score"):
            return None
        # With no `scale`, a prompt may rely on "4/5" being read on its own scale. A bare 4 would lose that.
        if self.scale == 1 and (self._overrides("_render_prompt") or _OTHER_SCALE.search(self.prompt_template)):
            return None
        return object_schema(
            reasoning={"type": "string", "description": "Your reasons, in a few sentences."},
            score={"type": "number", "description": f"Your own verdict. Full marks are {self.scale:g}."},
        )

    def _policy_texts(self, action: Any, observation: Any) -> list[str]:
        """What the prompt shows of the policy's writing. A subclass's own prompt may show any of it."""
        if not self._overrides("_render_prompt"):
            return self._parsed_template.policy_texts(self._template_values(self._parsed_template, action, observation))
        result = field_of(observation, "result")
        parts = final_answer(observation), field_of(action, "code"), field_of(result, "stdout"), action, observation
        return [str(part) for part in parts if part is not None]

    async def _score_reply(self, shown: list[str], reply: Reply) -> float:
        text, quotes = reply.text, NO_QUOTES
        if isinstance(text, str):  # A user's own client may hand its own `_parse_score` anything.
            text = text if self._overrides("_parse_score") else as_written(reply, shown)
            quotes = await off_loop_if_long([text, *shown], partial(Quotes, text, shown))
            text = await off_loop_if_long([text, *shown], partial(quotes.without_whole_texts, text))
        token = _quotes.set(quotes)
        try:
            if self._is_builtin() and not self._overrides("_parse_score"):
                return await off_loop_if_long([str(text)], partial(self._parse_score, text))
            score: float = await invoke(self._parse_score, text)
            return score
        finally:
            _quotes.reset(token)

    def _read_share(self, quotes: Quotes, text: str) -> float | None:
        if self.score_pattern is None:
            return read_verdict(text, self.scale, quotes)
        return quotes.choose(text, self._matches(text))

    def _matches(self, text: str) -> Iterator[Verdict]:
        for match in self._score_pattern.finditer(text):
            share = None
            with contextlib.suppress(ValueError):
                share = to_finite(float(next(filter(None, match.groups()), match[0])) / self.scale)
            yield verdict_at(match, share)
