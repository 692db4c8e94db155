"""This module holds the REPL's helpers that send a request to the host."""

import builtins
from collections.abc import Callable, Iterable
from typing import Any

from rlmenv.episode.guest.labelling import LabelPrompts
from rlmenv.episode.guest.values import to_json, to_schema
from rlmenv.errors import SubcallError
from rlmenv.places import texts_in


class HostCalls:
    """These are the helpers that send a request to the host: sub-calls and tools. Any thread may call them."""

    def __init__(self, call_host: Callable[[Any], Any]) -> None:
        self._call_host = call_host
        self.marked_replies: list[str] = []
        """The replies that hold the word FINAL, so that printing one is not taken for an answer."""

    def llm_query(self, prompt: str, model: str | None = None, *, images: Any = None, output_type: Any = None) -> Any:
        """Send `prompt` to a language model, which sees nothing else, and return its reply as text or `output_type`.

        `images` lists pictures to show it: paths such as "a.png" or "a.pdf#page=2", bytes, PIL images or figures.
        """
        if images is not None:
            return self._query_with_images([prompt], model, [images], output_type, batched=False)[0]
        return self._query([prompt], model, None, output_type, recursive=False, batched=False)[0]

    def llm_query_batched(
        self, prompts: Iterable[str], model: str | None = None, *, images: Any = None, output_type: Any = None
    ) -> list[Any]:
        """Call `llm_query` for many prompts at once, each with its own entry of `images`. Replies keep their order."""
        prompts = _as_list("prompts", prompts)
        if images is not None:
            return self._query_with_images(prompts, model, _as_list("images", images), output_type, batched=True)
        return self._query(prompts, model, None, output_type, recursive=False, batched=True)

    def rlm_query(self, prompt: str, model: str | None = None, *, context: Any = None, output_type: Any = None) -> Any:
        """Hand the task `prompt` to a child with its own REPL, where `context` is its variable."""
        return self._query([prompt], model, [context], output_type, recursive=True, batched=False)[0]

    def rlm_query_batched(
        self,
        prompts: Iterable[str],
        model: str | None = None,
        *,
        contexts: Iterable[Any] | None = None,
        output_type: Any = None,
    ) -> list[Any]:
        """Call `rlm_query` for many tasks at once, each with its own entry of `contexts`."""
        prompts = _as_list("prompts", prompts)
        contexts = None if contexts is None else _as_list("contexts", contexts)
        if contexts is not None and len(contexts) != len(prompts):
            raise ValueError(f"Give one context for each prompt: there are {len(contexts)} for {len(prompts)}.")
        return self._query(prompts, model, contexts, output_type, recursive=True, batched=True)

    def cite(self, quote: str, source: str | None = None) -> str:
        """Record a passage of the input as evidence, and return its place. Raise `ValueError` if it is not there."""
        return str(self._request({"op": "cite", "quote": quote, "source": source}))

    def tool(self, name: str, description: str) -> Callable[..., Any]:
        """Make the REPL's stand-in for a function that runs on the host."""

        def call(*args: Any, **kwargs: Any) -> Any:
            return self._request({"op": "tool", "name": name, "args": to_json(args), "kwargs": to_json(kwargs)})

        call.__name__ = call.__qualname__ = name
        call.__doc__ = description
        return call

    def _query_with_images(
        self, prompts: list[str], model: str | None, images: list[Any], output_type: Any, *, batched: bool
    ) -> list[Any]:
        from rlmenv.episode.guest.images import encode_all, in_parts  # Most runs never pay for this import.

        if len(images) != len(prompts):
            raise ValueError(f"Give one list of images for each prompt: there are {len(images)} for {len(prompts)}.")
        encoded, replies = encode_all(images), []
        for part in in_parts(encoded):
            replies += self._query(
                prompts[part], model, None, output_type, recursive=False, batched=batched, images=encoded[part]
            )
        return replies

    def _query(
        self,
        prompts: list[str],
        model: str | None,
        contexts: list[Any] | None = None,
        output_type: Any = None,
        *,
        recursive: bool,
        batched: bool,
        images: list[list[str]] | None = None,
    ) -> list[Any]:
        for prompt in prompts:
            if not isinstance(prompt, str):
                raise TypeError(f"A prompt is a str, not a {type(prompt).__name__}. Build it with an f-string.")
        if model is not None and (not isinstance(model, str) or len(model) > 200 or "\n" in model or " " in model):
            raise TypeError("The second argument is a model's name. Put the text to read in the prompt itself.")
        outcomes = self._request(
            {
                "op": "query",
                "prompts": prompts,
                "model": model,
                "contexts": to_json(contexts),
                "output_schema": None if output_type is None else to_schema(output_type),
                "recursive": recursive,
                "batched": batched,
                "images": images or [],
                **(prompts.wanted if isinstance(prompts, LabelPrompts) else {}),
            }
        )
        return [SubcallError(outcome["error"]) if "error" in outcome else outcome["value"] for outcome in outcomes]

    def _request(self, request: dict[str, Any]) -> Any:
        reply = self._call_host(request)
        if "raise" in reply:
            raise _rebuild_error(**reply["raise"])
        self.marked_replies.extend(text for _, text in texts_in(reply["value"]) if "FINAL" in text)
        return reply["value"]


def _as_list(name: str, items: Iterable[Any]) -> list[Any]:
    if isinstance(items, str | dict):
        raise TypeError(f"{name} is a list with one entry for each call, not a {type(items).__name__}.")
    return items if isinstance(items, LabelPrompts) else list(items)


def _rebuild_error(name: str, base: str, message: str) -> Exception:
    """Rebuild the host's exception under its own name, catchable as its nearest built-in ancestor."""
    kind = getattr(builtins, base)
    error: Exception = (kind if name == base else type(name, (kind,), {"__module__": "builtins"}))(message)
    return error
