"""Decide who answers an environment's sub-calls: its callbacks, its own model, or one that a reset names."""

import os
from dataclasses import dataclass, field, replace
from typing import Any

from rlmenv.env.offered import OfferedModel
from rlmenv.episode.subcalls import SubcallHandler
from rlmenv.errors import ConfigError
from rlmenv.llm.base import LLMClient
from rlmenv.llm.factory import load_model, provider_of
from rlmenv.llm.function import FunctionClient
from rlmenv.rlm.callbacks import CallbackPair, CallbackSubcalls
from rlmenv.rlm.loop import run_child
from rlmenv.rlm.model import Model
from rlmenv.rlm.options import RunOptions
from rlmenv.rlm.scope import Scope
from rlmenv.rlm.subcalls import Subcalls

DEFAULT_HOSTED_MODEL = "Qwen/Qwen3.5-9B"

_NO_MODEL = Model(LLMClient())


@dataclass(frozen=True)
class SubcallSource:
    """What the constructor gave, and the token and model that resets have given since."""

    own: Model | None
    plain: CallbackPair
    recursive: CallbackPair
    hf_token: str | None = field(default=None, repr=False)
    llm_model: str | None = None
    chosen: Model | None = None
    offered: OfferedModel | None = None

    @classmethod
    def of(
        cls, sub_model: Model | None, llm_query_fn: Any, llm_batch_fn: Any, subcall_fn: Any, subcall_batch_fn: Any
    ) -> "SubcallSource":
        if llm_query_fn is not None:  # As a model it is metered like any other, and can run children.
            sub_model = Model(FunctionClient(llm_query_fn, "llm_query_fn", takes_prompt=True))
        plain = CallbackPair.of(llm_query_fn=None, llm_batch_fn=llm_batch_fn)
        return cls(sub_model, plain, CallbackPair.of(subcall_fn=subcall_fn, subcall_batch_fn=subcall_batch_fn))

    def after_reset(self, hf_token: str | None, llm_model: str | None) -> "SubcallSource":
        """Raises at once if the named model cannot be used."""
        token, name = hf_token or self.hf_token, llm_model or self.llm_model
        if (token, name) == (self.hf_token, self.llm_model):
            return self
        spec = name or os.environ.get("LLM_MODEL") or DEFAULT_HOSTED_MODEL
        has_provider = bool(provider_of(spec))
        chosen = None
        if token or has_provider or not self.is_configured:
            spec = spec if has_provider else f"hf:{spec}"
            chosen = Model(load_model(spec, api_key=token if spec.startswith("hf:") else None))
        return replace(self, hf_token=token, llm_model=name, chosen=chosen)

    def after_client_reset(self, hf_token: Any, llm_model: Any, other_models: tuple[str, ...]) -> "SubcallSource":
        """A client's own token buys any model on Inference Providers. The operator's key buys only what is offered."""
        if not isinstance(hf_token, str | None) or not isinstance(llm_model, str | None):
            raise ConfigError("hf_token and llm_model must be text.")
        # A blank token must count as none, or the provider's client would fall back on the operator's.
        token, name = (hf_token or "").strip() or self.hf_token, (llm_model or "").strip() or self.llm_model
        if token is None:
            offered = OfferedModel.among(self.own or _NO_MODEL, other_models)
            if name is not None and not (self.is_configured and offered.offers(name)):
                raise ConfigError(f"{offered.refusal(name)} Pass your own hf_token to use it on Inference Providers.")
            return replace(self, llm_model=name, offered=offered)
        if (token, name) == (self.hf_token, self.llm_model):
            return self
        hosted = _hosted_name(name or _hosted_name(os.environ.get("LLM_MODEL", "")) or DEFAULT_HOSTED_MODEL)
        if not hosted:
            raise ConfigError("A client's llm_model names a model on Inference Providers, as in 'ORG/NAME'.")
        chosen = Model(load_model(f"hf:{hosted}", api_key=token))
        return replace(self, hf_token=token, llm_model=name, chosen=chosen)

    @property
    def is_configured(self) -> bool:
        return bool(self.own or self.plain or self.recursive)

    def scope(self, options: RunOptions, seed: int | None = None) -> Scope | None:
        """A fresh ledger for one episode, or `None` if there is nobody to call."""
        if self.chosen is None and not self.is_configured:
            return None
        model = self.chosen or (self.offered or self.own or _NO_MODEL).named(self.llm_model)
        return Scope.root(options, model, seed=seed)

    def handler(self, scope: Scope | None) -> SubcallHandler | None:
        if scope is None:
            return None
        engine = Subcalls(scope, run_child) if self.chosen or self.own else None
        if self.chosen or not (self.plain or self.recursive):
            return engine
        callbacks = CallbackSubcalls(scope, self.plain, self.recursive, engine)
        return callbacks if self.offered is None else self.offered.guarding(callbacks)


def _hosted_name(spec: str) -> str | None:
    """The name of a model on Inference Providers, unless `spec` points anywhere else."""
    name = spec.strip().removeprefix("hf:")
    return None if provider_of(name) else name
