"""The wire formats in which inference servers take token ids, and give back ids with their log-probabilities."""

import json
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from rlmenv.llm.apis.base import as_count, as_object, as_objects, given, merged
from rlmenv.llm.http_errors import AttemptError, Cause
from rlmenv.train.types import Sample, Sampling

Engine: TypeAlias = Annotated[
    Literal["vllm", "sglang", "llamacpp"], Field(description='"vllm", "sglang" or "llamacpp"')
]
Post: TypeAlias = Callable[[str, dict[str, Any]], Awaitable[object]]
"""A function that posts a body to one of the server's routes, and gives the reply's JSON."""

# How many of the likeliest tokens llama.cpp is asked to list. The longer list is about 10 MB of JSON.
_SHORT_LIST = 1_000
_LONG_LIST = 100_000
# A grammar that reads nothing. llama.cpp parses each reply as a chat's, and its own grammar fails on a stray byte.
_NO_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})
# Like all of `Sampling`, these are sent every time, so that no server's default applies.
_NO_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0}


@dataclass(frozen=True)
class TokenRequest:
    """One call, before it is put into an engine's format. `is_adapter` says that `model` names a LoRA adapter."""

    prompt_ids: list[int]
    max_tokens: int
    stop: list[str]
    sampling: Sampling
    model: str | None = None
    is_adapter: bool = False
    extra: dict[str, Any] = field(default_factory=dict)


async def sample_vllm(post: Post, request: TokenRequest) -> Sample:
    """Sample through vLLM's `/v1/completions`, which is also what `trl vllm-serve` offers."""
    body = {
        **given(model=request.model),
        **vars(request.sampling),
        **_NO_PENALTIES,
        "prompt": request.prompt_ids,
        "max_tokens": request.max_tokens,
        "stop": request.stop,
        "logprobs": 0,  # The sampled token's, and no other's.
        "return_token_ids": True,
        "skip_special_tokens": False,  # Or a stop string that holds a special token would never match.
    }
    try:
        reply = as_object(await post("/v1/completions", merged(body, request.extra)))
    except AttemptError as failure:
        # vLLM lowers the limit to what the window leaves, and refuses its own 0 if the prompt fills the window.
        if failure.detail.startswith("max_tokens must be at least 1, got 0"):
            failure.cause = Cause.WINDOW
        raise
    choice = next(iter(as_objects(reply.get("choices"))), {})
    truncated = _is_truncated(choice.get("finish_reason"), stopped=("stop", "repetition"), cut="length")
    ids = _ids(choice.get("token_ids"), "Use a vLLM that knows `return_token_ids`, or name the right `engine`.")
    return _sample(ids, as_object(choice.get("logprobs")).get("token_logprobs"), truncated)


async def sample_sglang(post: Post, request: TokenRequest) -> Sample:
    """Sample through SGLang's `/generate`."""
    settings = {
        **vars(request.sampling),
        **_NO_PENALTIES,
        "top_k": request.sampling.top_k or -1,  # SGLang refuses 0.
        "max_new_tokens": request.max_tokens,
        "stop": request.stop,
        "skip_special_tokens": False,
    }
    body = {"input_ids": request.prompt_ids, "sampling_params": settings, "return_logprob": True}
    if request.is_adapter:
        body["lora_path"] = request.model
    reply = as_object(await post("/generate", merged(body, request.extra)))
    facts = as_object(reply.get("meta_info"))
    truncated = _is_truncated(as_object(facts.get("finish_reason")).get("type"), stopped=("stop",), cut="length")
    if 0 < as_count(facts.get("prompt_tokens")) < len(request.prompt_ids):  # As under --allow-auto-truncate.
        raise AttemptError(Cause.WINDOW, f"it read only {facts['prompt_tokens']} of {len(request.prompt_ids)} tokens")
    ids = _ids(reply.get("output_ids"), "Use an SGLang that returns `output_ids`, or name the right `engine`.")
    rows = facts.get("output_token_logprobs")  # Each is a log-probability, an id and a text.
    logprobs = [row[0] for row in rows if isinstance(row, list) and row] if isinstance(rows, list) else None
    return _sample(ids, logprobs, truncated)


