"""Importing this in a zygote starts a thread in each fork, as a profiler that is installed through a .pth file may."""

import _thread
import os
import time

from tests.sandbox.extensions import Relay

__all__ = ["Relay"]

os.register_at_fork(after_in_child=lambda: _thread.start_new_thread(time.sleep, (600,)))
