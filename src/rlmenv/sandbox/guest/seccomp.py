"""A seccomp filter for what Landlock does not cover. It is compiled once, in the zygote."""

from __future__ import annotations

import errno
import os
import struct
import sys

from rlmenv.sandbox.guest import kernel, landlock, syscalls

Program = list[tuple[int, int, int, int]]  # Classic BPF: operation, jump if true, jump if false, operand.

_DENIED = {
    "the network": "socket connect bind listen accept accept4",
    "other processes": "ptrace process_vm_readv process_vm_writev kcmp pidfd_getfd process_madvise process_mrelease "
    "move_pages migrate_pages ioprio_set",
    "leaving the process group that is killed at the end": "setsid setpgid",
    "regaining an identity": "setuid setreuid setresuid setfsuid setgid setregid setresgid setfsgid setgroups",
    "file metadata": "chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat utime utimes futimesat utimensat "
    "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr",
    "namespaces and mounts": "unshare setns mount umount2 pivot_root chroot open_tree move_mount fsopen fsconfig "
    "fsmount fspick mount_setattr statmount listmount name_to_handle_at open_by_handle_at",
    "storage that is shared or uncounted": "shmget shmat shmctl semget semop semtimedop semctl msgget msgsnd msgrcv "
    "msgctl mq_open mq_unlink memfd_create memfd_secret add_key request_key keyctl",
    "watching the host": "inotify_init inotify_init1 fanotify_init syslog",
    "kernel surface that data work does not need": "io_uring_setup io_uring_enter io_uring_register io_setup bpf "
    "perf_event_open userfaultfd sync syncfs quotactl quotactl_fd modify_ldt",
}
_HIDDEN = "clone3 openat2 pidfd_open"  # Callers fall back to older calls, whose arguments a filter can read.
_ONLY_ON_ITSELF = "prlimit64 sched_setaffinity sched_setscheduler sched_setparam sched_setattr"
_SIGNALS = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal"

_NO_ACCESS = 3  # Both bits of the access mode. musl's O_ACCMODE has a third.
_NEW_NAMESPACE_FLAGS = 0x7E020000
_SOCKET_TYPE_MASK, _SOCK_STREAM, _SOCK_SEQPACKET = 0xF, 1, 5  # A datagram pair could send to any socket's path.
# TCGETS, TCGETS2, TIOCGWINSZ, FIONREAD, FIONBIO, FIONCLEX, FIOCLEX
_HARMLESS_IOCTLS = (0x5401, 0x802C542A, 0x5413, 0x541B, 0x5421, 0x5450, 0x5451)
_FCNTLS_THAT_REACH_OUT = (8, 15, 1024, 1026)  # F_SETOWN, F_SETOWN_EX, F_SETLEASE, F_NOTIFY

_LOAD, _AND, _JUMP, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x05, 0x15, 0x35, 0x06
_NUMBER_OFFSET, _ARCH_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_PR_SET_SECCOMP, _MODE_FILTER = 22, 2


def _fail(code: int) -> Program:
    return [(_RETURN, 0, 0, 0x00050000 | code)]


_ALLOW: Program = [(_RETURN, 0, 0, 0x7FFF0000)]
_DENY = _fail(errno.EPERM)


class Filter:
    """A compiled program. It binds the thread that installs it, and all that the thread then starts."""

    def __init__(self, program: Program) -> None:
        self._code = b"".join(struct.pack("HBBI", *instruction) for instruction in program)
        self._header = struct.pack("HP", len(program), kernel.address_of(self._code))

    def install(self) -> bool:
        return kernel.attempt("prctl", _PR_SET_SECCOMP, _MODE_FILTER, self._header, 0, 0)


