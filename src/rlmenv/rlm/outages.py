"""Tell a sub-call that the infrastructure failed from one that failed by the model's own doing."""

from dataclasses import dataclass

from rlmenv.errors import BudgetExceededError, ConfigError, ContextWindowError, InputError, ModelAccessError, ModelError


def is_outage(error: Exception, *, chose_model: bool) -> bool:
    """`chose_model` says that the cell named a model, which it may have made up."""
    if isinstance(error, ContextWindowError | BudgetExceededError | InputError) or type(error) is ModelError:
        return False
    return not (chose_model and isinstance(error, ModelAccessError | ConfigError))


@dataclass
class Outages:
    """The first outage in a tree. A cell sees it only as an error string, so whoever scores must ask here."""

    first: Exception | None = None

    def note(self, error: Exception, *, chose_model: bool) -> None:
        if self.first is None and is_outage(error, chose_model=chose_model):
            self.first = error
