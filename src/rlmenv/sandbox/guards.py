"""What happens when a machine cannot enforce every guard."""

import threading
import warnings
from collections.abc import Sequence

from rlmenv.errors import SandboxError

_warned: set[tuple[str, ...]] = set()
_lock = threading.Lock()


class IsolationWarning(UserWarning):
    """This machine lacks something that confinement needs."""


def report_missing(missing: Sequence[str], isolation: str) -> None:
    """Refuse under `strict`, and warn once under `auto`."""
    if not missing or isolation == "none":
        return
    gap = f"This machine cannot enforce the sandbox's guards on: {', '.join(missing)}."
    if isolation == "strict":
        raise SandboxError(f"{gap} Run `rlmenv doctor` for details, or pass isolation='auto' to run without them.")
    with _lock:
        if tuple(missing) in _warned:
            return
        _warned.add(tuple(missing))
    advice = "Code runs without them. Run `rlmenv doctor` for details, or pass isolation='strict' to refuse."
    warnings.warn(f"{gap} {advice}", IsolationWarning, stacklevel=2)
