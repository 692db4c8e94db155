"""This module checks for the packages of the `train` extra, which are imported only where they are used."""

import importlib
from collections.abc import Iterable
from typing import Any

from rlmenv.concurrency import run_blocking
from rlmenv.errors import ConfigError, install_command
from rlmenv.llm.weights import missing_packages
from rlmenv.train.server_sampler import ServerSampler

_PACKAGES = ("torch", "transformers", "trl", "datasets", "accelerate")


def require_train_extra(*others: str) -> None:
    """Raise `ConfigError` unless the packages that all training needs are installed, and the `others`."""
    if missing := missing_packages(*_PACKAGES, *others):
        raise ConfigError(f"Training needs {', '.join(missing)}: run {install_command('train')}.")


def require_trackers(names: Iterable[str]) -> None:
    """Raise `ConfigError` for a tracker that is not installed. transformers would do so only after the first tests."""
    for name in names:
        installed = importlib.import_module("transformers.integrations").get_available_reporting_integrations()
        if name not in installed:
            raise ConfigError(
                f"{name!r} is not an installed tracker, such as wandb, tensorboard or trackio. "
                "Install it, or leave it out of --report-to."
            )


def require_server(url: str) -> None:
    """Raise unless a vLLM server answers at `url`, and TRL has the package with which it sends that server weights."""
    run_blocking(ServerSampler(url, engine="vllm", max_retries=0).prepare())
    if missing_packages("vllm"):
        raise ConfigError('--server needs vLLM here too, to send the weights: run `pip install "trl[vllm]"`.')


def dataset_of(rows: list[dict[str, Any]]) -> Any:
    """Make a `datasets.Dataset` of these rows."""
    require_train_extra()
    return importlib.import_module("datasets").Dataset.from_list(rows)
