"""A judge fills in a prompt template, asks a model, and scores the step with the model's verdict."""

import contextlib
import functools
import hashlib
import logging
import re
import reprlib
import threading
import warnings
import weakref
from string import Formatter
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from cachetools import LRUCache
from pydantic import Field, PlainValidator

from rlmenv.concurrency import Limiter, call_user
from rlmenv.errors import ConfigError, describe
from rlmenv.llm.model_strings import load_model
from rlmenv.options import Count, CountOrZero, check
from rlmenv.rubrics.answers import final_answer
from rlmenv.rubrics.base import Rubric
from rlmenv.rubrics.outcomes import without_expected
from rlmenv.rubrics.score import Marked, ScoreStatus, failed, is_failed, to_finite
from rlmenv.rubrics.settings import Finite, Flag, Positive, Text
from rlmenv.rubrics.user_code import invoke
from rlmenv.rubrics.verdicts import read_verdict

logger = logging.getLogger(__name__)

_DEFAULT_CACHE_SIZE = 4096
_EXCERPT_LENGTH = 200
_FIRST_NUMBER = r"(-?\d+(?:\.\d+)?)"  # Only for subclasses that read `_score_pattern`, as in OpenEnv.

_PLACEHOLDER_NAMES = ("action", "observation", "answer", "expected")

_PATH = r"(?:\.\w+|\[[^\]{}]+\])*"
_FIELD = re.compile(rf"({'|'.join(_PLACEHOLDER_NAMES)}){_PATH}")
_PLACEHOLDER = re.compile(rf"\{{{_FIELD.pattern}(?:![rsa])?(?::[^\s{{}}]*)?\}}")
_ANY_NAME = re.compile(r"(?<![\w{}])\{([A-Za-z_][\w.]*)\}")


def _pattern_or_none(value: Any) -> Any:
    try:
        re.compile(value or "")
    except (re.error, TypeError) as problem:
        raise ValueError(problem) from None
    return value or None


_ScorePattern: TypeAlias = Annotated[Any, PlainValidator(_pattern_or_none), Field(description="a regular expression")]
_ErrorPolicy: TypeAlias = Annotated[Literal["raise", "default"], Field(description='"raise" or "default"')]


class LLMJudge(Rubric):
    """This rubric asks a model to grade a step.

    Args:
        prompt_template: Text with `{action}`, `{observation}`, `{answer}` or `{expected}`, or a part such as
            `{action.code}`. With `{expected}` in it, the judge is skipped when there is no expected answer.
        client: An `LLMClient`, any object with `complete(prompt)`, or a model string such as `"openai:NAME"`.
        score_pattern: A regular expression whose first group is the verdict, in place of the built-in reader.
        default_score: The value, marked failed, of a reply with no readable verdict.
        normalize: Clamp to [0, 1] after scaling.
        scale: Full marks in the prompt: 10 for a prompt that asks for 0 to 10.
        on_error: If the model call fails, `"raise"`, or give `default_score` marked failed (`"default"`).
        max_concurrency: The most calls in flight, for this judge and all its clones together.
        cache: Reuse the verdict on an identical prompt: `True`, or how many to keep.
    """

    shared_attributes = ("_client", "_limiter", "_cache")
    _rubric_settings: ClassVar = {
        "prompt_template": Text,
        "score_pattern": _ScorePattern,
        "default_score": Finite,
        "normalize": Flag,
        "scale": Positive,
        "on_error": _ErrorPolicy,
    }
    _expected: Any = None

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
    ) -> None:
        self.prompt_template = prompt_template
        self.score_pattern = score_pattern
        self.default_score = default_score
        self.normalize = normalize
        self.scale = scale
        self.on_error = on_error
        cache_size = _DEFAULT_CACHE_SIZE if cache is True else cache or 0
        check(f"{self._rubric_label}: max_concurrency", max_concurrency, Count)
        check(f"{self._rubric_label}: cache", cache_size, CountOrZero)
        self._client = load_model(client) if isinstance(client, str) else client
        if not callable(getattr(self._client, "complete", None)):
            raise ConfigError(
                f'{self._rubric_label}: client must be an LLMClient or a string such as "openai:NAME", '
                f"not {reprlib.repr(client)}."
            )
        self._limiter = Limiter(max_concurrency)
        self._cache = _ReplyCache(cache_size) if cache_size else None

    async def forward(self, action: Any, observation: Any) -> float:
        if self._expected is None and "expected" in _placeholders(self.prompt_template):
            return without_expected(self)
        prompt = await invoke(self._render_prompt, action, observation, inline=self._is_builtin())
        if self._cache is None:
            return (await self._judge(prompt, None))[0]
        key = hashlib.sha256(prompt.encode(errors="surrogatepass")).digest()
        async with self._cache.turn(key):
            score, reply = await self._judge(prompt, self._cache.get(key))
            if not is_failed(score):
                self._cache.put(key, reply)
        return score

    async def _judge(self, prompt: str, reply: str | None) -> tuple[float, str]:
        """The score, and the reply that it was read from. Asks the model unless `reply` is given."""
        if reply is None:
            try:
                async with self._limiter:
                    reply = await call_user(self._client.complete, prompt) or ""
            except Exception as error:
                if self.on_error == "raise":
                    raise
                return self._fall_back(f"the model call failed: {describe(error)}"), ""
        return await invoke(self._parse_score, reply, inline=self._is_builtin()), reply

    def _render_prompt(self, action: Any, observation: Any) -> str:
        """The prompt for one step. Override it to build your own."""
        template = self.prompt_template
        if unknown := _unknown_placeholders(template):
            known = ", ".join(_PLACEHOLDER_NAMES)
            problem = f"{self._rubric_label} cannot fill in {{{unknown[0]}}}. It knows: {known}."
            if not _placeholders(template):
                raise ConfigError(f"{problem} The judge would see nothing of the step.")
            warnings.warn(f"{problem} It is sent as it stands.", stacklevel=1)
        answer = final_answer(observation) if "answer" in _placeholders(template) else None
        answer = "" if answer is None else answer
        return _render(template, action=action, observation=observation, answer=answer, expected=self._expected)

    def _parse_score(self, response: str) -> float:
        """The score in a reply. Override it to read your own format."""
        share = read_verdict(response, self.scale) if self.score_pattern is None else self._match(response)
        if share is None:
            return self._fall_back(f"no readable verdict in {_excerpt(response)}")
        if not self.normalize or 0 <= share <= 1:
            return share
        reason = f"the verdict in {_excerpt(response)} is beyond scale={self.scale:g}, so it was clamped"
        logger.warning("%s: %s.", self._rubric_label, reason)
        warnings.warn(
            f"{self._rubric_label} clamped a verdict beyond scale={self.scale:g}. If the prompt asks for 0 to 10, pass "
            "scale=10.",
            stacklevel=1,
        )
        return Marked(min(1.0, max(0.0, share)), ScoreStatus.SCORED, reason)

    @property
    def _score_pattern(self) -> re.Pattern[str]:
        return re.compile(self.score_pattern or _FIRST_NUMBER)

    def _match(self, response: str) -> float | None:
        if match := self._score_pattern.search(response):
            with contextlib.suppress(ValueError):
                return to_finite(float(next(filter(None, match.groups()), match[0])) / self.scale)
        return None

    def _fall_back(self, reason: str) -> float:
        logger.warning("%s gives its default_score of %g: %s", self._rubric_label, self.default_score, reason)
        return failed(reason, self.default_score)

    def set_expected(self, expected: Any) -> None:
        self._expected = expected

    def reset(self) -> None:
        self._expected = None


