"""Confining the worker."""

import os
from typing import Any


def prepare() -> None:
    pass


def confine(options: dict[str, Any], folder: str) -> tuple[str, bool, list[str]]:
    os.mkdir(folder, 0o700)
    return folder, True, []
