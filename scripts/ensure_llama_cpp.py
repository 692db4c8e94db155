"""Find llama.cpp's server for the real-model tests, or install conda-forge's build into the virtual environment."""

import shutil
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.llama_cpp import INSTALLED, find_llama_server

PACKAGE = "llama.cpp=9222=cpu*"
INSTALLERS = ("micromamba", "mamba", "conda")


def install():
    if installer := next(filter(shutil.which, INSTALLERS), None):
        source = ["--override-channels", "--channel", "conda-forge"]
        command = [installer, "create", "--yes", "--quiet", "--prefix", str(INSTALLED), *source, PACKAGE]
        print("Running", " ".join(command), flush=True)
        subprocess.run(command, check=False)  # Whether a server is there afterwards decides.


def main():
    if find_llama_server() is None:
        install()
    if (found := find_llama_server()) is None:
        return "llama.cpp could not be installed. Put its llama-server on PATH, or micromamba, which can install it."
    print(f"Real-model tests will use {found}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
