"""This package provides tasks with verifiable answers, from seeded families or from users' own files."""

from rlmenv.tasks.families import FAMILIES, SPLITS
from rlmenv.tasks.load_options import format_size, parse_size
from rlmenv.tasks.loader import load_tasks, task_from_id
from rlmenv.tasks.metrics import METRICS
from rlmenv.tasks.taskset import ContextSource, TaskSet, TaskSpec

__all__ = [
    "FAMILIES",
    "METRICS",
    "SPLITS",
    "ContextSource",
    "TaskSet",
    "TaskSpec",
    "format_size",
    "load_tasks",
    "parse_size",
    "task_from_id",
]
