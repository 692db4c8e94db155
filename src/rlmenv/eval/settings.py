"""What decides an evaluation's results. A folder holds results of one such set only."""

import json
import reprlib
from typing import Any

from rlmenv.eval.engine import credentials_of
from rlmenv.eval.plan import Rules
from rlmenv.llm.function import FunctionClient
from rlmenv.options import flatten_options
from rlmenv.rlm.conversation import Setup
from rlmenv.rlm.model import Model
from rlmenv.rubrics import as_rubric
from rlmenv.tasks import TaskSet
from rlmenv.tasks.digests import digest

_ONLY_FOR_SHOW = {"tasks", "max_batch_workers", "call_timeout_s"}
_LEARNT_FROM_THE_SERVER = ("context_window", "price")  # It may say on one day and not on the next.

_SHORT = reprlib.Repr()
_SHORT.maxstring = 60


def describe_settings(tasks: TaskSet, setup: Setup, rules: Rules) -> dict[str, Any]:
    """Flat JSON data. It has no address and no key."""
    options = flatten_options(setup.options)
    settings = {
        "tasks": tasks.name,
        "task_count": len(tasks),
        "task_fingerprint": tasks.fingerprint,
        "methods": rules.methods,
        "samples": rules.samples,
        "seed": rules.seed,
        "timeout_s": rules.timeout_s,
        "truncate_to": rules.truncate_to,
        "rubric": None if rules.rubric is None else _describe_rubric(rules.rubric),
        **_describe_model(setup.model, ""),
        **_describe_model(setup.sub_model, "sub_"),
        **options,
        "tools": [tool.description for tool in options["tools"]],
    }
    cleaned: dict[str, Any] = credentials_of(setup).clean(json.loads(json.dumps(settings, default=str)))
    return cleaned


def differences(stored: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """What has changed, in words. A setting that only one release knows is no change."""
    found = []
    for name, now in given.items():
        was = stored.get(name, now)
        unknown = name.endswith(_LEARNT_FROM_THE_SERVER) and None in (was, now)
        root = name.removeprefix("sub_")
        follows_root = root != name and (stored.get(root), given.get(root)) == (was, now)
        if was == now or name in _ONLY_FOR_SHOW or unknown or follows_root:
            continue
        if name == "task_fingerprint":
            found.append("the tasks differ")
        else:
            found.append(f"{name} was {_SHORT.repr(was)} and is now {_SHORT.repr(now)}")
    return found


def _describe_model(model: Model, prefix: str) -> dict[str, Any]:
    client = model.client
    facts = {
        "model": model.name or client.model or _name_of(client),
        "max_tokens": client.max_tokens,
        "temperature": getattr(client, "temperature", None),
        "model_prompt": getattr(client, "system_prompt", None),
        "context_window": model.window,
        "price": model.price and (model.price.input, model.price.output),
    }
    return {prefix + name: value for name, value in facts.items()}


def _describe_rubric(given: Any) -> str:
    rubric = as_rubric(given)
    parts = [(name, type(part).__name__) for name, part in rubric.named_rubrics()]
    return f"{_name_of(given)} {digest([parts, rubric.state_dict()])[:8]}"


def _name_of(value: Any) -> str:
    value = value._callback.function if isinstance(value, FunctionClient) else value
    return str(getattr(value, "__qualname__", type(value).__qualname__))
