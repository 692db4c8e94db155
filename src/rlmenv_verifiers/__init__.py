"""The plugin `rlmenv-verifiers`. verifiers finds a plugin only as a top-level module, by the classes in `__all__`."""

from rlmenv.train.verifiers import RLMEnv, RLMHarness, RLMTaskset

__all__ = ["RLMEnv", "RLMHarness", "RLMTaskset"]
