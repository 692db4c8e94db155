"""Tasks with verifiable answers: seeded families of any size, and users' own files."""

from rlmenv.tasks.families import FAMILIES, SPLITS
from rlmenv.tasks.loader import load_tasks, task_from_id
from rlmenv.tasks.metrics import METRICS
from rlmenv.tasks.sizes import format_size, parse_size
from rlmenv.tasks.spec import ContextSource, TaskSpec
from rlmenv.tasks.taskset import TaskSet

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