def build(landlock_abi: int) -> Filter | None:
    """The filter that goes with this version of Landlock, or `None` on a machine whose calls are not listed."""
    if not kernel.IS_LINUX or sys.maxsize < 2**32 or os.uname().machine not in syscalls.MACHINES:
        return None
    column, arch = syscalls.MACHINES[os.uname().machine]
    numbered = {syscalls.NUMBERS[name][column]: rule for name, rule in _rules(landlock_abi).items()}
    ranges: list[tuple[int, Program]] = []
    for number in range(syscalls.FIRST_UNREVIEWED):
        rule = numbered.get(number, _ALLOW)
        if not ranges or ranges[-1][1] != rule:
            ranges.append((number, rule))
    ranges.append((syscalls.FIRST_UNREVIEWED, _fail(errno.ENOSYS)))  # This also covers x32's numbers.
    check_arch = [(_LOAD, 0, 0, _ARCH_OFFSET), (_IF_EQUAL, 1, 0, arch), *_fail(errno.ENOSYS)]
    return Filter([*check_arch, (_LOAD, 0, 0, _NUMBER_OFFSET), *_search(ranges)])


def _rules(landlock_abi: int) -> dict[str, Program]:
    rules = dict.fromkeys(" ".join(_DENIED.values()).split(), _DENY)
    rules |= dict.fromkeys(_HIDDEN.split(), _fail(errno.ENOSYS))
    rules |= dict.fromkeys(_ONLY_ON_ITSELF.split(), _when(0, [0], _ALLOW, _DENY))
    rules |= dict.fromkeys(["getxattr", "lgetxattr"], _fail(errno.EOPNOTSUPP))
    rules["setpriority"] = _when(0, [0], _when(1, [0], _ALLOW, _DENY), _DENY)
    rules["clone"] = _when(0, [0], _ALLOW, _DENY, mask=_NEW_NAMESPACE_FLAGS)
    rules["socketpair"] = _when(1, [_SOCK_STREAM, _SOCK_SEQPACKET], _ALLOW, _DENY, mask=_SOCKET_TYPE_MASK)
    rules["ioctl"] = _when(1, _HARMLESS_IOCTLS, _ALLOW, _fail(errno.ENOTTY))
    rules["fcntl"] = _when(1, _FCNTLS_THAT_REACH_OUT, _DENY, _ALLOW)
    rules["fallocate"] = _when(1, [0], _ALLOW, _fail(errno.EOPNOTSUPP))  # Other modes pass the file size limit.
    if landlock_abi < landlock.SIGNAL_ABI:
        rules |= dict.fromkeys(_SIGNALS.split(), _DENY)
    # Landlock lets any file or device be opened in access mode 3, which is neither reading nor writing.
    unchecked, mask = [_NO_ACCESS, _NO_ACCESS | os.O_TRUNC], _NO_ACCESS | os.O_TRUNC
    if landlock_abi < landlock.TRUNCATE_ABI:
        unchecked.append(os.O_RDONLY | os.O_TRUNC)  # This would empty a readable file.
        rules["truncate"] = _DENY
    rules["open"] = _when(1, unchecked, _DENY, _ALLOW, mask=mask)
    rules["openat"] = _when(2, unchecked, _DENY, _ALLOW, mask=mask)
    return rules


def _when(
    argument: int, values: list[int] | tuple[int, ...], then: Program, otherwise: Program, mask: int | None = None
) -> Program:
    """Branch on whether the low 32 bits of an argument are among `values`."""
    load = [(_LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * argument), *([(_AND, 0, 0, mask)] if mask else [])]
    tests = [(_IF_EQUAL, len(values) - 1 - index + len(otherwise), 0, value) for index, value in enumerate(values)]
    return [*load, *tests, *otherwise, *then]


def _search(ranges: list[tuple[int, Program]]) -> Program:
    """A binary search over call numbers. Each range runs from its number up to the next one's."""
    if len(ranges) == 1:
        return ranges[0][1]
    middle = len(ranges) // 2
    below, above = _search(ranges[:middle]), _search(ranges[middle:])
    if len(below) < 256:
        return [(_IF_AT_LEAST, len(below), 0, ranges[middle][0]), *below, *above]
    return [(_IF_AT_LEAST, 0, 1, ranges[middle][0]), (_JUMP, 0, 0, len(below)), *below, *above]
