"""This module applies Landlock, which limits the files that a worker may open and the processes that it may signal.

It makes the three system calls itself. A binding would be loaded in every worker, and the rights that are handled here
must match, version by version, what the seccomp filter makes up for.
"""

from __future__ import annotations

import errno
import os
import stat
import struct

from rlmenv.sandbox.guest import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

TRUNCATE_ABI = 3
SIGNAL_ABI = 6

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # The same on every architecture.
_ASK_VERSION = _PATH_BENEATH = 1
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE = 1, 1 << 1, 1 << 2, 1 << 3, 1 << 14
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_FIRST_RIGHTS = 13
_VERSIONS_THAT_ADD_A_RIGHT = (2, TRUNCATE_ABI, 5, 9)  # Reparenting, truncating, device ioctls, named Unix sockets.
_SCOPE_SOCKETS_AND_SIGNALS = 0b11


def version() -> int:
    """Return the kernel's Landlock version, or 0 if it has none."""
    try:
        return linux.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(abi: int, readable: Iterable[str], writable: Iterable[str], listable: Iterable[str] = ()) -> None:
    """Deny this thread and its descendants every path but these. One that does not exist is skipped."""
    every_right = (1 << (_FIRST_RIGHTS + sum(abi >= added for added in _VERSIONS_THAT_ADD_A_RIGHT))) - 1
    attributes = struct.pack("QQQ", every_right, 0, _SCOPE_SOCKETS_AND_SIGNALS if abi >= SIGNAL_ABI else 0)
    ruleset = linux.call("syscall", _CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for path in listable:
            _allow(ruleset, path, _READ_DIR)
        for path in readable:
            _allow(ruleset, path, _EXECUTE | _READ_FILE | _READ_DIR)
        for path in writable:
            _allow(ruleset, path, every_right)
        linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
    except OSError as error:
        if error.errno == errno.E2BIG:
            raise OSError("This process is already inside too many Landlock sandboxes. Run it outside them.") from None
        raise
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        fd = os.open(path, os.O_PATH)
    except OSError:
        return
    try:
        if not stat.S_ISDIR(os.fstat(fd).st_mode):
            rights &= _FILE_RIGHTS
        linux.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, fd), 0)
    except OSError as error:  # As for a pipe, which is in no folder.
        raise OSError(f"Landlock cannot grant {path} ({error.strerror}). Name an ordinary file or folder.") from None
    finally:
        os.close(fd)
