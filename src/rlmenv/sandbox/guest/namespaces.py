"""A private identity and a private scratch volume, which make the limits on processes and disk per episode."""

from __future__ import annotations

import os
import struct

from rlmenv.sandbox.guest import kernel

_NEW_USER, _NEW_MOUNTS = 0x10000000, 0x00020000
_NO_SUID_OR_DEVICES = 0b110
_NOBODY = 65534
_SPARE_UIDS = 0x70000000  # Plus a pid: above any range that is given to users or containers.
_CAPABILITY_VERSION = 0x20080522
_FILES_PER_MB = 64
_PR_SET_NO_NEW_PRIVS = 38
_RELEASE = tuple(int(part) for part in os.uname().release.replace("-", ".").split(".")[:2] if part.isdigit())
_COUNTS_PER_NAMESPACE = _RELEASE >= (5, 14)


def separate_identity() -> tuple[bool, bool]:
    """Returns whether this process now has its own mounts, and whether it has its own count of processes."""
    uid, gid = os.geteuid(), os.getegid()
    # Root ignores the process limit. Only the real uid changes, so that a Python under root's home stays readable.
    own_uid = uid == 0 and _set_real_uid(_SPARE_UIDS + os.getpid())
    counted = uid != 0 or own_uid or _set_real_uid(_NOBODY)
    if uid == 0 and counted:
        os.umask(0)  # `os.access` goes by the real uid. The scratch folder is private anyway.
    if not kernel.attempt("unshare", _NEW_USER | _NEW_MOUNTS):
        return False, own_uid
    counted = own_uid or (counted and _COUNTS_PER_NAMESPACE)
    try:
        kernel.write_setting("setgroups", "deny")
        # An unmapped real uid shows as nobody. Shells try to drop an effective uid that looks different.
        kernel.write_setting("uid_map", f"{uid or _NOBODY} {uid} 1")
        kernel.write_setting("gid_map", f"{gid} {gid} 1")
    except OSError:  # A security module allows the namespace, but nothing in it.
        return False, counted
    return True, counted


def mount_scratch(path: str, size_mb: int) -> bool:
    """Put a bounded volume on `path` that only this family sees. The kernel frees it with the last process."""
    options = f"size={size_mb}m,nr_inodes={1024 + size_mb * _FILES_PER_MB},mode=777".encode()
    return kernel.attempt("mount", b"scratch", os.fsencode(path), b"tmpfs", _NO_SUID_OR_DEVICES, options)


def drop_privileges() -> bool:
    """Give up every capability, and the means to gain one by running a program."""
    dropped = kernel.attempt("capset", struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))
    return kernel.attempt("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) and dropped


def _set_real_uid(uid: int) -> bool:
    return kernel.attempt("setresuid", uid, -1, -1)
