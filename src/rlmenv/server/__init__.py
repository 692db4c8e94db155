"""Serve environments over OpenEnv's protocol."""
