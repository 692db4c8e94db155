"""Read an event's place from its id."""

from collections.abc import Iterator

SECOND_ATTEMPT = ".a2"
"""After a turn's id, it marks the call that followed a refusal for length."""

SET_ASIDE = "~"
"""In an id, it marks an attempt that a resume replaced. What that attempt cost still counts."""


def lineage(id: str) -> Iterator[str]:
    """Every id that `id` lies under."""
    while id := id.rpartition(".")[0]:
        yield id


def without_attempt(call: str) -> str:
    """The turn or sub-call that a call belongs to. Its second and later attempts add `.a2`, `.a3`."""
    first, _, last = call.rpartition(".")
    return first if last.startswith("a") else call


def place_of(cell: str) -> tuple[str, tuple[int, int]]:
    """A cell's run, and its turn and number there. Any other id has no run."""
    run, _, rest = cell.rpartition(".t")
    turn, _, number = rest.partition(".c")
    is_cell = turn.isdecimal() and number.isdecimal() and len(rest) < 20
    return (run, (int(turn), int(number))) if is_cell else ("", (0, 0))
