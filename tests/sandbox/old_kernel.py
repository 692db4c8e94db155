"""Importing this in a zygote makes it confine workers as on Linux 5.13, with the first version of Landlock."""

from rlmenv.sandbox.guest import landlock
from tests.sandbox.extensions import Relay

__all__ = ["Relay"]

landlock.version = lambda: 1
