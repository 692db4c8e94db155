"""This module confines a worker before it runs any cell, with every guard that the machine offers.

Resource limits bound memory. A user namespace makes the process limit count for one sandbox, and a mount namespace
gives it a bounded scratch volume. Landlock and seccomp then take away files, signals and the network.
"""

from __future__ import annotations

import contextlib
import os
import resource
import struct

from rlmenv.sandbox.guest import files, landlock, linux, readable, seccomp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SHARED_MEMORY = "/dev/shm"  # With the scratch volume here, multiprocessing's locks work too.
_CHECKPOINT_RESERVE = 8  # Processes and descriptors that cells cannot use, so that a checkpoint can always be made.

_NEW_USER, _NEW_MOUNTS = 0x10000000, 0x00020000
_NO_SUID_OR_DEVICES = 0b110
_NOBODY = 65534
_UNUSED_UIDS = 0x70000000  # Plus a pid: above any range that is given to users or containers.
_CAPABILITY_VERSION = 0x20080522
_FILES_PER_MB = 64
_PR_SET_NO_NEW_PRIVS = 38
_RELEASE = tuple(int(part) for part in os.uname().release.replace("-", ".").split(".")[:2] if part.isdigit())
_COUNTS_PER_NAMESPACE = _RELEASE >= (5, 14)


class Confinement:
    """The guards that this machine offers. They are prepared once in the zygote, and applied in each worker."""

    def __init__(self) -> None:
        self._abi = landlock.version()
        self._filter = seccomp.build(self._abi)
        self._installation = readable.installation()
        self._generators = readable.generators(self._installation)

    def apply(self, options: dict[str, Any], folder: str, inputs: list[str]) -> tuple[str, list[str]]:
        """Confine this process, and return its scratch volume and the guards that are not in force.

        The scratch volume is `folder`, unless the worker has a private one. `inputs` are further real paths to read.
        """
        held = {"files": False, "network": False, "signals": False, "memory": _limit_memory(options["memory_limit_mb"])}
        held |= {"processes": False, "disk": False}
        _limit(resource.RLIMIT_CORE, 0)
        _limit(resource.RLIMIT_NOFILE, files.MAX_OPEN_FILES, reserve=_CHECKPOINT_RESERVE)
        _limit(resource.RLIMIT_FSIZE, options["disk_limit_mb"] * 2**20)
        if options["isolation"] == "none" or not linux.IS_LINUX:
            os.mkdir(folder, 0o700)
            scratch = folder
        else:
            scratch = self._isolate(options, folder, inputs, held)
        return scratch, [guard for guard, holds in held.items() if not holds]

    def _isolate(self, options: dict[str, Any], folder: str, inputs: list[str], held: dict[str, bool]) -> str:
        named = [os.path.realpath(path) for path in options["readable_paths"]]
        visible = [*self._installation, *named]
        hidden = self._generators + (readable.generators(named) if named else [])
        own_mounts, held["processes"] = _separate_identity()
        if held["processes"]:
            _limit(resource.RLIMIT_NPROC, options["max_processes"], reserve=_CHECKPOINT_RESERVE)

        scratch = _SHARED_MEMORY
        would_hide = any(files.is_within(path, scratch) for path in (*visible, *inputs))
        held["disk"] = own_mounts and not would_hide and _mount_scratch(scratch, options["disk_limit_mb"])
        if not held["disk"]:
            scratch = folder
            os.mkdir(folder, 0o700)
            held["disk"] = own_mounts and _mount_scratch(scratch, options["disk_limit_mb"])

        # What follows binds this thread alone. Another, as a fork hook may have started, would stay free.
        alone = not linux.has_other_threads()
        unprivileged = drop_privileges()
        if unprivileged and self._abi:
            granted = readable.without(hidden, visible)
            split = [path for path in {*visible} - {*granted} if os.path.isdir(path)]  # Imports must list these.
            landlock.restrict(self._abi, granted + inputs, [scratch, os.devnull], listable=split)
        if unprivileged and self._filter is not None and self._filter.install():
            files.ignore_metadata_changes(scratch)
            # Without Landlock, /proc would show other processes' memory and environment.
            held |= {"network": alone, "files": alone and self._abi > 0, "signals": alone and self._abi > 0}
        return scratch


def _separate_identity() -> tuple[bool, bool]:
    """Enter new namespaces. Return whether this process has its own mounts, and its own count of processes."""
    uid, gid = os.geteuid(), os.getegid()
    # Root ignores the process limit. Only the real uid changes, so that a Python under root's home stays readable.
    own_uid = uid == 0 and _set_real_uid(_UNUSED_UIDS + os.getpid())
    counted = uid != 0 or own_uid or _set_real_uid(_NOBODY)
    if uid == 0 and counted:
        os.umask(0)  # `os.access` goes by the real uid. The scratch folder is private anyway.
    if not linux.attempt("unshare", _NEW_USER | _NEW_MOUNTS):
        return False, own_uid
    counted = own_uid or (counted and _COUNTS_PER_NAMESPACE)
    try:
        linux.write_proc_file("setgroups", "deny")
        # An unmapped real uid shows as nobody. Shells try to drop an effective uid that looks different.
        linux.write_proc_file("uid_map", f"{uid or _NOBODY} {uid} 1")
        linux.write_proc_file("gid_map", f"{gid} {gid} 1")
    except OSError:  # A security module allows the namespace, but nothing in it.
        return False, counted
    return True, counted


def _mount_scratch(path: str, size_mb: int) -> bool:
    """Put a bounded volume on `path` that only this process group sees. The kernel frees it with the last process."""
    options = f"size={size_mb}m,nr_inodes={1024 + size_mb * _FILES_PER_MB},mode=777".encode()
    return linux.attempt("mount", b"scratch", os.fsencode(path), b"tmpfs", _NO_SUID_OR_DEVICES, options)


def drop_privileges() -> bool:
    """Give up every capability, and the means to gain one by running a program."""
    dropped = linux.attempt("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))
    return linux.attempt("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) and dropped


def _set_real_uid(uid: int) -> bool:
    return linux.attempt("setresuid", uid, -1, -1)


def _limit_memory(growth_mb: int) -> bool:
    with contextlib.suppress(OSError):
        linux.write_proc_file("oom_score_adj", "1000")  # If the machine runs short, a worker goes before the host.
    try:
        _limit(resource.RLIMIT_AS, linux.address_space_bytes() + growth_mb * 2**20)
    except (OSError, ValueError):
        return False
    return True


def _limit(kind: int, value: int, reserve: int = 0) -> None:
    hard = resource.getrlimit(kind)[1]
    ceiling = value + reserve if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(kind, (min(value, ceiling), min(value + reserve, ceiling)))
