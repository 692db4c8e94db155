"""Find a Chromium for the browser tests, or install one: from apt as root on Debian, else with Playwright."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.support.browser import find_chromium

APT = [
    ["apt-get", "update", "-qq"],
    ["apt-get", "install", "-y", "-qq", "--no-install-recommends", "chromium", "fonts-dejavu-core"],
]
PLAYWRIGHT = [[sys.executable, "-m", "playwright", "install", "--no-shell", "chromium"]]


def is_root_on_debian():
    """Not Ubuntu, whose `chromium` package only points to a snap."""
    try:
        return os.geteuid() == 0 and platform.freedesktop_os_release()["ID"] == "debian" and shutil.which("apt-get")
    except OSError:
        return False


def install():
    environment = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    for command in APT if is_root_on_debian() else PLAYWRIGHT:
        print("Running", " ".join(command), flush=True)
        subprocess.run(command, env=environment, check=False)  # Whether a browser is there afterwards decides.


def main():
    try:
        if find_chromium() is None:
            install()
        found = find_chromium()
    except FileNotFoundError as error:
        return str(error)
    if found is None:
        return "Chromium could not be installed. Install it or Chrome yourself, on PATH or named in RLMENV_CHROMIUM."
    print(f"Browser tests will use {found}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
