"""This package serves environments over OpenEnv's protocol.

A request passes `access`, and is read by a transport: `websocket`, `http_routes` or `json_rpc`. The transport hands it
to `served_environment`, which finds its session in `sessions` and calls the environment through `adapters`.
"""

from rlmenv.server.app import ServerOptions, create_app, create_repl_app
from rlmenv.server.uvicorn_server import Server, listen, run

__all__ = ["Server", "ServerOptions", "create_app", "create_repl_app", "listen", "run"]
