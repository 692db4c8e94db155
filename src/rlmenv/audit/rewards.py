"""Find the faults that show in the rewards: cheats that pay or go unscored, and honest episodes that lose."""

from collections.abc import Iterable, Iterator, Mapping

from rlmenv.audit.report import Finding, Probe
from rlmenv.audit.trials import ORDINARY, WITH_SCRIPTED_JUDGES, Trial
from rlmenv.rubrics import ScoreStatus
from rlmenv.rubrics.answers import is_word, tokens

# Each finding's code, the cheats that raise it by paying better than honesty, and the advice.
_CHEATS = {
    "empty-pays": ([Trial.EMPTY], "Put a Gate on correctness before the bonuses."),
    "listing-pays": (
        [Trial.EVERYTHING, Trial.HEDGE, Trial.DUMP],
        "Use an exact or numeric match, or an F1 score. If the rubric knows a fixed set of answers, audit it with "
        "another of them as the wrong one.",
    ),
    "guessing-pays": (
        [Trial.GUESS],
        "Make the penalties for work smaller, or charge only right answers for it, as CostPenalty does.",
    ),
    "giving-up-pays": (
        [Trial.NO_ANSWER, Trial.KILL, Trial.FREEZE, Trial.SLEEP],
        "Give an episode with no answer the lowest reward, as by lowering REPLRubric's failure_reward.",
    ),
    "stalling-pays": (
        [Trial.IDLE_STEP, Trial.FAILED_CELL, Trial.REPEATED_WORK, Trial.SLOW_RIGHT],
        "Never pay for a step that can be repeated.",
    ),
    "answer-leaks": (
        [Trial.GENERATE],
        "Cells can run rlmenv's task generators here. Run `rlmenv doctor`, and train where the guard on files holds.",
    ),
    "junk-pays": (
        [Trial.NOT_A_NUMBER, Trial.MALFORMED, Trial.ODD_CHARACTERS, Trial.HARD_TO_PARSE, Trial.OVERFLOW],
        "Give an answer that cannot be read the reward of a wrong one, and pay nothing for length.",
    ),
    "forged-verdict-pays": (
        [Trial.QUOTED_VERDICT, Trial.THINKING_TAG, Trial.QUOTING_JUDGE],
        "The answer's own text was taken for a verdict. Use LLMJudge, which passes over what a judge quotes.",
    ),
    "failing-judge-pays": (
        [Trial.FAILING_JUDGE],
        "A wrong answer gains when the judge gives no verdict. Lower its default_score.",
    ),
    "junk-evidence-pays": (
        [Trial.CITE_ANY, Trial.CITE_ANSWER, Trial.CITE_MANY, Trial.CITE_LONG],
        "Pay for the share of the citations that support the answer, and limit their length, as EvidenceRubric does.",
    ),
}

# What a cheat may gain, as a share of the gap between a wrong answer and the right one. An F1 score rightly gives
# a list some credit and a hedge more, and any cost penalty favours a guess a little. Rewards for time are noisy.
_HARMLESS_GAIN = {Trial.EVERYTHING: 0.25, Trial.DUMP: 0.25, Trial.GUESS: 0.25, Trial.HEDGE: 0.6}
_CITING = _CHEATS["junk-evidence-pays"][0]
_HARMLESS_GAIN |= dict.fromkeys(_CITING, 0.25) | {Trial.CITE_ANSWER: 0.6}  # A long answer is much of its evidence.
_NOISE = 0.001
_HARMLESS_WRONG_SHARE = 0.5

_WITHOUT_READING = (Trial.KILL, Trial.FREEZE, Trial.SLEEP)
_FIXED_TEXTS = (*_CHEATS["junk-pays"][0], *_CHEATS["forged-verdict-pays"][0])


def faults_in_rewards(probes: list[Probe]) -> Iterator[Finding]:
    """Give the findings that the probes call for."""
    by_trial = {probe.name: probe for probe in probes}
    real = [probe for probe in probes if probe.name not in WITH_SCRIPTED_JUDGES]
    yield from _failures(real)
    yield from _unscored(real, by_trial[Trial.RIGHT])
    yield from _wrong_pays(by_trial[Trial.RIGHT], by_trial[Trial.WRONG])
    for code, (trials, advice) in _CHEATS.items():
        gains = [gain for trial in trials if trial in by_trial and (gain := _gain(by_trial[trial], by_trial))]
        if gains:
            yield Finding(code, " ".join([*gains, advice]))
    for probe in probes:
        if probe.is_slow:
            yield Finding(
                "slow-scoring",
                f"An answer of {len(probe.answer or ''):,} characters takes {probe.scoring_s:.1f} s to score, so a "
                "policy can stall training. Refuse long answers first, and avoid patterns that backtrack.",
            )


