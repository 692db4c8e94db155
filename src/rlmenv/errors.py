"""Errors, named for the boundary that failed. Workers import this module, so it imports nothing."""


class RLMEnvError(Exception):
    """Base of every error that rlmenv raises on purpose. Its message names the cause and the fix."""


class ConfigError(RLMEnvError, ValueError):
    """An option is invalid, or something that it needs (a credential, a package, a price) is missing."""


class InputError(RLMEnvError, ValueError):
    """A context or an input file cannot be used."""


class ModelError(RLMEnvError):
    """A model call failed."""


class ModelUnavailableError(ModelError):
    """A passing failure that outlasted the retries: no connection, a rate limit, an overloaded server."""


class ModelTimeoutError(ModelUnavailableError):
    """No reply came in time. The provider may still bill for the call."""


class ModelAccessError(ModelError):
    """The endpoint rejected the key, or does not offer this model. No call can succeed."""


class ContextWindowError(ModelError):
    """The prompt does not fit the model's window."""


class BudgetExceededError(RLMEnvError):
    """The ledger refused a call or a child run."""


class SandboxError(RLMEnvError, RuntimeError):
    """The sandbox itself failed. A failing cell is a result, not this error."""


class EpisodeError(RLMEnvError, RuntimeError):
    """An episode was used before it began or after it ended."""


class SubcallError(str):
    """What a failed or refused sub-call returns in place of a reply: text that starts with `Error: `.

    Attributes:
        outage: The infrastructure's failure, if that was the cause. A cell never sees it.
    """

    outage: Exception | None

    def __new__(cls, reason: str, outage: Exception | None = None) -> "SubcallError":
        self = super().__new__(cls, reason if reason.startswith("Error: ") else f"Error: {reason}")
        self.outage = outage
        return self


def describe(error: BaseException) -> str:
    """One line for an error. Ours explain themselves; others need their type."""
    message = " ".join(str(error).split())
    if isinstance(error, RLMEnvError):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
