"""This module lists what every worker may read, and what none may. The host imports it too."""

from __future__ import annotations

import os
import site
import sys

from rlmenv.sandbox.guest.files import is_within

_SYSTEM_PATHS = (
    *("/usr/lib", "/usr/lib64", "/usr/local/lib", "/lib", "/lib64", "/usr/bin", "/bin", "/nix/store"),
    *("/usr/share/zoneinfo", "/etc/ld.so.cache", "/etc/localtime", "/etc/mime.types", "/dev/urandom", "/dev/zero"),
)
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_PARTS_WITH_ANSWERS = ("tasks", "train")  # The generators of tasks, and the scripts that solve them.


def installation() -> list[str]:
    """List Python's and the system's folders. A whole prefix, or `sys.path`, may include a project's own folder."""
    prefixes = {sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix}
    paths = [os.path.join(prefix, name) for prefix in prefixes for name in ("lib", sys.platlibdir, "bin", "pyvenv.cfg")]
    paths += [os.path.join(prefix, "share", "zoneinfo") for prefix in prefixes]
    paths += [sys.executable, os.path.dirname(os.__file__), *site.getsitepackages(), _PACKAGE, *_SYSTEM_PATHS]
    if site.ENABLE_USER_SITE:
        paths.append(site.getusersitepackages())
    real = {os.path.realpath(path) for path in paths if os.path.exists(path)}
    return sorted(path for path in real if not any(is_within(path, other) for other in real - {path}))


def generators(readable: list[str]) -> list[str]:
    """List the folders that give answers away, in this copy of rlmenv and in others installed in `readable`."""
    roots = [*sys.path]
    for folder in readable:
        roots += [folder, os.path.join(folder, "src"), os.path.join(folder, "build", "lib")]
        for lib in (folder, *(os.path.join(folder, name, "lib") for name in ("", ".venv", "venv"))):
            pythons = [entry.path for entry in _entries(lib) if entry.name.startswith("python")]
            roots += [os.path.join(python, name) for python in pythons for name in ("site-packages", "dist-packages")]
    packages = [_PACKAGE, *(os.path.join(root, "rlmenv") for root in roots)]
    parts = [os.path.join(package, part) for package in packages for part in _PARTS_WITH_ANSWERS]
    return sorted({os.path.realpath(part) for part in parts if os.path.isfile(os.path.join(part, "__init__.py"))})


def without(hidden: list[str], paths: list[str]) -> list[str]:
    """List paths that cover all of `paths` but `hidden`. All are real paths.

    Landlock can only grant, so a folder that holds a hidden one is replaced by its other entries.
    """
    above = set()
    for path in hidden:
        while (path := os.path.dirname(path)) not in above:
            above.add(path)
    kept, pending = [], [path for path in paths if not any(is_within(path, each) for each in hidden)]
    while pending:
        if (path := pending.pop()) in above:
            pending += [entry.path for entry in _entries(path) if not entry.is_symlink() and entry.path not in hidden]
        else:
            kept.append(path)
    return kept


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []
