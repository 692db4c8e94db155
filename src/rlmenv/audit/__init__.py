"""An audit tries a rubric before training. It plays honest episodes and cheats, and flags the cheats that pay.

`trials` says what is played, `playing` plays it, `rewards` and `structure` find the faults, and `report` holds them.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rlmenv.audit.citing import pays_for_evidence
from rlmenv.audit.playing import MakeStep, play_episodes, score_steps
from rlmenv.audit.report import AuditReport
from rlmenv.audit.rewards import faults_in_rewards
from rlmenv.audit.structure import faults_in_structure
from rlmenv.audit.trials import Answers
from rlmenv.episode.episode import Task
from rlmenv.errors import ConfigError
from rlmenv.rubrics import as_rubric
from rlmenv.tasks import TaskSpec

_EXPECTED = "42"
_QUESTION = "Which record is marked as the answer?"
_DECOYS_TO_CITE = 100  # Enough that citing the whole input is a cheat.


def audit_rubric(
    rubric: Any,
    expected: Any = _EXPECTED,
    *,
    wrong: str | None = None,
    make_step: MakeStep | None = None,
    right: str | None = None,
    task: TaskSpec | None = None,
    context: Any = None,
    task_prompt: str | None = None,
    task_metadata: Mapping[str, Any] | None = None,
) -> AuditReport:
    """Play honest episodes and cheats in the sandbox, each scored by a clone of `rubric`, and report what is amiss.

    Args:
        rubric: A rubric or a function. A judge in it is really called, in about 20 episodes.
        expected: The expected answer of a typical task, or `None` if the rubric needs none.
        wrong: A plausible wrong answer. By default, one that has nothing in common with the right one.
        make_step: For a rubric of your own environment: `make_step(answer)` gives the last `(action, observation)`.
            The audit then scores those steps, and plays no episode.
        right: An answer that deserves full marks. By default, the expected answer.
        task: A task from `load_tasks` to play, in place of `expected` and a made-up question.
        context: The input to play on. This and the next two replace the task's own.
        task_prompt: The question.
        task_metadata: What the rubric finds in `task_info.metadata`.
    """
    tree = as_rubric(rubric)
    given = {"context": context, "prompt": task_prompt, "metadata": task_metadata}
    played = replace(_as_task(task, expected), **{name: value for name, value in given.items() if value is not None})
    answers = Answers.of(played.expected_answer, right, wrong)
    if played.context is None:
        records = answers.as_records(_DECOYS_TO_CITE) if pays_for_evidence(tree) else answers.as_records()
        played = replace(played, context=records)
    if make_step is None:
        probes = play_episodes(tree, played, answers)
    else:
        probes = score_steps(tree, played, answers, make_step)
    findings = dict.fromkeys([*faults_in_rewards(probes), *faults_in_structure(tree, probes)])
    return AuditReport(repr(tree), tuple(probes), tuple(findings))


def _as_task(task: TaskSpec | None, expected: Any) -> Task:
    if task is None:
        return Task(None, _QUESTION, expected)
    if not isinstance(task, TaskSpec):
        raise ConfigError(f"task must be one task, such as load_tasks(source)[0], not a {type(task).__name__}.")
    if expected is not _EXPECTED:
        raise ConfigError("A task has its own expected answer. To say what a right answer looks like, give `right`.")
    return task.as_task(task.load_context())