class _ReplyCache:
    """The latest replies by prompt, shared by a judge's clones on any thread."""

    def __init__(self, size: int) -> None:
        self._replies: LRUCache[bytes, str] = LRUCache(size)
        self._turns: weakref.WeakValueDictionary[bytes, Limiter] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    def turn(self, key: bytes) -> Limiter:
        """Held while asking, so that a group of equal rollouts makes one call and gets one verdict."""
        with self._lock:
            return self._turns.setdefault(key, Limiter(1))

    def get(self, key: bytes) -> str | None:
        with self._lock:
            return self._replies.get(key)

    def put(self, key: bytes, reply: str) -> None:
        with self._lock:
            self._replies[key] = reply

    def __reduce__(self) -> tuple[type["_ReplyCache"], tuple[float]]:
        return _ReplyCache, (self._replies.maxsize,)  # A lock cannot be pickled, so a copy starts empty.


@functools.lru_cache(maxsize=256)
def _format_fields(template: str) -> frozenset[str] | None:
    """The names used, if `str.format` can fill `template`. `None` if it holds other braces."""
    try:
        fields = [_FIELD.fullmatch(field) for _, field, _, _ in Formatter().parse(template) if field is not None]
    except ValueError:
        return None
    return frozenset(field[1] for field in fields if field) if all(fields) else None


def _placeholders(template: str) -> frozenset[str]:
    fields = _format_fields(template)
    return frozenset(_PLACEHOLDER.findall(template)) if fields is None else fields


def _unknown_placeholders(template: str) -> list[str]:
    """What looks like a placeholder, but will reach the judge as it is."""
    return [name for name in _ANY_NAME.findall(template) if not _FIELD.fullmatch(name)]


def _render(template: str, **values: Any) -> str:
    """Only known placeholders are filled in, and only once, so all other braces are harmless."""
    if _format_fields(template) is not None:  # As in OpenEnv, where `{{` stands for one brace.
        return template.format(**values)
    return _PLACEHOLDER.sub(lambda placeholder: placeholder[0].format(**values), template)


def _excerpt(reply: str) -> str:
    return repr(reply if len(reply) <= _EXCERPT_LENGTH else f"...{reply[-_EXCERPT_LENGTH:]}")
