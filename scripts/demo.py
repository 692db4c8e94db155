"""Ask a question about Python's own standard library, and check the answer against a count made here."""

import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

QUESTION = 'How many lines start with "class "?'


def main() -> int:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = b"\n".join(module.read_bytes() for module in modules)
    expected = source.count(b"\nclass ") + source.startswith(b"class ")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "stdlib.txt")
        path.write_bytes(source)
        print(f"Input: {len(modules)} modules of the standard library, {len(source) / 1e6:.1f} MB.", file=sys.stderr)
        print(f"$ rlmenv ask '{QUESTION}' stdlib.txt --expect {expected}\n", file=sys.stderr)
        command = [sys.executable, "-m", "rlmenv", "ask", QUESTION, str(path), "--expect", str(expected)]
        return subprocess.call([*command, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
