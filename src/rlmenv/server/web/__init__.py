"""The playground at `/web`: static files that talk to `/ws` like any other client."""
