"""Ask a question about a folder of Python's own modules, and check the answer against a count made here."""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

QUESTION = "I am clearing out old APIs. Which file has the most uses of DeprecationWarning?"


def main() -> int:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    expected = max(modules, key=lambda module: module.read_bytes().count(b"DeprecationWarning")).name
    megabytes = sum(module.stat().st_size for module in modules) / 1e6
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "stdlib")
        folder.mkdir()
        for module in modules:
            shutil.copy(module, folder)
        print(f"Input: {len(modules)} modules of the standard library, {megabytes:.1f} MB.", file=sys.stderr)
        print(f"$ rlmenv ask '{QUESTION}' stdlib/ --expect {expected}\n", file=sys.stderr)
        command = [sys.executable, "-m", "rlmenv", "ask", QUESTION, str(folder), "--expect", expected]
        return subprocess.call([*command, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
