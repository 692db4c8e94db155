"""The one place that gives a failure its kind, and so decides whether it is the policy's or an outage."""

import asyncio
from dataclasses import dataclass, field

from rlmenv import errors
from rlmenv.errors import FailureKind, SubcallError, describe

_KINDS: dict[type[BaseException], FailureKind] = {
    errors.ContextWindowError: FailureKind.CONTEXT_WINDOW,
    errors.AccountLimitError: FailureKind.REFUSED,  # A policy can send so much, so it is no outage.
    errors.BudgetExceededError: FailureKind.BUDGET,
    errors.InputError: FailureKind.INPUT,
    errors.WrongAnswerTypeError: FailureKind.WRONG_TYPE,
    asyncio.CancelledError: FailureKind.CANCELLED,
    errors.SandboxLostError: FailureKind.SANDBOX_LOST,
    errors.ModelUnavailableError: FailureKind.MODEL_UNAVAILABLE,
    errors.NoReplyError: FailureKind.NO_REPLY,
    errors.ModelAccessError: FailureKind.MODEL_ACCESS,
    errors.ConfigError: FailureKind.CONFIG,
    errors.SandboxError: FailureKind.SANDBOX,
    errors.TraceWriteError: FailureKind.STORAGE,
}
# A function may meet a name that it does not know in any way at all: it may raise anything, or return `None`.
_FROM_A_WRONG_NAME = (FailureKind.MODEL_ACCESS, FailureKind.CONFIG, FailureKind.NO_REPLY, FailureKind.UNEXPECTED)
_DIAGNOSIS = "_rlmenv_diagnosis"
_RESOURCE_ERRORS = (
    TimeoutError,
    MemoryError,
    PermissionError,
    FileNotFoundError,
    OSError,
    BlockingIOError,
    ModuleNotFoundError,
)


@dataclass(frozen=True)
class Failure:
    """A failure's kind and message, with its exception if it had one."""

    kind: FailureKind
    message: str
    exception: Exception | None = field(default=None, compare=False)

    @classmethod
    def of(cls, error: Exception | SubcallError, *, cell_named_model: bool = False) -> "Failure":
        """Classify an exception or a failed sub-call.

        A model that a cell named may be one that it made up, so that failure is the cell's unless the service is known
        to have failed.
        """
        if isinstance(error, SubcallError):
            kind = error.kind or (FailureKind.REFUSED if error.outage is None else kind_of(error.outage))
            return cls(kind, error.removeprefix("Error: "), error.outage)
        kind = kind_of(error)
        if cell_named_model and kind in _FROM_A_WRONG_NAME and diagnosis_of(error) is None:
            kind = FailureKind.UNKNOWN_MODEL
        return cls(kind, str(error) if kind is FailureKind.WRONG_TYPE else describe(error), error)

    def as_error(self) -> Exception:
        """Give an exception with this failure's owner."""
        if self.exception is not None:
            return self.exception
        return errors.NoReplyError(self.message) if self.kind.is_outage else errors.ModelError(self.message)

    def as_reply(self) -> SubcallError:
        """Give the text that a cell gets for this failure."""
        return SubcallError(self.message, self.exception if self.kind.is_outage else None, self.kind)


@dataclass
class Outages:
    """The first outage in a tree of runs. A cell sees it only as text, so the episode's result must report it."""

    first: Failure | None = None

    def note(self, failure: Failure) -> None:
        """Keep `failure` if it is the first outage."""
        if self.first is None and failure.kind.is_outage:
            self.first = failure


def kind_of(error: BaseException) -> FailureKind:
    """Give the kind of an exception on the host."""
    if (diagnosis := diagnosis_of(error)) is not None and not diagnosis.is_outage:
        return diagnosis
    if type(error) is errors.ModelError:  # Its subclasses have causes of their own.
        return FailureKind.REFUSED
    return next((kind for cls, kind in _KINDS.items() if isinstance(error, cls)), FailureKind.UNEXPECTED)


def set_diagnosis(error: BaseException, kind: FailureKind | None) -> None:
    """Record what a failed model call showed of its cause, where the exception's type cannot say.

    A kind of the policy's becomes the exception's kind. An outage's kind says only that the service failed, and so
    that neither the prompt nor the model's name is to blame.
    """
    if kind is not None:
        vars(error)[_DIAGNOSIS] = kind


def diagnosis_of(error: BaseException) -> FailureKind | None:
    """Give what `set_diagnosis` recorded."""
    return vars(error).get(_DIAGNOSIS)


def kind_of_cell_exception(line: str) -> FailureKind:
    """Give the kind of an exception in a cell, from the last line of Python's traceback."""
    is_resource = any(exception_name(line) == error.__name__ for error in _RESOURCE_ERRORS)
    return FailureKind.RESOURCE if is_resource else FailureKind.EXCEPTION


def exception_name(line: str) -> str:
    """Give the class that the last line of a traceback names, as in `KeyError: 'x'`."""
    return line.partition(":")[0]
