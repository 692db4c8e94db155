"""Progress on stderr, silent or as plain lines. `live` has the terminal's form."""

import sys

from rlmenv.trace.events import CallFinished, Event
from rlmenv.trace.plain import PlainLog
from rlmenv.types import Usage


class Progress:
    """An `on_event` callback, entered once for each question. This base shows nothing."""

    def __init__(self) -> None:
        self.usage = Usage()

    async def __call__(self, event: Event) -> None:  # Async, since drawing is too quick to be worth a thread.
        if isinstance(event, CallFinished):
            self.usage += event.usage
        self.show(event)

    def show(self, event: Event) -> None:
        """Take note of one event."""

    def __enter__(self) -> None:
        self.usage = Usage()

    def __exit__(self, *_: object) -> None:
        """Clear whatever was only for the moment."""


class PlainProgress(Progress):
    def __init__(self) -> None:
        super().__init__()
        self._log = PlainLog(sys.stderr.write)

    def show(self, event: Event) -> None:
        self._log(event)
