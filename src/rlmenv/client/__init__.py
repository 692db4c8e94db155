"""This package holds the clients for a server that speaks OpenEnv's protocol."""

from rlmenv.client.env_client import EnvClient, SyncEnvClient
from rlmenv.client.errors import CapacityError, ServerError, SessionLostError
from rlmenv.client.repl import REPLEnv, SyncREPLEnv

__all__ = ["CapacityError", "EnvClient", "REPLEnv", "ServerError", "SessionLostError", "SyncEnvClient", "SyncREPLEnv"]
