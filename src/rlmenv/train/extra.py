"""The `train` extra, which only the functions that need it import."""

import importlib.util

from rlmenv.errors import ConfigError

_PACKAGES = ("torch", "transformers", "trl", "datasets", "accelerate")


def require_train_extra() -> None:
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise ConfigError(f'Training needs {", ".join(missing)}: run `pip install ".[train]"` in the rlmenv folder.')
