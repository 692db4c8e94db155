"""The folders `input/` and `output/` of a REPL that works for a person."""


class Workspace:
    """The files that a run's REPLs may read, and the place to which what they write is delivered."""
