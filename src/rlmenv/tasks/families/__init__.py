"""Seeded families of tasks. Each knows its answer from a small plan, and writes the context only when asked."""

from rlmenv.tasks.families.catalogue import FAMILIES, FamilyTasks
from rlmenv.tasks.families.recipe import SPLITS, Recipe

__all__ = ["FAMILIES", "SPLITS", "FamilyTasks", "Recipe"]
