"""Run Python in another process. Workers import this package, so it re-exports nothing."""
