"""What every judge shares: it asks its model, reports what that cost, and may keep the reply."""

import hashlib
import logging
import reprlib
import threading
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeAlias, TypeGuard, TypeVar

from cachetools import LRUCache
from pydantic import Field

from rlmenv.concurrency import Limiter, call_user, in_thread
from rlmenv.errors import ConfigError, describe
from rlmenv.llm.base import LLMClient, Reply, estimate_tokens
from rlmenv.llm.hosted import HostedClient
from rlmenv.llm.model_strings import load_model, service_of
from rlmenv.options import Count, CountOrZero, check
from rlmenv.rubrics.answers import evidence_of, field_of, final_answer
from rlmenv.rubrics.base import Rubric
from rlmenv.rubrics.judge_templates import Template
from rlmenv.rubrics.score import failed, is_failed
from rlmenv.rubrics.scoring import LONGEST_QUICK_TEXT, report_usage
from rlmenv.rubrics.tree import walk
from rlmenv.text import excerpt
from rlmenv.types import Message, Price, Usage

T = TypeVar("T")
Schema: TypeAlias = dict[str, Any]
ErrorPolicy: TypeAlias = Annotated[Literal["raise", "default"], Field(description='"raise" or "default"')]

logger = logging.getLogger("rlmenv.rubrics.judge")

_DEFAULT_CACHE_SIZE = 4096
_SHOWN_END = 200
_LONGEST_EVIDENCE = 8000  # So that a policy cannot overflow a judge's window by citing.
_LEAST_TOKENS_FOR_JSON = 128  # A client with less room was set up for a bare verdict.


class Judge(Rubric):
    """This is the base of the rubrics that ask a model. `LLMJudge` describes the options."""

    shared_attributes = ("_client", "_limiter", "_cache")
    default_score: float
    on_error: str
    _expected: Any = None
    _model_string: str | None = None
    _price: Price | None = None
    _is_structured = True

    def _set_up_client(
        self, client: Any, max_concurrency: int, cache: bool | int, price: Any, structured: bool
    ) -> None:
        label = self._rubric_label
        cache_size = _DEFAULT_CACHE_SIZE if cache is True else cache or 0
        check(f"{label}: max_concurrency", max_concurrency, Count)
        check(f"{label}: cache", cache_size, CountOrZero)
        check(f"{label}: structured", structured, bool)
        try:
            price = Price.of(price)
        except ConfigError as error:
            raise ConfigError(f"{label}: price is not valid. {error}") from None
        self._model_string = client if isinstance(client, str) else None
        self._client = load_model(client) if isinstance(client, str) else client
        if not callable(getattr(self._client, "complete", None)):
            raise ConfigError(
                f'{label}: client must be an LLMClient or a string such as "openai:NAME", not {reprlib.repr(client)}.'
            )
        self._limiter = Limiter(max_concurrency)
        self._cache = _ReplyCache(cache_size) if cache_size else None
        self._price, self._is_structured = price, structured

    def set_expected(self, expected: Any) -> None:
        self._expected = expected

    def reset(self) -> None:
        self._expected = None

    def _template_values(self, template: Template, action: Any, observation: Any) -> dict[str, Any]:
        answer = final_answer(observation)
        question = self.task_info.task_prompt
        if question is None and isinstance(metadata := field_of(observation, "metadata"), dict):
            question = metadata.get("task_prompt")
        evidence = evidence_of(observation) if "evidence" in template.names else []  # Others may use that key too.
        cited = "\n\n".join(f"[{each.place}] {each.quote}" for each in evidence)
        return {
            "action": action,
            "observation": observation,
            "answer": "" if answer is None else answer,
            "evidence": excerpt(cited, _LONGEST_EVIDENCE) or "(Nothing was cited.)",
            "expected": self._expected,
            "task_prompt": question or "",
            "task_metadata": self.task_info.metadata,
        }

    async def _score_prompt(
        self, prompt: str, schema: Schema | None, read: Callable[[Reply], Awaitable[float]]
    ) -> float:
        """Put `prompt` to the model, or find its reply in the cache, and give the score that `read` finds in that."""
        schema = schema if self._is_structured else None
        if self._cache is None:
            return (await self._ask_and_read(prompt, schema, read))[0]
        key = hashlib.sha256(f"{bool(schema)} {prompt}".encode(errors="surrogatepass")).digest()
        async with self._cache.turn(key):
            if (reply := self._cache.get(key)) is not None:
                return await read(reply)
            try:
                score, reply = await self._ask_and_read(prompt, schema, read)
            except Exception:
                self._cache.put(key, None)
                raise
            self._cache.put(key, None if is_failed(score) else reply)
        return score

    async def _ask_and_read(
        self, prompt: str, schema: Schema | None, read: Callable[[Reply], Awaitable[float]]
    ) -> tuple[float, Reply | None]:
        try:
            async with self._limiter:
                reply = await self._request_reply(prompt, schema)
        except Exception as error:
            if self._raises(error):
                raise
            return self._fall_back(f"the model call failed: {describe(error)}"), None
        if reply.truncated:
            problem = f"the reply was cut off, so raise the client's max_tokens: {end_of(reply.text)}"
            return self._fall_back(problem), None
        return await read(reply), reply

    def _raises(self, error: Exception) -> bool:
        return self.on_error == "raise"

    async def _request_reply(self, prompt: str, schema: Schema | None) -> Reply:
        client = self._client
        if not _answers_through_chat(client):
            text = await call_user(client.complete, prompt) or ""
            return self._paid(Reply(text, estimate_tokens(prompt), estimate_tokens(str(text))))
        messages: list[Message] = [{"role": "user", "content": prompt}]
        await client.prepare()  # The endpoint may list a price.
        if schema and _takes_schema(client):
            reply = self._paid(await client.chat_as_json(messages, schema))
            if not (reply.truncated and reply.text.lstrip().startswith("{")):
                return reply
            # The reasoning that the schema asks for did not fit. The reply that the prompt asks for may.
        return self._paid(await call_user(client.chat, messages))

    def _paid(self, reply: Reply) -> Reply:
        price = self._price or getattr(self._client, "price", None)
        billed = replace(reply, cost_usd=None) if self._price else reply  # The judge's own price comes first.
        cost = billed.cost_at(price if isinstance(price, Price) else None)
        report_usage(Usage(1, reply.input_tokens, reply.output_tokens, cost))
        return reply

    def _fall_back(self, reason: str) -> float:
        logger.warning("%s gives its default_score of %g: %s", self._rubric_label, self.default_score, reason)
        return failed(reason, self.default_score)


