"""The processes of one training run, of which `accelerate launch` starts one for each device."""

import os
from datetime import timedelta

from rlmenv.errors import ConfigError
from rlmenv.llm.weights import best_device

# The others wait while the first process tests a model, which may take hours.
LONGEST_WAIT = timedelta(days=7)

_SHARDING = {"ACCELERATE_USE_FSDP": "FSDP", "ACCELERATE_USE_DEEPSPEED": "DeepSpeed"}


def count() -> int:
    """Give the number of processes."""
    return int(os.environ.get("WORLD_SIZE", 1))


def is_first() -> bool:
    """Say whether this is the process that tests, reports and writes to the run's folder."""
    return int(os.environ.get("RANK", 0)) == 0


def join() -> None:
    """Join the other processes, and choose this one's device."""
    for variable, name in _SHARDING.items():
        if os.environ.get(variable, "").lower() == "true":
            raise ConfigError(
                f"rlmenv train keeps the whole model on each device, and cannot run under {name}. "
                "Launch it with --multi_gpu and give it --lora, or write a script with RLMTrainer."
            )
    wait_for_all()


def wait_for_all() -> None:
    """Go on once every process has come this far."""
    if count() > 1:
        from accelerate import PartialState  # A singleton: the first one that is made joins the processes.

        PartialState(cpu=best_device() == "cpu", timeout=LONGEST_WAIT).wait_for_everyone()
