"""This package holds the clients for a server that speaks OpenEnv's protocol."""

from rlmenv.client.env_client import EnvClient, SyncEnvClient
from rlmenv.client.errors import CapacityError, MessageTooLargeError, ReplyTimeoutError, ServerError, SessionLostError
from rlmenv.client.repl import REPLEnv, SyncREPLEnv

__all__ = [
    "CapacityError",
    "EnvClient",
    "MessageTooLargeError",
    "REPLEnv",
    "ReplyTimeoutError",
    "ServerError",
    "SessionLostError",
    "SyncEnvClient",
    "SyncREPLEnv",
]
