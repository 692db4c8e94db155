"""Serve environments over OpenEnv's protocol."""

from rlmenv.server.app import create_app, create_repl_app
from rlmenv.server.options import ServerOptions
from rlmenv.server.running import Server, listen, run

__all__ = ["Server", "ServerOptions", "create_app", "create_repl_app", "listen", "run"]
