"""This module is the sandbox extension that turns a bare worker into an RLM's REPL, and its helpers."""

import builtins
import contextlib
import gc
import io
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from rlmenv.episode.guest import labelling, passages
from rlmenv.episode.guest.answers import MAX_ANSWER_CHARACTERS, Answers, PrintedMarkers
from rlmenv.episode.guest.calls import HostCalls
from rlmenv.episode.guest.lines import iter_lines
from rlmenv.episode.guest.objects import unpack_objects
from rlmenv.episode.guest.values import to_json
from rlmenv.places import texts_in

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
_BUFFERED = {id(kind) for kind in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)}  # A metaclass can hash.


class Repl:
    """This extension puts the helpers in the namespace, keeps them there, and reports each cell's answer."""

    def __init__(self, namespace: dict[str, Any], call_host: Callable[[Any], Any], settings: dict[str, Any]) -> None:
        self._namespace = namespace
        self._workspace = settings["workspace"]
        self._wanted: str | None = None
        self._find = passages.find_passages
        if self._workspace is not None:
            _enter_workspace(namespace, self._workspace)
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
        # As built-ins, these give way to a program's own variable or tool of the same name.
        classify = labelling.Labeller(host.llm_query_batched).classify
        vars(builtins).update(classify=classify, cite=host.cite, iter_lines=iter_lines)

    def before_cell(self, code: str, filename: str, payload: dict[str, Any] | None) -> None:
        self._answers.clear()
        self._printed.clear()
        self._printed.read_code(code, filename)
        self._wanted = payload.get("read") if payload else None
        if payload:
            self._answers.typed = payload.get("typed", self._answers.typed)
            self._namespace.update(payload.get("variables", {}))
            if payload.get("score_every_window"):
                self._find = partial(passages.find_passages, whole=True)
            if payload.get("new_question"):
                self._answers.begin_question()

    def after_cell(self) -> dict[str, Any]:
        report: dict[str, Any] = {}
        if self._workspace is not None:
            _flush_output()
        try:
            if self._wanted is not None:
                return {"value": to_json(self._namespace[self._wanted])}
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
            f"{name}: {_describe(value)}"
            for name, value in list(self._namespace.items())
            if not name.startswith("_") and (name == "context" or name not in self._fixed)
        ]
        return "\n".join(lines)

    def find_passages(self, query: str, top_k: int = 3, size: int = 300, *, source: Any = None) -> list[str]:
        """Return the passages of `context`, or of `source`, that best match the words of `query`, best first."""
        context, workspace = self._fixed["context"], self._workspace
        if workspace is None or not (source is None or source is context):  # Another text's lines are not the input's.
            return self._find(context if source is None else source, query, top_k, size)
        return self._find(context, query, top_k, size, name=workspace["name"], located=workspace["is_root"])

    def _is_data(self, marker: str) -> bool:
        sources = [self._fixed["context"], self._host.marked_replies]
        return any(marker in text for _, text in texts_in(sources))


def _describe(value: Any) -> str:
    kind = str if type(value) is passages.Passage else type(value)
    return kind.__name__ + (f" of length {len(value):,}" if kind in _SIZED else "")


def _flush_output() -> None:
    """A script's open files are flushed when it exits, and a REPL never does. Finding them reads the whole heap."""
    with contextlib.suppress(OSError, KeyError):
        if os.listdir(os.path.join(os.environ["HOME"], "output")):  # A cell may have left its working folder.
            for file in [each for each in gc.get_objects() if id(type(each)) in _BUFFERED]:
                with contextlib.suppress(Exception):
                    file.flush()


def _enter_workspace(namespace: dict[str, Any], workspace: dict[str, Any]) -> None:
    os.mkdir("output")
    if workspace["folder"] is not None:
        os.symlink(workspace["folder"], "input")
    if workspace["has_objects"]:
        namespace["context"] = unpack_objects(namespace["context"])
