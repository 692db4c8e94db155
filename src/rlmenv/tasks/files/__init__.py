"""Users' files: tasks, and labelled texts."""

from rlmenv.tasks.files.labelled import LabelledFile
from rlmenv.tasks.files.task_rows import read_tasks

__all__ = ["LabelledFile", "read_tasks"]
