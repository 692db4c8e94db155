"""This package generates seeded families of tasks.

A family works out each answer from a small plan, and writes the context only when it is asked for.
"""

from rlmenv.tasks.families.building_blocks import SPLITS, TaskParams
from rlmenv.tasks.families.registry import FAMILIES, FamilyTasks

__all__ = ["FAMILIES", "SPLITS", "FamilyTasks", "TaskParams"]