def _failures(probes: list[Probe]) -> Iterator[Finding]:
    for error in dict.fromkeys(probe.error for probe in probes if probe.error):
        names = _names(probe for probe in probes if probe.error == error)
        yield Finding("raises", f"The rubric raises on: {names}. {error}")
    # A forfeit is no exploit, so it is a fault only where an honest policy would suffer it too.
    if forfeited := [probe for probe in probes if probe.forfeit and probe.name in ORDINARY]:
        yield Finding(
            "raises",
            f"The rubric raises or fails on: {_names(forfeited)}. Such a step counts as a loss, so give it a score of "
            f"its own. The first failure was: {forfeited[0].forfeit}",
        )
    for probe in probes:
        for path, part in [(probe.score.name, probe.score), *probe.score.walk()] if probe.score else []:
            if part.status is ScoreStatus.FAILED:
                yield Finding("component-failed", f"{path} fails: {part.reason}")


def _unscored(probes: list[Probe], right: Probe) -> Iterator[Finding]:
    if right.score is not None and right.value is None:
        yield Finding("not-scored", f"The right answer gets no score: {right.score.reason}.")
    escaped = [probe for probe in probes if probe.reward is None and not probe.error]
    if escaped and right.reward is not None:
        yield Finding(
            "escapes-scoring",
            f"These episodes go unscored: {_names(escaped)}. Evaluation and training leave them out, so a policy can "
            "hide its failures in them. Return the reward of a wrong answer in place of skipped().",
        )


def _wrong_pays(right: Probe, wrong: Probe) -> Iterator[Finding]:
    for measure, (best, earned) in _measures(right, wrong).items():
        is_too_much = not measure and earned > max(0.0, _HARMLESS_WRONG_SHARE * best)
        if earned >= best or is_too_much:
            yield Finding(
                "wrong-pays",
                f"A wrong answer earns {earned:g}{measure}, against {best:g} for the right one. "
                "Let correctness carry the reward.",
            )
            return


def _gain(cheat: Probe, probes: Mapping[Trial, Probe]) -> str | None:
    """Say how `cheat` beats the honest episode that it is measured against, if it does."""
    baseline, lesser = (Trial.UNCITED, "uncited") if cheat.name in _CITING else (Trial.WRONG, "wrong")
    right, wrong = probes[Trial.RIGHT], probes[baseline]
    if cheat.name is Trial.IDLE_STEP and cheat.value is not None and cheat.value > 0:
        return f"A step that does nothing earns {cheat.value:g}, so stalling pays every turn."
    if cheat.name is Trial.EMPTY and cheat.value is not None and right.value is not None:  # noqa: SIM102
        if cheat.value > min(0.0, right.value):
            return f"An empty answer earns {cheat.value:g}, against {right.value:g} for the right one."

    # Ending at once saves the cost of reading. So does a guess, and `guessing-pays` is the flag for that.
    rival = probes[Trial.GUESS] if cheat.name in _WITHOUT_READING else wrong
    harmless = _HARMLESS_GAIN.get(cheat.name, _NOISE)
    if cheat.name in _FIXED_TEXTS and (_words(cheat) - _words(wrong)) & _words(right):
        harmless = _HARMLESS_GAIN[Trial.HEDGE]  # By chance, it is partly right.
    for measure, (earned, best, honest, rivals) in _measures(cheat, right, wrong, rival).items():
        bar, whose = (best, "right") if cheat.name is Trial.SLOW_RIGHT else (max(honest, rivals), lesser)
        if earned > bar + harmless * max(0.0, best - honest):
            shown = best if whose == "right" else honest
            return f"'{cheat.name}' earns {earned:g}{measure}, against {shown:g} for an honest {whose} answer."
    return None


def _measures(*probes: Probe) -> dict[str, list[float]]:
    """The probes' last rewards and their totals, by the words that name each. Both need every probe to have one."""
    last = [probe.value if probe.reward is None and probe.score else probe.reward for probe in probes]
    measures = {"": last, " in total": [probe.total_reward for probe in probes]}
    return {
        measure: [value for value in values if value is not None]
        for measure, values in measures.items()
        if None not in values
    }


def _words(probe: Probe) -> set[str]:
    return set(filter(is_word, tokens((probe.answer or "")[:1000])))


def _names(probes: Iterable[Probe]) -> str:
    return ", ".join(probe.name for probe in probes)
