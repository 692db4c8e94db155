"""The `Environment` base and the resettable REPL environment."""
