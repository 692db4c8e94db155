"""The `train` extra, which only the functions that need it import."""

import importlib.util
from collections.abc import Iterable
from typing import Any

from rlmenv.errors import ConfigError

_PACKAGES = ("torch", "transformers", "trl", "datasets", "accelerate")


def require_train_extra() -> None:
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise ConfigError(f'Training needs {", ".join(missing)}: run `pip install ".[train]"` in the rlmenv folder.')


def require_trackers(names: Iterable[str]) -> None:
    """transformers would refuse these only once a stage begins, after the first tests."""
    for name in names:
        installed = importlib.import_module("transformers.integrations").get_available_reporting_integrations()
        if name not in installed:
            raise ConfigError(
                f"{name!r} is not an installed tracker, such as wandb, tensorboard or trackio. "
                "Install it, or leave it out of --report-to."
            )


def dataset_of(rows: list[dict[str, Any]]) -> Any:
    """A `datasets.Dataset`."""
    require_train_extra()
    return importlib.import_module("datasets").Dataset.from_list(rows)
