"""The three ways in which a cell gives its answer: a `FINAL` call, the `answer` dict, and a printed marker."""

import json
import threading
from types import FunctionType, ModuleType
from typing import Any

from rlmenv.episode.guest.markers import Marker
from rlmenv.episode.guest.values import to_json

MAX_ANSWER_CHARACTERS = 10_000_000


class Answers:
    """Collects at most one answer per cell. `typed` makes it carry JSON too, for the host to check."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._lock = threading.Lock()
        self._called: dict[str, str] | None = None
        self._stale_threads: list[threading.Thread] = []
        self.typed = False

    def begin_question(self) -> None:
        """Forget the last question's `answer` dict, and stop listening to the threads that it left running."""
        self._stale_threads = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
        if self._answer_dict() is not None:
            self._namespace["answer"] = {"content": "", "ready": False}

    def clear(self) -> None:
        self._called = None

    def FINAL(self, value: Any) -> str:
        """Give `value` as the final answer. The first call wins, and the cell runs on to its end."""
        answer = self._encode(value)
        with self._lock:
            if threading.current_thread() not in self._stale_threads:
                self._called = self._called or answer
        return f"FINAL({answer['text']})"

    def FINAL_VAR(self, name: str) -> str:
        """Give the value of the variable called `name` as the final answer."""
        return self.FINAL(self._look_up(name))

    def collect(self, printed: Marker | None) -> dict[str, str] | None:
        """This cell's answer, if any. Raises if the cell tried to give one that cannot be read."""
        answer = self._answer_dict() or {}
        if ready := bool(answer.get("ready")):
            answer["ready"] = False  # A refused answer, or the last question's, must not end the next cell.
        if self._called:
            return self._called
        if ready:
            if "content" not in answer:
                raise KeyError("answer['ready'] is set, but there is no answer['content'].")
            return self._encode(answer["content"])
        if printed:
            return self._encode(self._look_up(printed.value) if printed.names_variable else printed.value)
        return None

    def _look_up(self, name: object) -> Any:
        if not isinstance(name, str):
            raise TypeError(f"FINAL_VAR takes a variable's name in quotes. For a {type(name).__name__}, call FINAL.")
        name = name.strip().strip("\"'")
        if name not in self._namespace:
            raise NameError(f"FINAL_VAR: no variable is called {name[:80]!r}. Assign it first, or call FINAL(value).")
        value = self._namespace[name]
        if value is not None and value is self._answer_dict() and value.get("content") == "":
            raise ValueError("FINAL_VAR: answer['content'] is still empty. Call FINAL with the answer itself.")
        if isinstance(value, ModuleType | FunctionType):
            raise TypeError(
                f"FINAL_VAR: {name} is a {type(value).__name__}. For the word itself, call FINAL({name!r})."
            )
        return value

    def _answer_dict(self) -> Any:
        """`answer`, unless the code has taken that name for something else."""
        answer = self._namespace.get("answer")
        return answer if isinstance(answer, dict) and "ready" in answer else None

    def _encode(self, value: Any) -> dict[str, str]:
        if value is not None and value is self._answer_dict():
            value = value.get("content", value)
        answer = {"text": str.__str__(str(value))}
        if len(answer["text"]) > MAX_ANSWER_CHARACTERS:
            raise ValueError(f"An answer may have {MAX_ANSWER_CHARACTERS:,} characters, not {len(answer['text']):,}.")
        if self.typed:
            answer["json"] = json.dumps(to_json(value))
        return answer
