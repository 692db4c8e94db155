"""Run uv on the package sources that pip is set to use, as in `python scripts/run_uv.py pip install ...`.

uv reads none of pip's settings, and so would miss a mirror, or a folder of wheels that holds a CPU build of PyTorch.
"""

import ast
import functools
import os
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

# Each of pip's settings, with uv's variable for it and the separator that uv wants between several values.
VARIABLES = {
    "index-url": ("UV_DEFAULT_INDEX", " "),
    "extra-index-url": ("UV_INDEX", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", " "),
}


@functools.cache
def environment() -> dict[str, str]:
    """Return this process's environment with pip's settings added. A variable that is already set wins."""
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    settings = dict(line.split("=", 1) for line in listing.splitlines())
    variables = {"UV_INDEX_STRATEGY": "unsafe-best-match", "UV_HTTP_TIMEOUT": "180"}  # pip looks in every index too.
    for section in ("global", "install", ":env:"):  # A later one overrides an earlier one.
        for name, (variable, separator) in VARIABLES.items():
            values = ast.literal_eval(settings.get(f"{section}.{name}", "''")).split()
            if values := [value for value in values if not _is_missing_path(value)]:
                variables[variable] = separator.join(values)
    return variables | dict(os.environ)


def _is_missing_path(value: str) -> bool:
    """pip passes over a folder that does not exist, but uv stops."""
    path = value.removeprefix("file://")
    return path.startswith("/") and not Path(path).exists()


if __name__ == "__main__":
    os.execve(find_uv_bin(), ["uv", *sys.argv[1:]], environment())
