"""This module defines `Sandbox`, a Python REPL in another process that can undo a failed step."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import time
import weakref
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, InstanceOf

from rlmenv.context import NO_CONTEXT
from rlmenv.errors import InputError, SandboxError, SandboxLostError
from rlmenv.options import Amount, check
from rlmenv.sandbox import holders, launcher
from rlmenv.sandbox.connection import WorkerLostError
from rlmenv.sandbox.guest.protocol import FrameError
from rlmenv.sandbox.limits import SandboxOptions, report_missing_guards
from rlmenv.sandbox.results import CellResult, CellStatus, finished_result, rolled_back_result, unsent_result
from rlmenv.sandbox.step import CallHandler, Step
from rlmenv.sandbox.worker_handle import WorkerHandle, prefork, take_or_spawn

if TYPE_CHECKING:
    from rlmenv.sandbox.guest.protocol import Message

_Seed = Annotated[InstanceOf[Integral], Field(description="a whole number")]

_DEFAULT_OPTIONS = SandboxOptions()
_LOST_STEP_NOTE = "Note: the Python process died just after the previous step, so that step was rolled back.\n"
_START_ATTEMPTS = 4  # The zygote may have just died, or the holder just been evicted.


@dataclasses.dataclass
class _Blame:
    """What tells whether code could have caused a loss. A sandbox shares it with its forks, which can end it too."""

    extension: str | None
    zygote: launcher.Zygote | None = None
    """The one that was running when a cell last began."""
    has_run_code: bool = False


class Sandbox:
    """A sandbox runs cells, one at a time, in a confined worker whose variables outlast any failure of a cell.

    Make one with `open`. It may move between event loops and threads from one call to the next.
    """

    def __init__(
        self, worker: WorkerHandle, options: SandboxOptions, missing_guards: tuple[str, ...], blame: _Blame
    ) -> None:
        self.options = options
        self.missing_guards = missing_guards
        """The guards that are not in force here."""
        self._worker = worker
        self._blame = blame
        self._loss: str | None = None  # Why the sandbox is closed, if its code could have caused that.
        self._cells = 0
        # Each step and each rollback begins a numbered epoch. A cancelled step can leave checkpoints of two epochs.
        self._epochs = itertools.count(1)
        self._settled_epoch = 0  # The last whose outcome the caller has seen.
        self._saved_epoch = 0  # The last of which there is surely a checkpoint.
        self._lost_finished_step = False  # Whether a rollback undid a step that was reported as done.
        self._idle = False  # Whether the worker has said that its checkpoint is made.
        self._killed = False
        self._finalizer = weakref.finalize(self, worker.close)

    @classmethod
    async def open(
        cls,
        options: SandboxOptions = _DEFAULT_OPTIONS,
        *,
        context: Any = NO_CONTEXT,
        seed: int | None = None,
        extension: str | None = None,
        settings: Any = None,
        inputs: Sequence[str] = (),
        shares_folder: bool = False,
    ) -> Sandbox:
        """Start a worker that holds `context`, with `random` seeded by `seed`.

        `extension` names a class, as `package.module:Class`, that the worker builds as
        `Class(namespace, call_host, settings)`. The worker calls its `before_cell(code, filename, payload)`,
        `on_stdout(text)` and `after_cell()`.

        `inputs` are real paths that cells may read, whatever they hold. `shares_folder` allows `open_folder`.
        """
        if seed is not None:
            check("seed", seed, _Seed)
            seed = int(seed)  # NumPy's integers have no JSON form.
        for _ in range(_START_ATTEMPTS):
            try:
                source = await holders.source_of(context, extension)
                server = source.server
                worker = WorkerHandle.spawn(server, options, inputs) if inputs else take_or_spawn(server, options)
                details = {"context": source.context, "seed": seed, "settings": settings, "share_volume": shares_folder}
                ready = await worker.start(details, extension)
                break
            except (WorkerLostError, OSError) as error:
                reason = launcher.last_error(extension) or str(error)
        else:
            raise SandboxError(f"The sandbox's worker could not start: {reason}")
        sandbox = cls(worker, options, tuple(ready["missing"]), _Blame(extension))
        try:
            report_missing_guards(sandbox.missing_guards, options.isolation)
        except BaseException:
            sandbox.close()
            raise
        # Nothing would remove the folder of a preforked worker if the host is killed.
        if not (ready["uses_folder"] or inputs):
            prefork(source.server, options)
        return sandbox

    async def run(
        self, code: str, *, on_call: CallHandler | None = None, timeout_s: float | None = None, payload: Any = None
    ) -> CellResult:
        """Run one cell. `on_call` answers the extension's calls, and `payload` goes to its `before_cell`.

        If `on_call` raises or this call is cancelled, the exception propagates and an unfinished cell is rolled back.

        Raises:
            SandboxLostError: The worker and its checkpoint are both gone, and a cell could have caused that.
            SandboxError: The sandbox was closed, or lost in a way that no cell could cause.
        """
        check("timeout_s", timeout_s, Amount | None)
        if not isinstance(code, str):
            raise InputError(f"A cell's code must be text, not {type(code).__name__}.")
        limit_s = self.options.step_timeout_s if timeout_s is None else timeout_s
        with self._in_use():
            command = {"op": "run", "code": code, "payload": payload}
            result = await self._step(command, limit_s, on_call)
        if self._lost_finished_step:
            self._lost_finished_step = False
            return dataclasses.replace(result, stderr=_LOST_STEP_NOTE + result.stderr)
        return result

    async def fork(self) -> Sandbox:
        """Return a new sandbox with a copy of the variables and scratch folder. Either may outlive the other."""
        with self._in_use():
            await self._until_idle()
            try:
                worker = await self._worker.fork()
            except (WorkerLostError, OSError) as error:
                raise SandboxError(f"The sandbox could not be forked: {error}.") from None
        child = Sandbox(worker, self.options, self.missing_guards, self._blame)
        child._cells, child._lost_finished_step = self._cells, self._lost_finished_step
        return child

    def open_folder(self) -> int:
        """Return a descriptor of the working folder, for the caller to close. Nothing in there can be trusted."""
        try:
            return self._worker.open_folder()
        except OSError as error:
            raise SandboxError(f"The sandbox's folder cannot be opened: {error.strerror}.") from None

    def close(self) -> None:
        """End the worker and all that it started. Any thread may call this; a running step raises `SandboxError`."""
        self._worker.close()
        self._finalizer.detach()

    @property
    def closed(self) -> bool:
        """This is true once the sandbox is closed, or has lost both its worker and its checkpoint."""
        return self._worker.closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        if self._loss is not None:  # A loss that a fork or an earlier question met is still the code's doing.
            raise SandboxLostError(f"The sandbox is closed. {self._loss}")
        with self._worker.in_use():
            yield

    async def _step(self, command: Message, limit_s: float, on_call: CallHandler | None) -> CellResult:
        await self._until_idle()
        began, epoch = time.perf_counter(), next(self._epochs)
        try:
            self._worker.connection.send({**command, "epoch": epoch, "cell": self._cells + 1})
        except FrameError as error:
            return unsent_result(f"ValueError: This cell is too large. {error}")
        self._blame.has_run_code, self._blame.zygote = True, launcher.running_zygote(self._blame.extension)
        self._cells += bool(command["code"])  # A payload alone must not renumber the cells in later tracebacks.
        self._idle = False
        step, status = Step(self._worker, limit_s, on_call), CellStatus.CRASHED
        try:
            message = await step.last_message()
            if message["op"] == "done":
                result = finished_result(message, self.options, limit_s, time.perf_counter() - began)
                self._settled_epoch = epoch
                return result
            if message["op"] == "out_of_memory":
                status = CellStatus.MEMORY
        except WorkerLostError:
            pass
        finally:
            if self._settled_epoch != epoch:
                self._kill()
            await step.finish()
        if step.timed_out and status is CellStatus.CRASHED:
            status = CellStatus.TIMEOUT
        ready = await self._roll_back()
        return rolled_back_result(status, ready, self.options, limit_s, time.perf_counter() - began)

    async def _until_idle(self) -> None:
        """Wait for the checkpoint of the last step, so that the next one can always be undone."""
        if not self._killed:
            try:
                return await self._await_checkpoint()
            except WorkerLostError:  # A thread that an earlier cell left behind ended or froze the worker.
                self._kill()
        await self._roll_back()
        try:
            await self._await_checkpoint()
        except WorkerLostError as error:
            raise self._close_as_lost(str(error)) from None

    async def _await_checkpoint(self) -> None:
        if not self._idle:
            await self._worker.expect_idle()
            self._idle, self._saved_epoch = True, self._settled_epoch
        self._worker.connection.check_idle()

    def _kill(self) -> None:
        self._killed, self._idle = True, False
        self._worker.kill()

    async def _roll_back(self) -> Message:
        settled, self._settled_epoch = self._settled_epoch, next(self._epochs)
        try:
            ready = await self._worker.wake_checkpoint(self._saved_epoch, self._settled_epoch)
        except WorkerLostError:
            raise self._close_as_lost("its checkpoint is gone too") from None
        except OSError as error:  # The host itself has run short of descriptors or memory.
            self.close()
            raise SandboxError(f"The sandbox's checkpoint could not be woken: {error}.") from None
        except BaseException:
            self.close()
            raise
        self._killed = False
        self._lost_finished_step |= ready.get("epoch") == self._saved_epoch != settled
        return ready

    def _close_as_lost(self, reason: str) -> SandboxError:
        if self.closed:
            return SandboxError("The sandbox was closed while it ran.")
        self.close()
        message = f"The sandbox's worker was lost along with its variables: {reason}. Start a new episode."
        # Whatever killed the zygote is the likelier cause. A cell cannot do that, if its signals are confined.
        zygote = self._blame.zygote
        is_external = zygote is not None and zygote.has_died() and "signals" not in self.missing_guards
        if is_external or not self._blame.has_run_code:
            return SandboxError(message)
        self._loss = message
        return SandboxLostError(message)
