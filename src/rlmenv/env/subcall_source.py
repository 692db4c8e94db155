"""Decide who answers an environment's sub-calls: its callbacks, its own model, or one that a reset names."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

from rlmenv.episode.citations import Citations
from rlmenv.episode.subcalls import SubcallHandler
from rlmenv.errors import ConfigError
from rlmenv.llm.base import LLMClient
from rlmenv.llm.function import FunctionClient
from rlmenv.llm.model_strings import provider_of
from rlmenv.rlm.loop import run_child
from rlmenv.rlm.models import Facts, Model, ModelLike, PriceLike, resolve_client
from rlmenv.rlm.scope import RunOptions, Scope
from rlmenv.rlm.subcalls import Callbacks, SubcallDispatcher

DEFAULT_HOSTED_MODEL = "Qwen/Qwen3.5-9B"

_NO_MODEL = Model(LLMClient())


@dataclass(frozen=True)
class SubcallSource:
    """The models and callbacks that may answer an environment's sub-calls.

    Attributes:
        own: The constructor's model. `plain` and `recursive` are its callbacks.
        hf_token: The token that a reset last gave, as `llm_model` is the name.
        chosen: The model that those two make, which replaces all that the constructor gave.
        offered: On a server, `own` with the names that a client may choose.
    """

    own: Model | None
    plain: Callbacks
    recursive: Callbacks
    hf_token: str | None = field(default=None, repr=False)
    llm_model: str | None = None
    chosen: Model | None = None
    offered: Model | None = None

    @classmethod
    def of(
        cls,
        sub_model: ModelLike | None,
        sub_price: PriceLike | None,
        llm_query_fn: Any,
        llm_batch_fn: Any,
        subcall_fn: Any,
        subcall_batch_fn: Any,
    ) -> "SubcallSource":
        """Check the environment's options of these names."""
        own = None if sub_model is None else Model(resolve_client(sub_model, "sub_model"), stated=Facts.of(sub_price))
        if llm_query_fn is not None:  # As a model it is metered like any other, and can run children.
            own = Model(FunctionClient(llm_query_fn, "llm_query_fn", takes_prompt=True))
        plain = Callbacks.of(llm_query_fn=None, llm_batch_fn=llm_batch_fn)
        return cls(own, plain, Callbacks.of(subcall_fn=subcall_fn, subcall_batch_fn=subcall_batch_fn))

    def after_reset(self, hf_token: str | None, llm_model: str | None) -> "SubcallSource":
        """Apply a local reset's token and model. This raises at once if the model cannot be used."""
        token, name = hf_token or self.hf_token, llm_model or self.llm_model
        if (token, name) == (self.hf_token, self.llm_model):
            return self
        spec = name or os.environ.get("LLM_MODEL") or DEFAULT_HOSTED_MODEL
        has_provider = bool(provider_of(spec))
        chosen = None
        if token or has_provider or not self.is_configured:
            spec = spec if has_provider else f"hf:{spec}"
            chosen = Model(resolve_client(spec, "llm_model", api_key=token if spec.startswith("hf:") else None))
        return replace(self, hf_token=token, llm_model=name, chosen=chosen)

    def after_client_reset(self, hf_token: Any, llm_model: Any, other_models: tuple[str, ...]) -> "SubcallSource":
        """Apply a client's token and model.

        A client's own token buys any model on Inference Providers. The operator's key buys only what is offered.
        """
        if not isinstance(hf_token, str | None) or not isinstance(llm_model, str | None):
            raise ConfigError("hf_token and llm_model must be text.")
        # A blank token must count as none, or the provider's client would fall back on the operator's.
        token, name = (hf_token or "").strip() or self.hf_token, (llm_model or "").strip() or self.llm_model
        if token is None:
            offered = (self.own or _NO_MODEL).offering(other_models)
            if name is not None and not (self.is_configured and name in (offered.label, *other_models)):
                raise ConfigError(f"{offered.refusal(name)} Pass your own hf_token to use it on Inference Providers.")
            return replace(self, llm_model=name, offered=offered)
        if (token, name) == (self.hf_token, self.llm_model):
            return self
        hosted = _hosted_name(name or _hosted_name(os.environ.get("LLM_MODEL", "")) or DEFAULT_HOSTED_MODEL)
        if not hosted:
            raise ConfigError("A client's llm_model names a model on Inference Providers, as in 'ORG/NAME'.")
        chosen = Model(resolve_client(f"hf:{hosted}", "llm_model", api_key=token))
        return replace(self, hf_token=token, llm_model=name, chosen=chosen)

    @property
    def is_configured(self) -> bool:
        """Whether the constructor gave a model or a callback."""
        return bool(self.own or self.plain or self.recursive)

    def scope(self, options: RunOptions, seed: int | None, citations: Citations) -> Scope | None:
        """Begin the tree for one episode's sub-calls, or give `None` if there is nobody to call."""
        if self.chosen is None and not self.is_configured:
            return None
        model = self.chosen or (self.offered or self.own or _NO_MODEL).choose(self.llm_model)
        return replace(Scope.root(options, model, seed=seed), citations=citations)

    def handler(self, scope: Scope | None) -> SubcallHandler | None:
        """Give the handler for the sub-calls in a tree from `scope`."""
        if scope is None:
            return None
        if self.chosen is not None:
            return SubcallDispatcher(scope, run_child)
        return SubcallDispatcher(scope, run_child if self.own else None, self.plain, self.recursive)


def _hosted_name(spec: str) -> str | None:
    """The name of a model on Inference Providers, unless `spec` points anywhere else."""
    name = spec.strip().removeprefix("hf:")
    return None if provider_of(name) else name
