"""The three ways in which a cell gives its answer: a `FINAL` call, the `answer` dict, and a printed marker."""

import json
import threading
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
        self.typed = False

    def clear(self) -> None:
        self._called = None

    def FINAL(self, value: Any) -> str:
        """Give `value` as the final answer. The first call wins, and the cell runs on to its end."""
        answer = self._encode(value)
        with self._lock:
            self._called = self._called or answer
        return f"FINAL({answer['text']})"

    def FINAL_VAR(self, name: str) -> str:
        """Give the value of the variable called `name` as the final answer."""
        return self.FINAL(self._look_up(name))

    def collect(self, printed: Marker | None) -> dict[str, str] | None:
        """This cell's answer, if any. Raises if the cell tried to give one that cannot be read."""
        answer = self._namespace.get("answer")
        ready = isinstance(answer, dict) and bool(answer.get("ready"))
        if isinstance(answer, dict) and ready:
            answer["ready"] = False  # A refused answer, or the last question's, must not end the next cell.
        if self._called:
            return self._called
        if ready:
            return self._encode(answer)
        if printed:
            return self._encode(self._look_up(printed.value) if printed.names_variable else printed.value)
        return None

    def _look_up(self, name: object) -> Any:
        if not isinstance(name, str):
            raise TypeError(f"FINAL_VAR takes a variable's name in quotes. For a {type(name).__name__}, call FINAL.")
        name = name.strip().strip("\"'")
        if name not in self._namespace:
            raise NameError(f"FINAL_VAR: no variable is called {name[:80]!r}. Assign it first, or call FINAL(value).")
        return self._namespace[name]

    def _encode(self, value: Any) -> dict[str, str]:
        if isinstance(value, dict) and "ready" in value and id(value) == id(self._namespace.get("answer")):
            value = value.get("content", "")
        answer = {"text": str.__str__(str(value))}
        if len(answer["text"]) > MAX_ANSWER_CHARACTERS:
            raise ValueError(f"An answer may have {MAX_ANSWER_CHARACTERS:,} characters, not {len(answer['text']):,}.")
        if self.typed:
            answer["json"] = json.dumps(to_json(value))
        return answer
