"""Confining a worker, with the best that the machine offers, before it runs any cell."""

from __future__ import annotations

import contextlib
import os
import resource
import site
import sys

from rlmenv.sandbox.guest import files, kernel, landlock, namespaces, seccomp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SHARED_MEMORY = "/dev/shm"  # With the scratch volume here, multiprocessing's locks work too.
_SYSTEM_PATHS = (
    *("/usr/lib", "/usr/lib64", "/usr/local/lib", "/lib", "/lib64", "/usr/bin", "/bin", "/nix/store"),
    *("/usr/share/zoneinfo", "/etc/ld.so.cache", "/etc/localtime", "/etc/mime.types", "/dev/urandom", "/dev/zero"),
)
_CHECKPOINT_RESERVE = 8


class Confinement:
    """Made once in the zygote, and applied in each worker."""

    def __init__(self, packages: list[str]) -> None:
        self._abi = landlock.version()
        self._filter = seccomp.build(self._abi)
        self._installation = _outermost([*_python_paths(), *packages, *_SYSTEM_PATHS])

    def apply(self, options: dict[str, Any], folder: str) -> tuple[str, list[str]]:
        """Returns the scratch volume (`folder`, unless the worker has a private one) and the guards not in force."""
        held = {"files": False, "network": False, "signals": False, "memory": _limit_memory(options["memory_limit_mb"])}
        held |= {"processes": False, "disk": False}
        _limit(resource.RLIMIT_CORE, 0)
        _limit(resource.RLIMIT_NOFILE, files.MAX_OPEN_FILES, reserve=_CHECKPOINT_RESERVE)
        _limit(resource.RLIMIT_FSIZE, options["disk_limit_mb"] * 2**20)
        if options["isolation"] == "none" or not kernel.IS_LINUX:
            os.mkdir(folder, 0o700)
            scratch = folder
        else:
            scratch = self._isolate(options, folder, held)
        return scratch, [guard for guard, holds in held.items() if not holds]

    def _isolate(self, options: dict[str, Any], folder: str, held: dict[str, bool]) -> str:
        readable = [*self._installation, *map(os.path.realpath, options["readable_paths"])]
        own_mounts, held["processes"] = namespaces.separate_identity()
        if held["processes"]:
            _limit(resource.RLIMIT_NPROC, options["max_processes"], reserve=_CHECKPOINT_RESERVE)

        scratch = _SHARED_MEMORY
        would_hide = any(files.is_within(path, scratch) for path in readable)
        held["disk"] = own_mounts and not would_hide and namespaces.mount_scratch(scratch, options["disk_limit_mb"])
        if not held["disk"]:
            scratch = folder
            os.mkdir(folder, 0o700)
            held["disk"] = own_mounts and namespaces.mount_scratch(scratch, options["disk_limit_mb"])

        # What follows binds this thread alone. Another, as a fork hook may have started, would stay free.
        alone = not kernel.has_other_threads()
        unprivileged = namespaces.drop_privileges()
        if unprivileged and self._abi:
            landlock.restrict(self._abi, readable, [scratch, os.devnull])
        if unprivileged and self._filter is not None and self._filter.install():
            files.tolerate_fixed_metadata(scratch)
            # Without Landlock, /proc would show other processes' memory and environment.
            held |= {"network": alone, "files": alone and self._abi > 0, "signals": alone and self._abi > 0}
        return scratch


def _limit_memory(growth_mb: int) -> bool:
    with contextlib.suppress(OSError):
        kernel.write_setting("oom_score_adj", "1000")  # If the machine runs short, a worker goes before the host.
    try:
        _limit(resource.RLIMIT_AS, kernel.address_space_bytes() + growth_mb * 2**20)
    except (OSError, ValueError):
        return False
    return True


def _limit(kind: int, value: int, reserve: int = 0) -> None:
    hard = resource.getrlimit(kind)[1]
    ceiling = value + reserve if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(kind, (min(value, ceiling), min(value + reserve, ceiling)))


def _python_paths() -> list[str]:
    """The installation, but not a whole prefix or `sys.path`: either may include a project's own folder."""
    prefixes = {sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix}
    paths = [os.path.join(prefix, name) for prefix in prefixes for name in ("lib", sys.platlibdir, "bin", "pyvenv.cfg")]
    paths += [os.path.join(prefix, "share", "zoneinfo") for prefix in prefixes]
    paths += [sys.executable, os.path.dirname(os.__file__), *site.getsitepackages()]
    return [*paths, site.getusersitepackages()] if site.ENABLE_USER_SITE else paths


def _outermost(paths: list[str]) -> list[str]:
    real = {os.path.realpath(path) for path in paths if os.path.exists(path)}
    return sorted(path for path in real if not any(files.is_within(path, other) for other in real - {path}))
