"""Tell a sub-call that the infrastructure failed from one that failed by the model's own doing."""

from dataclasses import dataclass

from rlmenv.errors import BudgetExceededError, ContextWindowError, InputError, ModelAccessError, ModelError

_REJECTED_STATUSES = (400, 404)


def is_outage(error: Exception, *, chose_model: bool) -> bool:
    """`chose_model` says that the cell named a model, which it may have made up."""
    if isinstance(error, ContextWindowError | BudgetExceededError | InputError) or type(error) is ModelError:
        return False
    is_rejection = isinstance(error, ModelAccessError | LookupError | ValueError)
    return not (chose_model and (is_rejection or getattr(error, "status_code", None) in _REJECTED_STATUSES))


@dataclass
class Outages:
    """The first outage in a tree. A cell sees it only as an error string, so whoever scores must ask here."""

    first: Exception | None = None

    def note(self, error: Exception, *, chose_model: bool) -> Exception | None:
        """Gives `error` back if it is an outage."""
        if not is_outage(error, chose_model=chose_model):
            return None
        self.first = self.first or error
        return error
