"""The `rlmenv` command, with a module for each subcommand. `flags`, `models` and `output` have what they share."""
