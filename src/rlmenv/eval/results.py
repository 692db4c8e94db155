"""An evaluation's results: the record of one episode, and the folder that stores them with their settings."""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from pathlib import Path
from typing import Any, ClassVar

from pydantic import TypeAdapter

from rlmenv import __version__
from rlmenv.errors import ConfigError, FailureKind, InputError
from rlmenv.llm.request_options import RequestOptions
from rlmenv.rlm.prompts import current_wording
from rlmenv.rubrics.fingerprint import Fingerprint, changed_parts
from rlmenv.run_folder import RunFolder
from rlmenv.types import StopReason, Usage

FORMAT, VERSION = "rlmenv-evaluation", 1
HEADER, RESULTS, SUMMARY, REPORT = "evaluation.json", "results.jsonl", "summary.json", "report.html"
SCORING_VERSION = 2  # Raise it when a built-in metric, or the rule for which episodes are scored, is corrected.

_FREE_TO_CHANGE = {"tasks", "max_batch_workers", "call_timeout_s", "failure_reward"}
_MOST_NAMED_PARTS = 4
_LEARNT_FROM_THE_SERVER = ("context_window", "price")  # A server may state them on one day and not on the next.
# A request option is stored only if it is set, so a folder that lacks one was run without it.
_UNLESS_STORED = dict.fromkeys(role + option.name for role in ("", "sub_") for option in fields(RequestOptions))


class Status(StrEnum):
    """A status says how an episode counts in the summary.

    Only `SCORED` has a reward. `UNSCORED` ran to an end that has none, as when its model stalled. `ERROR` met an
    outage.
    """

    SCORED = "scored"
    UNSCORED = "unscored"
    ERROR = "error"


@dataclass(frozen=True, slots=True, kw_only=True)
class EpisodeResult:
    """The result of one episode, which is one sample of one task under one method.

    Attributes:
        position: The task's place in its set, from 0.
        scores: The rubric's components that gave a value, by dotted name.
        context_size: The size that the task states, or else its context's characters.
        context_shown: For the plain method, how many characters of the context the model saw.
        usage: What the attempt that counts consumed. `wasted` is what the failed attempts did.
        duration_s: How long that attempt took. An error has no attempt that counts, so this and `usage` are 0.
        trace: The last attempt's trace, relative to the folder.
        failure: The kind of `error`.
        total_reward: The sum of all the steps' rewards. `reward` is the last step's.
        judge_usage: What the rubric's judges spent in all the attempts. It is no part of `usage` or `wasted`.
        forfeit: Why the rubric could not score the policy's last step, which therefore counted as a failure.
        task_digest: A hash of the task's question, answer and context, which tells apart two tasks with one id.
        metric: The task's own metric, if that scored the episode.
        scoring_version: The version of the built-in rules that scored the episode.
    """

    task_id: str
    position: int
    method: str
    sample: int
    status: Status
    stop_reason: StopReason
    reward: float | None = None
    scores: dict[str, float] = field(default_factory=dict)
    final_answer: str | None = None
    expected_answer: str | None = None
    error: str | None = None
    iterations: int = 0
    context_size: int = 0
    context_shown: int | None = None
    usage: Usage = field(default_factory=Usage)
    duration_s: float = 0.0
    failed_attempts: int = 0
    wasted: Usage = field(default_factory=Usage)
    trace: str | None = None
    failure: FailureKind | None = None
    total_reward: float | None = None
    judge_usage: Usage = field(default_factory=Usage)
    forfeit: str | None = None
    task_digest: str | None = None
    metric: str | None = None
    scoring_version: int = 1

    @property
    def key(self) -> tuple[int, str, int]:
        """The position, method and sample, which identify the episode within its evaluation."""
        return self.position, self.method, self.sample

    def to_dict(self) -> dict[str, Any]:
        """Return the result as JSON data."""
        data: dict[str, Any] = _ADAPTER.dump_python(self)
        return data


_ADAPTER = TypeAdapter(EpisodeResult)


