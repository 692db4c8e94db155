"""The sandbox extension that turns a bare Python worker into an RLM's REPL."""

from collections.abc import Callable
from typing import Any

from rlmenv.episode.guest import passages
from rlmenv.episode.guest.answers import MAX_ANSWER_CHARACTERS, Answers
from rlmenv.episode.guest.calls import HostCalls
from rlmenv.episode.guest.printed import PrintedMarkers
from rlmenv.episode.guest.values import texts_in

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


class Repl:
    """Puts the helpers in the namespace, keeps them there, and reports each cell's answer to the host."""

    def __init__(self, namespace: dict[str, Any], call_host: Callable[[Any], Any], settings: dict[str, Any]) -> None:
        self._namespace = namespace
        self._answers = Answers(namespace)
        self._calls = calls = HostCalls(call_host)
        self._printed = PrintedMarkers(self._is_data, MAX_ANSWER_CHARACTERS)
        self.on_stdout = self._printed.on_stdout
        self._fixed: dict[str, Any] = {
            "context": namespace["context"],
            "FINAL": self._answers.FINAL,
            "FINAL_VAR": self._answers.FINAL_VAR,
            "SHOW_VARS": self.SHOW_VARS,
            "find_passages": self.find_passages,
            "llm_query": calls.llm_query,
            "llm_query_batched": calls.llm_query_batched,
            "llm_batch": calls.llm_query_batched,
            "rlm_query": calls.rlm_query,
            "rlm_query_batched": calls.rlm_query_batched,
            **{name: calls.tool(name, description) for name, description in settings["tools"].items()},
        }
        namespace.update(self._fixed, answer={"content": "", "ready": False})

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
        """The passages of `context`, or of `source`, that best match the words of `query`, best first."""
        return passages.find_passages(self._fixed["context"] if source is None else source, query, top_k, size)

    def _is_data(self, marker: str) -> bool:
        sources = [self._fixed["context"], self._calls.marked_replies]
        return any(marker in text for _, text in texts_in(sources))


_SIZED = (str, bytes, list, tuple, set, frozenset, dict)
