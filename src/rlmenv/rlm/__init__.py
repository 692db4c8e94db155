"""The engine: one run of a task, its strategies, its model calls and its children."""
