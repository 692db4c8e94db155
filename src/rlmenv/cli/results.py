"""How `rlmenv ask` shows a run's result, to a person and as JSON."""

import textwrap
from dataclasses import asdict
from typing import Any

from rlmenv.cli.output import describe_usage, say, usage_record
from rlmenv.inputs.notices import show_name
from rlmenv.rlm.run import RLMRunResult
from rlmenv.text import one_line
from rlmenv.types import StopReason

_LISTED = 20


def comment_on(result: RLMRunResult, expected: object, *, has_rubric: bool) -> None:
    """Say on stderr what came with an answer: its evidence, its files, any doubt about it, and its reward."""
    for each in result.evidence[:_LISTED]:
        say(f"Evidence ({one_line(each.place, 200)}): {one_line(each.quote, 300)}")
    for path in result.files[:_LISTED]:
        say(f"Saved: {show_name(str(path))}")
    for kind, count in (("passages", len(result.evidence)), ("files", len(result.files))):
        if count > _LISTED:
            say(f"There are {count - _LISTED:,} more {kind}, which --json lists.")
    if result.stop_reason is StopReason.FORCED:
        say("The model ran out of turns, and was asked for its best guess.")
    if result.outage is not None:
        lacks = "may rest on missing replies" if expected is None and not has_rubric else "has no reward"
        say(f"The run met an outage, so it {lacks}: {result.outage}")
    if result.reward is not None and (expected is not None or has_rubric):
        say(f"Reward: {result.reward:g}" + ("" if expected is None else f" (expected {one_line(str(expected))})"))
    if has_rubric:
        _explain_reward(result, expected)


def _explain_reward(result: RLMRunResult, expected: object) -> None:
    if result.score is not None:
        if result.reward is None and result.outage is None:
            say("The rubric gave no score." + (" It may need --expect." if expected is None else ""))
        say(textwrap.indent(str(result.score), "  "))
    if result.total_reward not in (None, result.reward):
        say(f"Sum of all steps' rewards: {result.total_reward:g}")
    if result.judge_usage.calls:
        say(f"The rubric's judges: {describe_usage(result.judge_usage)}")


def result_record(result: RLMRunResult) -> dict[str, Any]:
    """Return a result as `--json` prints it."""
    return {
        "final_answer": result.final_answer,
        "output": result.output,
        "stop_reason": result.stop_reason,
        "usage": usage_record(result.usage),
        "reward": result.reward,
        "total_reward": result.total_reward,
        "scores": result.score.as_metadata()["scores"] if result.score else {},
        "judge_usage": usage_record(result.judge_usage),
        "iterations": result.iterations,
        "error": result.error,
        "outage": result.outage,
        "failure": result.failure,
        "evidence": [asdict(each) for each in result.evidence],
        "files": list(map(str, result.files)),
        "undelivered": result.undelivered,
    }
