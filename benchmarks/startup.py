"""Time importing rlmenv beside importing OpenEnv's rubrics, and `rlmenv --help` beside importing typer alone.

    python benchmarks/startup.py [--rounds N]

Each is a whole fresh process with its bytecode compiled, and they take turns. It exits with 1 if a process fails or a
ratio misses its target.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

TIMES_FASTER = 12
TIMES_THE_FLOOR = 3

IMPORT, PEER = "from rlmenv import Rubric, LocalREPLEnv", "import openenv.core.rubrics"
HELP, FLOOR = "rlmenv --help", "import typer"
COMMANDS = {
    "an empty script": ["-c", ""],
    IMPORT: ["-c", IMPORT],
    PEER: ["-c", PEER],
    FLOOR: ["-c", FLOOR],
    HELP: ["-m", "rlmenv", "--help"],
    "rlmenv ask --help": ["-m", "rlmenv", "ask", "--help"],
}


def seconds(arguments):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=9)
    count = parser.parse_args().rounds
    # The first round compiles the bytecode, and does not count.
    rounds = [{name: seconds(arguments) for name, arguments in COMMANDS.items()} for _ in range(count + 1)][1:]
    medians = {name: statistics.median(times[name] for times in rounds) for name in COMMANDS}
    for name, median in medians.items():
        print(f"{name:<42} {median:.2f} s")

    faster, slower = medians[PEER] / medians[IMPORT], medians[HELP] / medians[FLOOR]
    verdicts = {
        f"import: {faster:.1f}x faster than OpenEnv, at least {TIMES_FASTER}x": faster >= TIMES_FASTER,
        f"help: {slower:.1f}x typer's import, at most {TIMES_THE_FLOOR}x": slower <= TIMES_THE_FLOOR,
    }
    for text, is_met in verdicts.items():
        print("met   " if is_met else "MISSED", text)
    return 0 if all(verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
