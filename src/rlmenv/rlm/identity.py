"""What tells one model from another in a cache: all that shapes its replies, and none of its credentials."""

import os
from argparse import Namespace
from collections.abc import Mapping
from configparser import RawConfigParser
from typing import Any, TypeGuard

from rlmenv.context import digest
from rlmenv.llm.base import LLMClient
from rlmenv.llm.function import FunctionClient
from rlmenv.llm.hosted import HostedClient
from rlmenv.llm.local import LocalClient
from rlmenv.rubrics.fingerprint import _Reader
from rlmenv.trace.credentials import is_credential_header

# A user's model may keep a log or a counter. So the state in which a run left it has the identity that it began with.
_LEFT_BY_RUNS: dict[str, str] = {}


def identity_of(client: LLMClient) -> str:
    """Give a digest that only clients which reply alike share. This blocks."""
    if not _is_ours(client):
        state = _state_of(client)
        return _LEFT_BY_RUNS.get(state, state)
    options = vars(client.request_options) | {"headers": _without_credentials(client.request_options.headers or {})}
    settings = [type(client).__name__, client.model, client.system_prompt, client.temperature, client.max_tokens]
    if isinstance(client, HostedClient):
        return digest([*settings, options, str(client._address), _without_credentials(client._address.query)])
    return digest([*settings, options, client._dtype, _weights(client._source)])


def note_end_of_run(client: LLMClient, identity: str) -> None:
    """Record that whatever changed in a user's model during a run has not made it another model."""
    if not _is_ours(client):
        _LEFT_BY_RUNS[_state_of(client)] = identity


def _is_ours(client: object) -> TypeGuard[HostedClient | LocalClient]:
    return isinstance(client, HostedClient | LocalClient) and type(client).__module__.startswith("rlmenv.")


def _without_credentials(fields: Mapping[str, str]) -> list[tuple[str, str]]:
    return sorted((name, value) for name, value in fields.items() if not is_credential_header(name))


def _weights(source: str) -> list[tuple[str, int, int]]:
    """Training may write new weights to the same folder, and a hub's model may get a new revision."""
    from huggingface_hub import try_to_load_from_cache

    config = os.path.join(source, "config.json")
    found = config if os.path.isdir(source) else try_to_load_from_cache(source, "config.json")
    files = list(os.scandir(os.path.dirname(os.path.abspath(found)))) if isinstance(found, str) else []
    return sorted((file.path, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file())


def _state_of(client: LLMClient) -> str:
    model: Any = client.callback.function if isinstance(client, FunctionClient) else client
    module = str(getattr(model, "__module__", ""))
    return digest([module, _ModelReader(module).read(model)])


class _ModelReader(_Reader):
    """A model is read as a rubric is, but its addresses count, and so does its own package if that is installed."""

    def __init__(self, module: str) -> None:
        super().__init__()
        self._packages.add(module.partition(".")[0])

    def _add_members(self, name: str, members: Mapping[str, Any]) -> list[str]:
        addresses = {f"{key}:": str(value) for key, value in members.items() if key.lower().endswith("base_url")}
        return super()._add_members(name, {**members, **addresses})

    def _attributes(self, value: object) -> dict[str, Any]:
        if _is_ours(value):
            return {"identity": identity_of(value)}
        if isinstance(value, Namespace):  # A script's settings, in these two forms, often name its model.
            return dict(vars(value))
        if isinstance(value, RawConfigParser):
            return {section: dict(entries) for section, entries in value.items()}
        address = {"base_url": getattr(value, "base_url", None)} if hasattr(type(value), "base_url") else {}
        return super()._attributes(value) | address