class ResultsFolder(RunFolder[EpisodeResult]):
    """An evaluation's folder. Its log has a result for each episode, in the order in which they ended."""

    kind = "evaluation"
    lock_name = log_name = RESULTS
    digest_settings: ClassVar[Mapping[str, str]] = {
        "task_fingerprint": "the tasks differ",
        "task_metadata": "the tasks' metadata differs",
    }

    def adopt(
        self, settings: dict[str, Any], rubric: Fingerprint | None = None, former_tasks: str | None = None
    ) -> None:
        """Resume the stored results if they have these settings and this rubric, which is `None` for the tasks' own.

        If there are only errors, start again. `former_tasks` is the tasks' fingerprint in the first release.
        """
        is_new = not (self.path / HEADER).exists()
        header = {"settings": {}} if is_new else self._header()
        stored, stored_rubric = header["settings"], header.get("rubric_fingerprint")
        changes = []
        if isinstance(prompt := stored.get("system_prompt"), str) and prompt != settings.get("system_prompt"):
            stored["system_prompt"] = current_wording(prompt)
        is_first_release = not is_new and "task_metadata" not in stored
        if is_first_release and stored.get("task_fingerprint") != settings["task_fingerprint"]:
            if stored.get("task_fingerprint") != former_tasks:
                changes.append("the tasks differ, or an earlier release read them otherwise")
            stored["task_fingerprint"] = settings["task_fingerprint"]
        binding = _binding_settings(_UNLESS_STORED | stored, _UNLESS_STORED | settings)
        if stored_rubric and rubric:
            del binding["rubric"]  # The fingerprint says more.
            if parts := changed_parts(stored_rubric, rubric):
                changes.append(f"the rubric has changed ({name_parts(parts)}), so its old scores do not hold")
        changes += self._changes(_UNLESS_STORED | stored, binding)
        if changes and any(result.status is not Status.ERROR for result in self.records()):
            raise self._other_settings_error(changes)
        if is_new or changes:
            os.truncate(self._log, 0)  # It is also the lock, so it must stay the same file.
            header = {"format": FORMAT, "version": VERSION, "rlmenv": __version__, "created": time.time()}
            self._write_header(header | {"settings": settings, "rubric_fingerprint": rubric})
        elif settings.keys() - stored.keys() or (rubric and not stored_rubric):
            # What an earlier release did not record holds from now on.
            self._write_header(header | {"settings": settings | stored, "rubric_fingerprint": stored_rubric or rubric})
        self._mend_log()
        for stale in (SUMMARY, REPORT):
            (self.path / stale).unlink(missing_ok=True)

    def settings(self) -> dict[str, Any]:
        """Read the stored settings, or raise `InputError` if this release cannot open the folder."""
        return dict(self._header()["settings"])

    def rubric_fingerprint(self) -> Fingerprint | None:
        """Read the fingerprint of the rubric that was given. There is none for the tasks' own, or in an old folder."""
        return self._header().get("rubric_fingerprint")

    def exempt(self, parts: Sequence[str]) -> None:
        """Record that these parts of the rubric are counters or caches, whose values do not bind a resume."""
        header = self._header()
        stored = header["rubric_fingerprint"]
        if state := [name for name in parts if stored.get(name) is not None]:
            self._write_header(header | {"rubric_fingerprint": stored | dict.fromkeys(state)})

    def _write_header(self, header: Mapping[str, Any]) -> None:
        self.write(HEADER, json.dumps(header, indent=2) + "\n")

    def _header(self) -> dict[str, Any]:
        try:
            header: dict[str, Any] = json.loads((self.path / HEADER).read_bytes())
            if header["format"] != FORMAT:
                raise ValueError(header["format"])
            if (version := header["version"]) <= VERSION:
                return header | {"settings": dict(header["settings"])}
        except (OSError, ValueError, TypeError, KeyError):
            raise InputError(
                f"{self.path} is not an evaluation's folder: its {HEADER} is missing or damaged."
            ) from None
        raise InputError(f"{self.path} has version {version} of the results format. Upgrade rlmenv to open it.")

    def append(self, result: EpisodeResult) -> None:
        """Store a result."""
        self._append(json.dumps(result.to_dict(), separators=(",", ":")))

    def latest(self) -> Iterator[EpisodeResult]:
        """Read one result for each episode. An error counts only if no later try replaced it, and errors come last."""
        errors = {}
        for result in self.records():
            if result.status is Status.ERROR:
                errors[result.key] = result
            else:
                errors.pop(result.key, None)
                yield result
        yield from errors.values()

    def _refuse_foreign_files(self) -> None:
        if (self.path / HEADER).exists():
            return
        for name in (RESULTS, SUMMARY, REPORT):
            if (self.path / name).exists() and (self.path / name).stat().st_size:
                raise ConfigError(
                    f"{self.path} has a {name} but no {HEADER}, so it is not resumed. Choose another folder."
                )

    def _parse(self, line: bytes) -> EpisodeResult:
        result = _ADAPTER.validate_python(json.loads(line))  # This ignores fields that a later release added.
        if (result.reward is None) is (result.status is Status.SCORED):
            raise ValueError("A result has a reward if, and only if, it is scored.")
        return result

    def _on_damaged_line(self, number: int) -> None:
        raise InputError(
            f"Line {number} of {self._log} is damaged. Delete it, and its episode will run again."
        ) from None


def name_parts(parts: Sequence[str]) -> str:
    """Name the first few of a rubric's parts."""
    return ", ".join(parts[:_MOST_NAMED_PARTS]) + (" and more" if len(parts) > _MOST_NAMED_PARTS else "")


def _binding_settings(stored: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The settings among `given` that must equal the stored ones for a resume."""
    binding = {}
    for name, now in given.items():
        was, root = stored.get(name), name.removeprefix("sub_")
        is_unknown = name.endswith(_LEARNT_FROM_THE_SERVER) and None in (was, now)
        # With no sub-model of its own, a change of model is named once.
        follows_root = root != name and (stored.get(root), given.get(root)) == (was, now)
        if not (name in _FREE_TO_CHANGE or is_unknown or follows_root):
            binding[name] = now
    return binding


def read_results(folder: str | os.PathLike[str]) -> Iterator[EpisodeResult]:
    """Read the result of each episode in a folder, one at a time. The evaluation may still be running."""
    stored = ResultsFolder(Path(folder).expanduser())
    stored.settings()  # Refuses a folder that is not an evaluation's.
    return stored.latest()
