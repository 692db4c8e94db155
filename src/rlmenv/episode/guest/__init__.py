"""This package is the REPL's side of an episode. It runs in the sandbox, so every fork pays for what it imports."""
