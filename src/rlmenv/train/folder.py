"""A training run's folder: the finished model at the top, and all that led to it under `run/`."""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from rlmenv.errors import ConfigError, InputError
from rlmenv.locks import try_lock

_FREE_TO_CHANGE = {"save_every", "report_to"}


class RunFolder:
    """Open for one process at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.run = path / "run"
        self._log = self.run / "log.jsonl"

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: Path, settings: dict[str, Any]) -> Iterator[Self]:
        """Begin a run, or take up the one that has these settings."""
        folder = cls(path)
        try:
            if path.exists() and not (folder.run / "lock").exists() and any(path.iterdir()):
                raise ConfigError(f"{path} is not empty, and is not a training run's folder. Choose another.")
            folder.run.mkdir(parents=True, exist_ok=True)
            lock = (folder.run / "lock").open("a")
        except OSError as error:
            raise ConfigError(f"{path} cannot be used as a folder ({error.strerror}). Choose another.") from None
        with lock:
            if not try_lock(lock):
                raise ConfigError(f"Another training run is using {path}. Wait for it, or stop it.")
            folder._adopt(json.loads(json.dumps(settings)))
            yield folder

    def _adopt(self, settings: dict[str, Any]) -> None:
        has_work = self._log.exists() or any(self.run.glob("tests/*/results.jsonl"))
        stored = self._read("settings.json") if has_work else {}
        changes = [
            f"{name} was {stored[name]!r} and is now {now!r}"
            for name, now in settings.items()
            if stored.get(name, now) != now and name not in _FREE_TO_CHANGE
        ]
        if changes:
            raise ConfigError(
                f"{self.path} holds a run with other settings: {'; '.join(changes)}. "
                "Restore those to resume, or choose another folder."
            )
        self.write("settings.json", json.dumps(settings, indent=2) + "\n")

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.run / name).read_bytes()))
        except (OSError, ValueError, TypeError):
            raise InputError(f"{self.run / name} is missing or damaged. Choose another folder.") from None

    def write(self, name: str, text: str) -> None:
        """Replace a file of `run/` whole, or not at all."""
        draft = self.run / f".{name}.part"
        draft.write_text(text, encoding="utf-8")
        draft.replace(self.run / name)

    def log_step(self, stage: str, step: int, metrics: dict[str, Any]) -> None:
        ends_cleanly = not self._log.exists() or self._log.read_bytes().endswith(b"\n")
        with self._log.open("a", encoding="utf-8") as file:
            file.write("\n" * (not ends_cleanly) + json.dumps({"stage": stage, "step": step, **metrics}) + "\n")

    def steps(self, stage: str) -> list[dict[str, Any]]:
        """The metrics of each step. One that a resume took again counts as it was the last time."""
        found = {}
        for line in self._log.read_bytes().splitlines() if self._log.exists() else ():
            with contextlib.suppress(ValueError):  # A line that a kill cut short.
                if (record := json.loads(line))["stage"] == stage:
                    found[record["step"]] = record
        return [found[step] for step in sorted(found)]

    def save_model(self, model: Any, tokenizer: Any, target: Path) -> None:
        """`config.json` arrives last, so a folder that has one has the whole model."""
        draft = self.run / ".model"
        shutil.rmtree(draft, ignore_errors=True)
        model.config.use_cache = True  # Trainers switch it off.
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        target.mkdir(exist_ok=True)
        for file in sorted(draft.iterdir(), key=lambda file: file.name == "config.json"):
            file.replace(target / file.name)
        draft.rmdir()


def has_model(path: Path) -> bool:
    return (path / "config.json").exists()