def judge_clients(rubric: Rubric) -> list[LLMClient]:
    """List the clients of the judges in `rubric`, apart from users' objects that only have `complete`."""
    clients = (getattr(part, "_client", None) for part in walk(rubric) if isinstance(part, Judge))
    return [client for client in clients if isinstance(client, LLMClient)]


def shape_judges(rubric: Rubric, **options: Any) -> int:
    """Load the model of each judge that was given a model string again, with `load_model`'s options. Count those."""
    named = [(part, part._model_string) for part in walk(rubric) if isinstance(part, Judge) and part._model_string]
    providers = sorted({service_of(spec.strip()) for _, spec in named})
    if len(providers) > 1 and (options.get("headers") or options.get("extra_body")):
        raise ConfigError(
            f"Headers and an extra body are for one provider, and the rubric's judges use {' and '.join(providers)}. "
            "Give each judge its own client in the rubric's code: load_model(NAME, headers=..., extra_body=...)."
        )
    for judge, spec in named:
        judge._client = load_model(spec, **options)
    return len(named)


def object_schema(**properties: Schema) -> Schema:
    """Make a JSON Schema of the kind that strict structured output needs: every field required, and no others."""
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


async def off_loop_if_long(texts: list[str], work: Callable[[], T]) -> T:
    """Do `work`, on a thread if it has so much of `texts` to read that other sessions would wait."""
    return await in_thread(work) if sum(map(len, texts)) > LONGEST_QUICK_TEXT else work()


def end_of(reply: str) -> str:
    """Give the end of a reply, for a message."""
    return repr(reply if len(reply) <= _SHOWN_END else f"...{reply[-_SHOWN_END:]}")


def _answers_through_chat(client: Any) -> bool:
    """`chat` tells of usage and of a reply that was cut off. It must not go around a user's own `complete`."""
    if not isinstance(client, LLMClient):
        return False
    for owner in (client, *type(client).__mro__):
        if "chat" in vars(owner) or "complete" in vars(owner):
            return "chat" in vars(owner) and owner is not LLMClient
    return False


def _takes_schema(client: LLMClient) -> TypeGuard[HostedClient]:
    is_ours = getattr(client.chat, "__func__", None) is HostedClient.chat
    return is_ours and (client.max_tokens or 0) >= _LEAST_TOKENS_FOR_JSON


class _ReplyCache:
    """The latest replies by prompt, shared by a judge's clones on any thread."""

    def __init__(self, size: int) -> None:
        self._replies: LRUCache[bytes, Reply] = LRUCache(size)
        self._turns: weakref.WeakValueDictionary[bytes, Limiter] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._last_call_failed = False

    def turn(self, key: bytes) -> Limiter:
        """Held while asking, so that a group of equal rollouts makes one call and gets one verdict."""
        with self._lock:
            return self._turns.setdefault(key, Limiter(1))

    def get(self, key: bytes) -> Reply | None:
        """After a failure there is no hit until the model has answered again.

        An episode tells an outage from a bad answer by having an honest one judged. A hit would hide the outage.
        """
        with self._lock:
            return None if self._last_call_failed else self._replies.get(key)

    def put(self, key: bytes, reply: Reply | None) -> None:
        """Keep `reply`, unless an earlier one is kept. `None` stands for a call that failed."""
        with self._lock:
            self._last_call_failed = reply is None
            if reply is not None:
                self._replies.setdefault(key, reply)

    def __reduce__(self) -> tuple[type["_ReplyCache"], tuple[float]]:
        return _ReplyCache, (self._replies.maxsize,)  # A lock cannot be pickled, so a copy starts empty.
