"""One single-use episode. Workers import this package, so it re-exports nothing."""
