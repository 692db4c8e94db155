"""Landlock alone, without the filter that backs it up, on canaries that the test makes."""

import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from rlmenv.sandbox.guest import landlock

PRELUDE = """
import json, os, socket, sys
from rlmenv.sandbox.guest import confinement, landlock
assert confinement.drop_privileges()
"""
ATTEMPTS = """
landlock.restrict(int(sys.argv[1]), ["readable"], ["scratch"])
def works(attempt):
    try:
        exec(attempt)
    except OSError:
        return False
    return True
print(json.dumps({attempt: works(attempt) for attempt in sys.argv[2:]}))
"""


@pytest.mark.parametrize("abi", range(1, landlock.version() + 1))
def test_each_version_enforces_the_rights_that_it_has(abi):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/listener")
        listener.listen()
        Path(folder, "scratch/inner").mkdir(parents=True)
        for name in ("readable", "hidden"):
            Path(folder, name).touch()
        expected = {
            "open('readable')": True,
            "open('readable', 'a')": False,
            "open('hidden')": False,
            "open('scratch/new', 'w')": True,
            "os.rename('scratch/new', 'scratch/inner/new')": abi >= 2,
            "os.truncate('readable', 0)": abi < 3,
            "os.kill(os.getppid(), 0)": abi < 6,
            "socket.socket(socket.AF_UNIX).connect('listener')": abi < 9,
        }
        command = [sys.executable, "-c", PRELUDE + ATTEMPTS, str(abi), *expected]
        assert json.loads(subprocess.check_output(command, cwd=folder)) == expected


def test_too_many_nested_sandboxes_are_named_as_the_cause():
    program = PRELUDE + "for _ in range(100): landlock.restrict(1, ['/'], [])"
    assert (
        "already inside too many"
        in subprocess.run([sys.executable, "-c", program], capture_output=True).stderr.decode()
    )