async def sample_llamacpp(post: Post, request: TokenRequest) -> Sample:
    """Sample through llama.cpp's `/completion`.

    The server lists no probability for a token that ends inside a character, nor for the tokens of a stop string. Each
    of those costs one more request.
    """
    sampling = request.sampling
    body = {
        **given(model=request.model),
        "prompt": request.prompt_ids,
        "n_predict": request.max_tokens,
        "stop": request.stop,
        "preserved_tokens": request.stop,  # Or a stop string that is a special token would never match.
        "return_tokens": True,
        "chat_parser": _NO_PARSER,
        "n_probs": 1,
        "post_sampling_probs": sampling.temperature not in (0, 1),  # Otherwise they are the model's own.
        # Only these run, and in the other engines' order. By default the temperature comes after the filters.
        "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repetition_penalty,
        "repeat_last_n": len(request.prompt_ids) + request.max_tokens,
        **_NO_PENALTIES,
        "dynatemp_range": 0.0,
        "mirostat": 0,
        "seed": -1,  # A new one each time. Under the server's --seed, all rollouts of a task would be the same.
    }
    body = merged(body, request.extra)
    reply = as_object(await post("/completion", body))
    truncated = _is_truncated(reply.get("stop_type"), stopped=("eos", "word"), cut="limit")
    ids = _ids(reply.get("tokens"), "Use a llama-server that knows `return_tokens`, or name the right `engine`.")
    listed = _listed_logprobs(ids, as_objects(reply.get("completion_probabilities")))
    for place, token in enumerate(ids):
        if listed.get(place) is None:
            before = body | {"prompt": request.prompt_ids + ids[:place]}
            listed[place] = await _score_llamacpp(post, before, token, sampling.temperature or 1)
    return _sample(ids, [listed[place] for place in range(len(ids))], truncated)


SAMPLE: dict[Engine, Callable[[Post, TokenRequest], Awaitable[Sample]]] = {
    "vllm": sample_vllm,
    "sglang": sample_sglang,
    "llamacpp": sample_llamacpp,
}
"""Each engine's function, by the name under which it lists itself as its models' owner."""


def _listed_logprobs(ids: list[int], entries: list[dict[str, Any]]) -> dict[int, float | None]:
    """Give llama.cpp's entries by their places in `ids`, of which they skip some.

    Where an id repeats, an entry could belong to either place. So it counts only if matching from the start and
    matching from the end agree.
    """
    places, listed = range(len(ids)), [entry.get("id") for entry in entries]
    earliest = _match(ids, places, listed)
    latest = _match(ids, places[::-1], listed[::-1])[::-1]
    return {
        first: _logprob(entry)
        for entry, first, last in zip(entries, earliest, latest, strict=True)
        if first == last and first is not None
    }


def _match(ids: list[int], places: range, listed: list[Any]) -> list[int | None]:
    remaining = iter(places)
    return [next((place for place in remaining if ids[place] == token), None) for token in listed]


def _logprob(entry: dict[str, Any]) -> float | None:
    if _is_number(entry.get("prob")) and entry["prob"] > 0:
        return math.log(entry["prob"])
    return entry["logprob"] if _is_number(entry.get("logprob")) else None


async def _score_llamacpp(post: Post, body: dict[str, Any], token: int, temperature: float) -> float:
    """Give the log-probability of `token` after the prompt in `body`, from the model's list of its likeliest tokens."""
    # The list comes only with a token that is whole text, so one is forced. The bias does not show in the list.
    body = body | {"n_predict": 1, "stop": [], "post_sampling_probs": False, "logit_bias": [["a", 1e4]]}
    # A temperature above 1 gives real weight to the tokens that a short list leaves out.
    for length in (_LONG_LIST,) if temperature > 1 else (_SHORT_LIST, _LONG_LIST):
        reply = as_object(await post("/completion", body | {"n_probs": length}))
        step = next(iter(as_objects(reply.get("completion_probabilities"))), {})
        entries = as_objects(step.get("top_logprobs"))
        scaled = {each.get("id"): value / temperature for each in entries if (value := _logprob(each)) is not None}
        if token in scaled:
            return scaled[token] - (0 if temperature == 1 else _log_sum_exp(list(scaled.values())))
    advice = "Use a llama-server that knows `n_probs`, or a lower temperature."
    raise AttemptError(Cause.SETUP, f"it gives no log-probability for token {token}", advice=advice)


def _log_sum_exp(values: list[float]) -> float:
    largest = max(values)
    return largest + math.log(sum(math.exp(value - largest) for value in values))


def _is_truncated(reason: object, *, stopped: tuple[str, ...], cut: str) -> bool:
    """Read why a reply ended. One that the server broke off, as it may to load new weights, is asked for again."""
    if reason is None:
        advice = "Check the base URL, or name the right `engine`."
        raise AttemptError(Cause.SETUP, "its reply does not say why it ended", advice=advice)
    if reason not in (*stopped, cut):
        advice = "See in the server's log why it broke the request off."
        raise AttemptError(Cause.BUSY, f"it ended the reply with {reason!r}", advice=advice)
    return reason == cut


def _ids(ids: object, advice: str) -> list[int]:
    if not (isinstance(ids, list) and ids and all(isinstance(token, int) for token in ids)):
        raise AttemptError(Cause.SETUP, "its reply has no token ids", advice=advice)
    return ids


def _sample(ids: list[int], logprobs: object, truncated: bool) -> Sample:
    values = logprobs if isinstance(logprobs, list) else []
    numbers = [float(value) for value in values if _is_number(value)]
    if not len(ids) == len(values) == len(numbers):
        detail = f"its reply has {len(ids)} ids and {len(numbers)} log-probabilities"
        raise AttemptError(Cause.SETUP, detail, advice="Use a server that gives a finite one for each sampled id.")
    return Sample(ids, numbers, truncated)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
