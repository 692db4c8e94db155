"""The playground at `/web`: static files that talk to `/ws` like any other client."""

from rlmenv.server.web.routes import playground_routes

__all__ = ["playground_routes"]
