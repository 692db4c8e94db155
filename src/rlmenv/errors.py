"""The errors that rlmenv raises, and the kinds of failure that its events and traces carry.

Sandbox workers import this module, so it imports nothing else of ours.
"""

from enum import StrEnum


class FailureKind(StrEnum):
    """The kind of a failure. Code decides by this, and never by a failure's message.

    The kinds for which `is_outage` is true are the infrastructure's, and leave an episode with no reward. The others
    are the policy's own doing, and are scored.

    Attributes:
        EXCEPTION: A cell or a tool raised an exception.
        RESOURCE: A cell raised because it lacked a file, a package, a permission, memory or time.
        STEP_TIMEOUT: The sandbox stopped a cell at its time limit.
        MEMORY: The sandbox stopped a cell at its memory limit.
        CRASH: A cell ended its own process.
        SANDBOX_LOST: A cell ended or froze its whole sandbox, so that the episode could not go on.
        WRONG_TYPE: An answer was too long, or an answer or a reply did not fit its `output_type`.
        NO_ANSWER: A run used up its turns.
        TIMEOUT: A run or a child reached its deadline.
        BUDGET: The tree's calls, tokens, dollars or children ran out.
        BATCH_LIMIT: A batch asked for more children than one batch may start.
        CONTEXT_WINDOW: A prompt did not fit the model's window.
        REFUSED: A model or its provider refused a prompt, or the token limit left no reply to it.
        UNKNOWN_MODEL: A cell named a model that cannot be used.
        INPUT: A context cannot be used.
        CANCELLED: Whoever was waiting gave up.
        MODEL_UNAVAILABLE: An outage: a model could not be reached, or did not reply in time.
        NO_REPLY: An outage: a sub-model returned something other than text, or a batch lost a reply.
        MODEL_ACCESS: An outage: the key or the model's name was rejected.
        CONFIG: An outage: an option is invalid, or something that it needs is missing.
        SANDBOX: An outage: the sandbox itself failed.
        RUBRIC: An outage: the rubric raised or gave only a fallback, and not because of what the policy did.
        STORAGE: An outage: the trace could not be written.
        UNEXPECTED: An outage: any other exception, such as one from a user's own function.
        UNKNOWN: A trace recorded no kind, or one from a later release.
    """

    EXCEPTION = "exception"
    RESOURCE = "resource"
    STEP_TIMEOUT = "step_timeout"
    MEMORY = "memory"
    CRASH = "crash"
    SANDBOX_LOST = "sandbox_lost"
    WRONG_TYPE = "wrong_type"
    NO_ANSWER = "no_answer"
    TIMEOUT = "timeout"
    BUDGET = "budget"
    BATCH_LIMIT = "batch_limit"
    CONTEXT_WINDOW = "context_window"
    REFUSED = "refused"
    UNKNOWN_MODEL = "unknown_model"
    INPUT = "input"
    CANCELLED = "cancelled"

    MODEL_UNAVAILABLE = "model_unavailable"
    NO_REPLY = "no_reply"
    MODEL_ACCESS = "model_access"
    CONFIG = "config"
    SANDBOX = "sandbox"
    RUBRIC = "rubric"
    STORAGE = "storage"
    UNEXPECTED = "unexpected"

    UNKNOWN = "unknown"

    @property
    def is_outage(self) -> bool:
        """Whether the infrastructure failed, and not the policy."""
        passing = (self.MODEL_UNAVAILABLE, self.NO_REPLY, self.SANDBOX, self.RUBRIC, self.UNEXPECTED)
        return self.is_permanent or self in passing

    @property
    def is_permanent(self) -> bool:
        """Whether every other episode would fail in the same way, so that `evaluate` and `RLMRollouts` stop."""
        return self in (self.MODEL_ACCESS, self.CONFIG, self.STORAGE)

    @classmethod
    def _missing_(cls, value: object) -> "FailureKind":
        return cls.UNKNOWN


class RLMEnvError(Exception):
    """The base of every error that rlmenv raises on purpose. Its message names the cause and the fix."""


class ConfigError(RLMEnvError, ValueError):
    """An option is invalid, or something that it needs (a credential, a package, a price) is missing."""


class InputError(RLMEnvError, ValueError):
    """A context or an input file cannot be used."""


class ModelError(RLMEnvError):
    """A model call failed."""


class ModelUnavailableError(ModelError):
    """A model call failed for a passing reason that outlasted the retries: no connection, a rate limit, overload."""


class ModelTimeoutError(ModelUnavailableError):
    """A model gave no reply in time. The provider may still bill for the call."""


class NoReplyError(ModelError):
    """A model returned something other than text, or a batch lost a reply. An empty string is a reply."""


class ModelAccessError(ModelError):
    """The endpoint rejected the key, or does not offer this model. No call can succeed."""


class ContextWindowError(ModelError):
    """The prompt does not fit the model's window."""


class AccountLimitError(ModelError):
    """One call is larger than the account's tokens per minute, so no wait would let it through."""


class BudgetExceededError(RLMEnvError):
    """The ledger refused a call or a child run."""


class SandboxError(RLMEnvError, RuntimeError):
    """The sandbox itself failed. A failing cell is a result, not this error."""


class SandboxLostError(SandboxError):
    """The code in a sandbox has ended or frozen it beyond recovery."""


class EpisodeError(RLMEnvError, RuntimeError):
    """An episode was used before it began or after it ended."""


class TraceWriteError(RLMEnvError):
    """The trace cannot take another event, so the run stops rather than pay for calls that would be lost."""


class WrongAnswerTypeError(ValueError):
    """An answer does not have the wanted type. The message is for the model."""


class SubcallError(str):
    """The text that a failed or refused sub-call returns in place of a reply. It starts with `Error: `.

    A cell sees only the text.

    Attributes:
        outage: The infrastructure's exception, if that was the cause.
        kind: The kind of the failure. In an error that you make, it is `None`, and follows from `outage`.
    """

    outage: Exception | None
    kind: FailureKind | None

    def __new__(cls, reason: str, outage: Exception | None = None, kind: FailureKind | None = None) -> "SubcallError":
        self = super().__new__(cls, "Error: " + reason.removeprefix("Error: "))
        self.outage, self.kind = outage, kind
        return self


class _NoText(str):
    __slots__ = ()


NO_TEXT: str = _NoText()
"""The text of a reply that had none, as when a function returns `None`. It equals "", so test for it with `is`."""


def describe_with_notes(error: BaseException) -> str:
    """Describe an error on one line with its notes, which say in which rubric it was raised."""
    return " ".join([describe(error), *getattr(error, "__notes__", ())])


def describe(error: BaseException) -> str:
    """Describe an error on one line. Ours explain themselves, and others need their type."""
    message = " ".join(str(error).split())
    if isinstance(error, RLMEnvError):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def install_command(extra: str) -> str:
    """Return the command that installs an extra, worded for a message."""
    return f'`pip install ".[{extra}]"` in the rlmenv folder'
