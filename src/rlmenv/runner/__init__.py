"""The engine's public face: the runner, its conversations, and the blocking backends for sub-calls."""
