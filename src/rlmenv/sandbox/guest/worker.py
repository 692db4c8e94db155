"""This module is a worker's main loop: make a checkpoint, then run a cell or fork, until the host hangs up."""

from __future__ import annotations

import contextlib
import os

from rlmenv.sandbox.guest import files, processes
from rlmenv.sandbox.guest.channel import Channel
from rlmenv.sandbox.guest.checkpoint import Checkpointer, StateBeforeFork
from rlmenv.sandbox.guest.interpreter import Interpreter, StuckThreadsError
from rlmenv.sandbox.guest.processes import FIRST_SANDBOX
from rlmenv.sandbox.guest.protocol import close_fds, pack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from rlmenv.sandbox.guest.protocol import Message

# These are packed in advance: when they are sent, there may be no memory left to pack them.
_IDLE, _OUT_OF_MEMORY, _STUCK = (pack({"op": op}) for op in ("idle", "out_of_memory", "stuck"))


class Worker:
    """The process that runs one sandbox's cells. A woken checkpoint or a fork carries on with its own copy of this."""

    def __init__(self, channel: Channel, fds: list[int], scratch: str, output_limit: int) -> None:
        self._channel = channel
        self._checkpointer = Checkpointer(fds[1], FIRST_SANDBOX)
        self._interpreter = Interpreter(fds[2], fds[3], output_limit)
        self._scratch = scratch
        self._forks: list[int] = []
        processes.set_tag(processes.worker_tag(FIRST_SANDBOX))
        os.mkdir(self._folder(FIRST_SANDBOX))
        files.enter(self._folder(FIRST_SANDBOX))
        os.register_at_fork(after_in_child=self._after_any_fork)

    def start(self, variables: dict[str, Any], extension_class: Any, settings: Any) -> None:
        self._interpreter.start(variables, extension_class, self._call_host, settings)

    def share_volume(self) -> None:
        """Send the host a descriptor of the scratch volume, which may be mounted for this process group alone."""
        volume = os.open(self._scratch, os.O_RDONLY | os.O_DIRECTORY)
        self._checkpointer.send_to_host(volume)
        os.close(volume)

    def serve(self) -> NoReturn:
        while True:
            self._forks = processes.reap(self._forks)
            self._make_checkpoint()
            self._channel.send_frame(_IDLE)
            if (command := self._next_cell()) is not None:
                self._run(command)

    def _make_checkpoint(self) -> None:
        """A checkpoint that the host wakes carries on from here as the worker, and makes a checkpoint of its own."""
        while (channel_fd := self._checkpointer.renew(self._channel.fileno())) is not None:
            self._send_ready(channel_fd, {**self._interpreter.take_state(), "epoch": self._checkpointer.restored_epoch})

    def _next_cell(self) -> Message | None:
        """Serve forks until a `run` command comes. A new fork gets `None`, since it needs a checkpoint first."""
        while (command := self._channel.next_command())["op"] == "fork":
            if self._fork(command["number"], command["closed"]):
                return None
        return command

    def _run(self, command: Message) -> None:
        self._checkpointer.epoch = command["epoch"]
        try:
            filename = f"<cell {command['cell']}>"
            self._channel.send(self._interpreter.run(command["code"], filename, command["payload"], self._channel))
        except (MemoryError, StuckThreadsError) as error:
            self._channel.send_frame(_OUT_OF_MEMORY if isinstance(error, MemoryError) else _STUCK)
            os._exit(1)

    def _fork(self, number: int, closed: list[int]) -> bool:
        """Remove the folders of `closed` sandboxes and fork sandbox `number`. Return whether this is the new one."""
        fds = self._channel.take_fds()
        self._forks = processes.reap(self._forks)
        for each in closed:
            processes.remove_folder(self._folder(each))
        before = StateBeforeFork()
        try:
            pid = os.fork()
        except OSError as error:
            _refuse_fork(fds[0], f"{error.strerror}. Close some forks, or raise max_processes")
        else:
            if pid == 0:
                self._become_fork(number, fds, before)
                return True
            self._forks.append(pid)
        close_fds(fds)
        return False

    def _become_fork(self, number: int, fds: list[int], before: StateBeforeFork) -> None:
        processes.set_tag(processes.worker_tag(number))
        self._forks = []
        parent, self._checkpointer = self._checkpointer, Checkpointer(fds[1], number)
        parent.close()
        ours = {*fds, *self._interpreter.redirect(fds[2], fds[3])}
        before.restore()
        try:
            positions = {fd: offset for fd, offset in before.offsets.items() if fd not in ours}
            files.move_to_copy(self._folder(parent.number), self._folder(number), positions)
        except (OSError, RecursionError) as error:
            processes.remove_folder(self._folder(number))
            _refuse_fork(fds[0], f"its files could not be copied ({error}). Delete some, or raise disk_limit_mb")
            os._exit(1)
        self._send_ready(fds[0], {})

    def _send_ready(self, channel_fd: int, details: Message) -> None:
        self._channel = Channel(channel_fd)
        self._channel.send({"op": "ready", "pid": os.getpid(), **details})

    def _call_host(self, payload: Any) -> Any:
        return self._channel.call(payload)

    def _after_any_fork(self) -> None:
        """The host learns of a worker's death when its channel closes, so no copy may keep it open."""
        self._channel.close()
        self._interpreter.reset_after_fork()

    def _folder(self, number: int) -> str:
        return os.path.join(self._scratch, files.folder_name(number))


def _refuse_fork(channel_fd: int, reason: str) -> None:
    with contextlib.suppress(OSError):
        os.write(channel_fd, pack({"op": "ready", "error": f"The sandbox could not be forked: {reason}."}))
