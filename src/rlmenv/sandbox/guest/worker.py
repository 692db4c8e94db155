"""The worker: it confines itself, then runs the host's commands until the host hangs up."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import builtins
import faulthandler
import importlib
import io
import os
import random
import sys
import threading
import types

from rlmenv.sandbox import descriptors, groups
from rlmenv.sandbox.frames import pack
from rlmenv.sandbox.guest import cells, context, files, interrupts, kernel
from rlmenv.sandbox.guest.channel import Channel
from rlmenv.sandbox.guest.checkpoint import Checkpoints
from rlmenv.sandbox.guest.confinement import Confinement
from rlmenv.sandbox.guest.forking import Snapshot, reap
from rlmenv.sandbox.guest.output import Capture, Stream, shorten
from rlmenv.sandbox.guest.variables import describe_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

    from rlmenv.sandbox.frames import Message

_THREAD_STACK_BYTES = 2**21  # Stacks count against the memory limit.
_TRACEBACK_CHARS = 4000

# Packed in advance: when they are sent, there may be no memory left to pack them.
_IDLE, _OUT_OF_MEMORY, _STUCK = (pack({"op": op}) for op in ("idle", "out_of_memory", "stuck"))


class Template:
    """What is prepared once, in the zygote, for every worker."""

    def __init__(self, extension_name: str) -> None:
        module, _, name = extension_name.partition(":")
        self.extension_class = getattr(importlib.import_module(module), name) if extension_name else None
        self.confinement = Confinement(packages=list(sys.modules["rlmenv"].__path__))
        _thread.stack_size(_THREAD_STACK_BYTES)
        cells.execute("pass", "<cell 0>", {})


def main(fds: list[int], template: Template, variables: dict[str, Any]) -> None:
    os.setpgid(0, 0)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    channel = Channel(fds[0])
    setup = channel.next_command()
    try:
        if setup["context"] is not None:
            variables = {"context": context.load(setup["context"], fds[4]) if fds[4:] else ""}  # No file if empty.
        folder = os.path.realpath(setup["folder"])
        scratch, missing = template.confinement.apply(setup["options"], folder)
        worker = Worker(channel, fds, scratch, setup["options"]["max_output_length"], variables)
        if setup["seed"] is not None:
            random.seed(setup["seed"])
        worker.extend(template.extension_class, setup["settings"])
    except Exception as error:
        channel.send({"op": "hello", "error": f"The sandbox's worker could not start: {type(error).__name__}: {error}"})
        return
    channel.send({"op": "hello", "pid": os.getpid(), "uses_folder": scratch == folder, "missing": missing})
    worker.serve()


class Worker:
    def __init__(self, channel: Channel, fds: list[int], scratch: str, limit: int, variables: dict[str, Any]) -> None:
        self._channel = channel
        self._checkpoints = Checkpoints(fds[1], branch=0)
        self._scratch = scratch
        self._limit = limit
        self._stdout = Stream("<stdout>", Capture(fds[2], 1, limit))
        self._stderr = Stream("<stderr>", Capture(fds[3], 2, limit))
        self._extension: Any = None
        self._pid = os.getpid()
        self._cell = 0
        self._branches: list[int] = []
        self._module = sys.modules["__main__"] = types.ModuleType("__main__")
        self._namespace = vars(self._module)
        self._namespace.update(variables, __builtins__=builtins)
        sys.__stdout__, sys.__stderr__ = self._stdout, self._stderr  # type: ignore[misc, assignment]
        groups.set_tag(groups.worker_tag(0))
        os.mkdir(self._folder(0))
        files.enter(self._folder(0))
        faulthandler.enable(2, all_threads=False)
        os.register_at_fork(after_in_child=self._after_any_fork)

    def extend(self, extension_class: Any, settings: Any) -> None:
        if extension_class is not None:
            self._extension = extension_class(self._namespace, self._call_host, settings)
            self._stdout.listener = self._extension.on_stdout

    def serve(self) -> NoReturn:
        while True:
            self._branches = reap(self._branches)
            while (channel := self._checkpoints.renew()) is not None:
                self._greet(channel, {**self._state(), "cell": self._cell})
            self._channel.send_frame(_IDLE)
            while (command := self._channel.next_command())["op"] == "fork":
                if self._fork(command["branch"], command["unused"]):
                    break
            else:
                try:
                    self._channel.send_frame(self._run(command["cell"], command["code"], command["payload"]))
                except MemoryError:
                    self._give_up(_OUT_OF_MEMORY)

    def _run(self, cell: int, code: str, payload: Any) -> bytes:
        self._cell, filename = cell, f"<cell {cell}>"
        sys.stdin, sys.stdout, sys.stderr = io.StringIO(), self._stdout, self._stderr
        threads, recursion_limit = threading.active_count(), sys.getrecursionlimit()
        if self._extension is not None:
            self._extension.before_cell(code, filename, payload)
        self._channel.allow_calls()
        error = None
        try:
            try:
                interrupts.arm()
                cells.execute(code, filename, self._namespace)
            finally:
                interrupts.disarm()
        except BaseException as raised:
            error = raised
        timed_out = interrupts.disarm()
        if os.getpid() != self._pid:  # The cell forked, and this is its child.
            os._exit(0 if error is None else error.code if type(getattr(error, "code", None)) is int else 1)  # type: ignore[attr-defined]
        sys.setrecursionlimit(max(recursion_limit, sys.getrecursionlimit()))
        _signal.setitimer(_signal.ITIMER_REAL, 0)  # A forgotten alarm would go off between steps.
        self._channel.end_calls()
        kernel.flush_c_streams()
        trace, summary = ("", None) if error is None else cells.explain(error)
        if isinstance(error, MemoryError) or (timed_out and threading.active_count() > threads):
            self._stdout.flush()
            self._stderr.write(trace.removesuffix("MemoryError\n"))
            self._stderr.flush()
            self._give_up(_OUT_OF_MEMORY if isinstance(error, MemoryError) else _STUCK)
        report = None if self._extension is None else self._extension.after_cell()
        result = self._state()
        if trace:  # Kept apart from the limit on stderr, so that noise cannot push it out.
            separator = "\n" if result["stderr"][-1:] not in ("", "\n") else ""
            result["stderr"] += separator + shorten(trace, _TRACEBACK_CHARS)
        status = "timeout" if timed_out else "ok" if error is None else "error"
        return pack({"op": "done", "status": status, "exception": summary, "report": report, **result})

    def _give_up(self, frame: bytes) -> NoReturn:
        """Ask the host to roll the step back."""
        self._channel.send_frame(frame)
        os._exit(1)

    def _state(self) -> Message:
        return {
            "stdout": self._stdout.capture.take(),
            "stderr": self._stderr.capture.take(),
            "variables": describe_all(self._namespace),
        }

    def _fork(self, branch: int, unused: list[int]) -> bool:
        """Returns whether this process is the new branch."""
        fds = self._channel.take_files()
        parent = self._checkpoints.branch
        self._branches = reap(self._branches)
        for closed in unused:
            groups.remove_folder(self._folder(closed))
        snapshot = Snapshot()
        try:
            pid = os.fork()
        except OSError as error:
            _refuse_fork(fds[0], f"{error.strerror}. Close some forks, or raise max_processes")
            pid = None
        if pid != 0:
            self._branches += [pid] if pid else []
            descriptors.close_all(fds)
            return False
        groups.set_tag(groups.worker_tag(branch))
        self._branches = []
        self._checkpoints.close()
        self._checkpoints = Checkpoints(fds[1], branch)
        for stream, fd in ((self._stdout, fds[2]), (self._stderr, fds[3])):
            for ours in (fd, stream.capture.fd):
                snapshot.offsets.pop(ours, None)
            os.close(stream.capture.fd)
            stream.capture = Capture(fd, stream.capture.target, self._limit)
        snapshot.restore()
        try:
            files.move_to_copy(self._folder(parent), self._folder(branch), snapshot.offsets)
        except (OSError, RecursionError) as error:
            groups.remove_folder(self._folder(branch))
            _refuse_fork(
                fds[0], f"its scratch folder could not be copied ({error}). Delete files, or raise disk_limit_mb"
            )
            os._exit(1)
        self._greet(fds[0], {})
        return True

    def _greet(self, channel_fd: int, details: Message) -> None:
        self._channel, self._pid = Channel(channel_fd), os.getpid()
        self._channel.send({"op": "hello", "pid": self._pid, **details})

    def _call_host(self, payload: Any) -> Any:
        return self._channel.call(payload)

    def _after_any_fork(self) -> None:
        """The host learns of a worker's death when its channel closes, so no copy may keep it open."""
        self._channel.close()
        self._stdout.capture.forget_threads()
        self._stderr.capture.forget_threads()

    def _folder(self, branch: int) -> str:
        return os.path.join(self._scratch, f"scratch-{branch}")


def _refuse_fork(channel_fd: int, reason: str) -> None:
    os.write(channel_fd, pack({"op": "hello", "error": f"The sandbox could not be forked: {reason}."}))
