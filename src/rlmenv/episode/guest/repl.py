"""This module is the sandbox extension that turns a bare worker into an RLM's REPL, and its helpers."""

import builtins
from collections.abc import Callable, Iterable
from typing import Any

from rlmenv.episode.guest import labelling, passages
from rlmenv.episode.guest.answers import MAX_ANSWER_CHARACTERS, Answers, PrintedMarkers
from rlmenv.episode.guest.values import texts_in, to_json, to_schema
from rlmenv.errors import SubcallError

HELPER_NAMES = (
    "FINAL",
    "FINAL_VAR",
    "SHOW_VARS",
    "find_passages",
    "llm_query",
    "llm_query_batched",
    "llm_batch",
    "rlm_query",
    "rlm_query_batched",
)
RESERVED_NAMES = ("context", "answer", *HELPER_NAMES)

_SIZED = (str, bytes, list, tuple, set, frozenset, dict)


class Repl:
    """This extension puts the helpers in the namespace, keeps them there, and reports each cell's answer."""

    def __init__(self, namespace: dict[str, Any], call_host: Callable[[Any], Any], settings: dict[str, Any]) -> None:
        self._namespace = namespace
        self._answers = Answers(namespace, RESERVED_NAMES)
        self._host = host = HostCalls(call_host)
        self._printed = PrintedMarkers(self._is_data, MAX_ANSWER_CHARACTERS)
        self.on_stdout = self._printed.on_stdout
        self._fixed: dict[str, Any] = {
            "context": namespace["context"],
            "FINAL": self._answers.FINAL,
            "FINAL_VAR": self._answers.FINAL_VAR,
            "SHOW_VARS": self.SHOW_VARS,
            "find_passages": self.find_passages,
            "llm_query": host.llm_query,
            "llm_query_batched": host.llm_query_batched,
            "llm_batch": host.llm_query_batched,
            "rlm_query": host.rlm_query,
            "rlm_query_batched": host.rlm_query_batched,
            **{name: host.tool(name, description) for name, description in settings["tools"].items()},
        }
        namespace.update(self._fixed, answer={"content": "", "ready": False})
        # As a built-in, it gives way to a program's own variable or tool of that name.
        vars(builtins)["classify"] = labelling.Labeller(host.llm_query_batched).classify

    def before_cell(self, code: str, filename: str, payload: dict[str, Any] | None) -> None:
        self._answers.clear()
        self._printed.clear()
        self._printed.read_code(code, filename)
        if payload:
            self._answers.typed = payload.get("typed", self._answers.typed)
            self._namespace.update(payload.get("variables", {}))
            if payload.get("new_question"):
                self._answers.begin_question()

    def after_cell(self) -> dict[str, Any]:
        report: dict[str, Any] = {}
        try:
            report["answer"] = self._answers.collect(self._printed.first())
        except Exception as error:
            report["error"] = f"{type(error).__name__}: {error}"
        namespace = self._namespace
        if rebound := [name for name, value in self._fixed.items() if namespace.get(name, self) is not value]:
            namespace.update(self._fixed)
            report["restored"] = rebound
        return report

    def SHOW_VARS(self) -> str:
        """List the variables made so far, with their types and sizes."""
        lines = [
            f"{name}: {type(value).__name__}" + (f" of length {len(value):,}" if type(value) in _SIZED else "")
            for name, value in list(self._namespace.items())
            if not name.startswith("_") and (name == "context" or name not in self._fixed)
        ]
        return "\n".join(lines)

    def find_passages(self, query: str, top_k: int = 3, size: int = 300, *, source: Any = None) -> list[str]:
        """Return the passages of `context`, or of `source`, that best match the words of `query`, best first."""
        return passages.find_passages(self._fixed["context"] if source is None else source, query, top_k, size)

    def _is_data(self, marker: str) -> bool:
        sources = [self._fixed["context"], self._host.marked_replies]
        return any(marker in text for _, text in texts_in(sources))


class HostCalls:
    """These are the helpers that send a request to the host: sub-calls and tools. Any thread may call them."""

    def __init__(self, call_host: Callable[[Any], Any]) -> None:
        self._call_host = call_host
        self.marked_replies: list[str] = []
        """The replies that hold the word FINAL, so that printing one is not taken for an answer."""

    def llm_query(self, prompt: str, model: str | None = None, *, output_type: Any = None) -> Any:
        """Send `prompt` to a language model, which sees nothing else, and return its reply as text or `output_type`."""
        return self._query([prompt], model, None, output_type, recursive=False, batched=False)[0]

    def llm_query_batched(
        self, prompts: Iterable[str], model: str | None = None, *, output_type: Any = None
    ) -> list[Any]:
        """Call `llm_query` for many prompts at once. The replies keep their order."""
        return self._query(_as_list("prompts", prompts), model, None, output_type, recursive=False, batched=True)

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

    def tool(self, name: str, description: str) -> Callable[..., Any]:
        """Make the REPL's stand-in for a function that runs on the host."""

        def call(*args: Any, **kwargs: Any) -> Any:
            return self._request({"op": "tool", "name": name, "args": to_json(args), "kwargs": to_json(kwargs)})

        call.__name__ = call.__qualname__ = name
        call.__doc__ = description
        return call

    def _query(
        self,
        prompts: list[str],
        model: str | None,
        contexts: list[Any] | None = None,
        output_type: Any = None,
        *,
        recursive: bool,
        batched: bool,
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
    return list(items)


def _rebuild_error(name: str, base: str, message: str) -> Exception:
    """Rebuild the host's exception under its own name, catchable as its nearest built-in ancestor."""
    kind = getattr(builtins, base)
    error: Exception = (kind if name == base else type(name, (kind,), {"__module__": "builtins"}))(message)
    return error
