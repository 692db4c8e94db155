"""How the command line reports: one line on stderr, and an exit status."""

import sys

from rlmenv.errors import ConfigError, InputError, describe
from rlmenv.text import printable

FAILED = 1
BAD_USAGE = 2


def say(text: str) -> None:
    """Write a line for the user, apart from the result on stdout."""
    print(printable(text), file=sys.stderr, flush=True)


def report(error: BaseException) -> None:
    say(f"rlmenv: {describe(error)}")


def exit_status(error: BaseException) -> int:
    return BAD_USAGE if isinstance(error, ConfigError | InputError) else FAILED
