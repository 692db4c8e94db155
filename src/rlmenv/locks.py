"""Keep a file, or the folder that it stands for, to one writing process."""

import fcntl
from typing import IO, Any


def try_lock(file: IO[Any] | int) -> bool:
    """Lock `file` until it is closed, and say whether it is ours to write."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some network file systems have no locks.
    return True
