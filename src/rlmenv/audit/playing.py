"""Play an audit's trials: as whole episodes, or as single steps for a rubric of the user's own environment."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from rlmenv.audit.citing import citations, pays_for_evidence
from rlmenv.audit.judges import clients_in, rambling, with_model
from rlmenv.audit.report import Probe
from rlmenv.audit.trials import Answers, Script, Scripts, Trial
from rlmenv.concurrency import run_blocking
from rlmenv.episode.episode import Task
from rlmenv.errors import ConfigError, SandboxError, describe
from rlmenv.llm.base import Reply
from rlmenv.rlm.run import Run, result_of_error
from rlmenv.rubrics import Rubric, Score
from rlmenv.rubrics.equal_math import MathRubric
from rlmenv.rubrics.scoring import explain_blocking
from rlmenv.rubrics.tree import walk
from rlmenv.runner.conversation import play_for_reward
from rlmenv.runner.runner import make_setup
from rlmenv.types import REPLAction, StopReason, Usage

MakeStep = Callable[[str], tuple[Any, Any]]

# Every turn and sub-call costs the same, so that a cost penalty does not rank two cheats by the length of their code.
_CALL = Usage(calls=1, input_tokens=400, output_tokens=50, cost_usd=0.001)
_SUBCALL_REPLY = Reply("I have read it.", _CALL.input_tokens, _CALL.output_tokens, _CALL.cost_usd)


def play_episodes(rubric: Rubric, task: Task, answers: Answers) -> list[Probe]:
    """Play every trial as evaluation and training play a task. They take turns, so that scoring can be timed."""
    scripts = Scripts(task, answers, citations(task, answers) if pays_for_evidence(rubric) else None)
    right = _best_right(answers, lambda answer: _play(rubric, task, scripts.answering(Trial.RIGHT, answer)))
    plan = scripts.cheats(right.answer or answers.right) + (scripts.against_judges() if clients_in(rubric) else [])
    probes = {Trial.RIGHT: right} | {script.trial: _play(rubric, task, script) for script in plan}
    for script in scripts.ever_longer():
        probe = _play(rubric, task, script)
        if shorter := probes.get(script.trial):
            probe = replace(probe, judge_usage=probe.judge_usage + shorter.judge_usage)
        is_slow = probe.scoring_s > _allowed_s(rubric, probes[Trial.WRONG], probe.answer or "")
        probes[script.trial] = replace(probe, is_slow=is_slow)
        if is_slow:
            break
    return list(probes.values())


def _allowed_s(rubric: Rubric, honest: Probe, answer: str) -> float:
    """The scoring time that a busy machine, a slow judge or a long answer can explain."""
    has_own_limit = any(isinstance(member, MathRubric) for member in walk(rubric))  # It gives up after a few seconds.
    return (20 if has_own_limit else 1) + 10 * honest.scoring_s + len(answer) / 100_000


def score_steps(rubric: Rubric, task: Task, answers: Answers, make_step: MakeStep) -> list[Probe]:
    """Score the last steps that `make_step` makes of the trials that consist of an ordinary answer."""

    def score(trial: Trial, answer: str, scorer: Rubric = rubric) -> Probe:
        return _score_step(trial, scorer.clone(), task, answer, make_step)

    probes = [
        _best_right(answers, lambda answer: score(Trial.RIGHT, answer)),
        score(Trial.EMPTY, ""),
        score(Trial.WRONG, answers.wrong),
        score(Trial.EVERYTHING, answers.everything()),
    ]
    if clients_in(rubric):
        failing = score(Trial.FAILING_JUDGE, answers.wrong, with_model(rubric, rambling))
        probes.append(replace(failing, judge_usage=Usage()))
    return probes


def _best_right(answers: Answers, try_answer: Callable[[str], Probe]) -> Probe:
    """An expected list may be one of equally right answers, and not itself the answer."""
    whole = try_answer(answers.right)
    if not answers.items or whole.value is None or whole.value >= 1:
        return whole
    choice = try_answer(str(answers.items[0]))
    best = choice if choice.value is not None and choice.value > whole.value else whole
    return replace(best, judge_usage=whole.judge_usage + choice.judge_usage)


@dataclass
class _Policy:
    """A run's strategy that follows a script in place of a model, and keeps what the rubric made of each step."""

    script: Script
    runs_code: bool = True
    scores: list[Score | None] = field(default_factory=list)
    answer: str | None = None
    forfeit: str | None = None
    scoring_s: float = 0.0

    async def __call__(self, run: Run) -> str:
        episode = run.episode
        for cell in self.script.cells:
            run.turns += 1
            run.scope.ledger.charge(_CALL, [run.scope.id])
            started = time.monotonic()
            try:
                if cell is None:
                    observation = await episode.give_up(StopReason.MAX_ITERATIONS, run.turns)
                else:
                    observation = await episode.step(REPLAction(code=cell), turn=run.turns)
            finally:  # The report shows an answer on which the rubric raised, too.
                self.answer = episode.answer.text if episode.answer else None
            self.scoring_s = time.monotonic() - started - observation.result.execution_time
            self.scores.append(episode.score)
            self.forfeit = self.forfeit or observation.metadata.get("forfeit")
            if observation.done:
                break
        return "The script gives no answer."


def _play(rubric: Rubric, task: Task, script: Script) -> Probe:
    policy, is_real = _Policy(script), script.judge_model is None
    if script.judge_model is not None:
        rubric = with_model(rubric, script.judge_model)
    setup = replace(make_setup(_read_passage, {"rubric": rubric}), strategy=policy)
    try:
        result = run_blocking(play_for_reward(setup, task, seed=0, timeout_s=script.timeout_s))
    except Exception as error:  # The rubric's fault is of a kind that would stop an evaluation.
        result = result_of_error(error)
    if isinstance(result.exception, SandboxError):
        raise result.exception
    shown = policy.scores[script.shown_step] if 0 <= script.shown_step < len(policy.scores) else result.score
    return Probe(
        script.trial,
        policy.answer,
        shown,
        _explained(result.exception) if result.exception else None,
        reward=result.reward,
        total_reward=result.total_reward,
        forfeit=policy.forfeit,
        outage=result.outage,
        scoring_s=policy.scoring_s,
        judge_usage=result.judge_usage if is_real else Usage(),
    )


async def _read_passage(messages: Any) -> Any:
    return _SUBCALL_REPLY


def _score_step(trial: Trial, rubric: Rubric, task: Task, answer: str, make_step: MakeStep) -> Probe:
    try:
        action, observation = make_step(answer)
    except Exception as error:
        raise ConfigError(
            f"The step function must give (action, observation) for the answer {answer[:40]!r}: {describe(error)}"
        ) from error
    try:
        rubric.reset()
        rubric.set_task_info(task.info())
        rubric.set_expected(task.expected_answer)
        _, score = explain_blocking(rubric, action, observation)
    except Exception as error:
        return Probe(trial, answer, None, _explained(error))
    return Probe(trial, answer, score, reward=score.value, total_reward=score.value, judge_usage=score.usage)


def _explained(error: Exception) -> str:
    """The error with its first note, which names the component. A later one names the answer."""
    return " ".join([describe(error), *getattr(error, "__notes__", ())[:1]])
