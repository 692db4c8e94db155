"""The processes of one training run, of which `accelerate launch` starts one for each device."""

import os
from datetime import timedelta

from rlmenv.errors import ConfigError
from rlmenv.llm.weights import best_device

# The others wait while the first process tests a model, which may take hours.
LONGEST_WAIT = timedelta(days=7)

_SHARDING = {"ACCELERATE_USE_FSDP": "FSDP", "ACCELERATE_USE_DEEPSPEED": "DeepSpeed"}


class Processes:
    """This process's place among them. Making one joins the others, and chooses this one's device.

    Attributes:
        count: How many there are.
        is_first: Whether this is the one that tests, reports and writes to the run's folder.
    """

    def __init__(self) -> None:
        self.count, self.is_first = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0)) == 0
        for variable, name in _SHARDING.items():
            if os.environ.get(variable, "").lower() == "true":
                raise ConfigError(
                    f"rlmenv train keeps the whole model on each device, and cannot run under {name}. "
                    "Launch it with --multi_gpu and give it --lora, or write a script with RLMTrainer."
                )
        if self.count > 1:
            from accelerate import PartialState

            self._state = PartialState(cpu=best_device() == "cpu", timeout=LONGEST_WAIT)

    def wait_for_all(self) -> None:
        """Go on once every process has come this far."""
        if self.count > 1:
            self._state.wait_for_everyone()
