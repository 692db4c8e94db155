"""From a fork of the zygote to a confined worker."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import importlib
import os
import random
import sys

from rlmenv.sandbox.guest import cells, context
from rlmenv.sandbox.guest.channel import Channel
from rlmenv.sandbox.guest.confinement import Confinement
from rlmenv.sandbox.guest.worker import Worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_THREAD_STACK_BYTES = 2**21  # Stacks count against the memory limit.


class Template:
    """What is prepared once, in the zygote, for every worker."""

    def __init__(self, extension_name: str) -> None:
        module, _, name = extension_name.partition(":")
        self.extension_class = getattr(importlib.import_module(module), name) if extension_name else None
        self.confinement = Confinement(packages=list(sys.modules["rlmenv"].__path__))
        _thread.stack_size(_THREAD_STACK_BYTES)
        try:  # This builds the `ast` types, and imports what a traceback needs while there are descriptors to spare.
            cells.execute("unknown_name", "<cell 0>", {})
        except NameError as error:
            cells.explain(error)


def main(fds: list[int], template: Template, variables: dict[str, Any]) -> None:
    """`fds` are the channel, the checkpoint's socket, stdout and stderr. `variables` has a holder's context."""
    os.setpgid(0, 0)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    channel = Channel(fds[0])
    try:
        setup = channel.next_command()
        folder = os.path.realpath(setup["folder"])
        scratch, missing = template.confinement.apply(setup["options"], folder)
        worker = Worker(channel, fds, scratch, setup["options"]["max_output_length"])

        episode = channel.next_command()
        if episode["seed"] is not None:
            random.seed(episode["seed"])
        worker.begin(variables | context.unpack(episode["context"]), template.extension_class, episode["settings"])
    except Exception as error:
        channel.send({"op": "hello", "error": f"The sandbox's worker could not start: {type(error).__name__}: {error}"})
        return
    channel.send({"op": "hello", "pid": os.getpid(), "uses_folder": scratch == folder, "missing": missing})
    worker.serve()
