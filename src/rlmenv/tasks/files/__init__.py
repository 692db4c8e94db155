"""This package reads users' files of tasks and of labelled texts."""

from rlmenv.tasks.files.labelled_file import LabelledFile
from rlmenv.tasks.files.task_file import read_tasks

__all__ = ["LabelledFile", "read_tasks"]
