"""Show a run's result: the answer on stdout, and its account on stderr."""

import dataclasses
import json
from typing import Any

from rlmenv.cli.failures import say
from rlmenv.rlm.result import RLMRunResult
from rlmenv.text import one_line, printable
from rlmenv.types import StopReason, Usage


def show_result(result: RLMRunResult, *, as_json: bool, quiet: bool, expected: object = None) -> None:
    if as_json:
        record = {
            "final_answer": result.final_answer,
            "output": result.output,
            "stop_reason": result.stop_reason,
            "usage": usage_record(result.usage),
            "reward": result.reward,
            "iterations": result.iterations,
            "error": result.error,
        }
        print_json(record)
    elif result.final_answer is not None:
        print(printable(result.final_answer), flush=True)
    if result.stop_reason is StopReason.FORCED:
        say("The model ran out of turns, and was asked for its best guess.")
    if expected is not None and result.reward is not None:
        say(f"Reward: {result.reward:g} (expected {one_line(str(expected))})")
    if not quiet and result.final_answer is not None:
        say(f"Turns: {result.iterations}. {describe_usage(result.usage)}")


def print_json(record: dict[str, Any]) -> None:
    print(json.dumps(record).replace("\x7f", "\\u007f"), flush=True)


def usage_record(usage: Usage) -> dict[str, Any]:
    return dataclasses.asdict(usage) | {"total_tokens": usage.total_tokens}


def describe_usage(usage: Usage) -> str:
    cost = "unknown" if usage.cost_usd is None else f"${usage.cost_usd:.4f}"
    return f"Model calls: {usage.calls:,}. Tokens: {usage.total_tokens:,}. Cost: {cost}."
