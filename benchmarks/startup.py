"""Importing rlmenv beside importing OpenEnv's rubrics, and the command's help: `python benchmarks/startup.py`.

Each is a whole fresh process with its bytecode compiled. They take turns. Exits with 1 if the import misses its target.
"""

import os
import statistics
import subprocess
import sys
import time

ROUNDS = 9
TIMES_FASTER = 12
OURS, PEER = "from rlmenv import Rubric, LocalREPLEnv", "import openenv.core.rubrics"
COMMANDS = {
    "an empty script": ["-c", ""],
    OURS: ["-c", OURS],
    PEER: ["-c", PEER],
    "rlmenv --help": ["-m", "rlmenv", "--help"],
    "rlmenv ask --help": ["-m", "rlmenv", "ask", "--help"],
}


def seconds(arguments):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)
    return time.perf_counter() - began


def main():
    rounds = [{name: seconds(arguments) for name, arguments in COMMANDS.items()} for _ in range(ROUNDS + 1)][1:]
    medians = {name: statistics.median(times[name] for times in rounds) for name in COMMANDS}
    for name, median in medians.items():
        print(f"{name:<42} {median:.2f} s")
    ratio = medians[PEER] / medians[OURS]
    print(f"{'met   ' if ratio >= TIMES_FASTER else 'MISSED'} import: {ratio:.1f}x faster, at least {TIMES_FASTER}x")
    sys.exit(ratio < TIMES_FASTER)


if __name__ == "__main__":
    main()
