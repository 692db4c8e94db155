"""The worker's loop: checkpoint, wait, then run a cell or fork, until the host hangs up."""

from __future__ import annotations

import contextlib
import os

from rlmenv.sandbox import descriptors, groups
from rlmenv.sandbox.frames import pack
from rlmenv.sandbox.guest import files
from rlmenv.sandbox.guest.channel import Channel
from rlmenv.sandbox.guest.checkpoint import Checkpoints
from rlmenv.sandbox.guest.forking import Snapshot, reap
from rlmenv.sandbox.guest.interpreter import Interpreter, StuckThreadsError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from rlmenv.sandbox.frames import Message

# Packed in advance: when they are sent, there may be no memory left to pack them.
_IDLE, _OUT_OF_MEMORY, _STUCK = (pack({"op": op}) for op in ("idle", "out_of_memory", "stuck"))


class Worker:
    def __init__(self, channel: Channel, fds: list[int], scratch: str, output_limit: int) -> None:
        self._channel = channel
        self._checkpoints = Checkpoints(fds[1], branch=0)
        self._interpreter = Interpreter(fds[2], fds[3], output_limit)
        self._scratch = scratch
        self._forks: list[int] = []
        groups.set_tag(groups.worker_tag(0))
        os.mkdir(self._folder(0))
        files.enter(self._folder(0))
        os.register_at_fork(after_in_child=self._after_any_fork)

    def begin(self, variables: dict[str, Any], extension_class: Any, settings: Any) -> None:
        self._interpreter.begin(variables, extension_class, self._call_host, settings)

    def serve(self) -> NoReturn:
        while True:
            self._forks = reap(self._forks)
            while (channel := self._checkpoints.renew(self._channel.fileno())) is not None:
                self._greet(channel, {**self._interpreter.take_state(), "epoch": self._checkpoints.restored_epoch})
            self._channel.send_frame(_IDLE)
            while (command := self._channel.next_command())["op"] == "fork":
                if self._fork(command["branch"], command["unused"]):
                    break
            else:
                self._run(command)

    def _run(self, command: Message) -> None:
        self._checkpoints.epoch = command["epoch"]
        try:
            result = self._interpreter.run(
                command["code"], f"<cell {command['cell']}>", command["payload"], self._channel
            )
            self._channel.send(result)
        except (MemoryError, StuckThreadsError) as error:
            self._channel.send_frame(_OUT_OF_MEMORY if isinstance(error, MemoryError) else _STUCK)
            os._exit(1)

    def _fork(self, branch: int, unused: list[int]) -> bool:
        """Returns whether this process is the new branch."""
        fds = self._channel.take_files()
        self._forks = reap(self._forks)
        for closed in unused:
            groups.remove_folder(self._folder(closed))
        snapshot = Snapshot()
        try:
            pid = os.fork()
        except OSError as error:
            _refuse_fork(fds[0], f"{error.strerror}. Close some forks, or raise max_processes")
        else:
            if pid == 0:
                self._become_branch(branch, fds, snapshot)
                return True
            self._forks.append(pid)
        descriptors.close_all(fds)
        return False

    def _become_branch(self, branch: int, fds: list[int], snapshot: Snapshot) -> None:
        groups.set_tag(groups.worker_tag(branch))
        self._forks = []
        parent, self._checkpoints = self._checkpoints, Checkpoints(fds[1], branch)
        parent.close()
        ours = {*fds, *self._interpreter.redirect(fds[2], fds[3])}
        snapshot.restore()
        try:
            positions = {fd: offset for fd, offset in snapshot.offsets.items() if fd not in ours}
            files.move_to_copy(self._folder(parent.branch), self._folder(branch), positions)
        except (OSError, RecursionError) as error:
            groups.remove_folder(self._folder(branch))
            _refuse_fork(fds[0], f"its files could not be copied ({error}). Delete some, or raise disk_limit_mb")
            os._exit(1)
        self._greet(fds[0], {})

    def _greet(self, channel_fd: int, details: Message) -> None:
        self._channel = Channel(channel_fd)
        self._channel.send({"op": "hello", "pid": os.getpid(), **details})

    def _call_host(self, payload: Any) -> Any:
        return self._channel.call(payload)

    def _after_any_fork(self) -> None:
        """The host learns of a worker's death when its channel closes, so no copy may keep it open."""
        self._channel.close()
        self._interpreter.forget_threads()

    def _folder(self, branch: int) -> str:
        return os.path.join(self._scratch, f"scratch-{branch}")


def _refuse_fork(channel_fd: int, reason: str) -> None:
    with contextlib.suppress(OSError):
        os.write(channel_fd, pack({"op": "hello", "error": f"The sandbox could not be forked: {reason}."}))
