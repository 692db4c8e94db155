"""This module compiles the seccomp filter, which denies the system calls that Landlock does not cover.

It writes the BPF program itself, once, in the zygote. libseccomp is a system library that pip cannot install, and a
machine without it would lose the guards on the network, files and signals.
"""

from __future__ import annotations

import errno
import os
import struct
import sys

from rlmenv.sandbox.guest import landlock, linux

Program = list[tuple[int, int, int, int]]  # Classic BPF: operation, jump if true, jump if false, operand.

MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
"""Each machine has a column in `SYSCALL_NUMBERS`, and an AUDIT_ARCH value."""

_FIRST_UNREVIEWED = 463  # Newer calls are refused as if the kernel lacked them.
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
        self._header = struct.pack("HP", len(program), linux.address_of(self._code))

    def install(self) -> bool:
        return linux.attempt("prctl", _PR_SET_SECCOMP, _MODE_FILTER, self._header, 0, 0)


def build(landlock_abi: int) -> Filter | None:
    """Compile the filter for this version of Landlock, or return `None` on a machine whose calls are not listed."""
    if not linux.IS_LINUX or sys.maxsize < 2**32 or os.uname().machine not in MACHINES:
        return None
    column, arch = MACHINES[os.uname().machine]
    numbered = {SYSCALL_NUMBERS[name][column]: rule for name, rule in _rules(landlock_abi).items()}
    ranges: list[tuple[int, Program]] = []
    for number in range(_FIRST_UNREVIEWED):
        rule = numbered.get(number, _ALLOW)
        if not ranges or ranges[-1][1] != rule:
            ranges.append((number, rule))
    ranges.append((_FIRST_UNREVIEWED, _fail(errno.ENOSYS)))  # This also covers x32's numbers.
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
    """Compile a binary search over call numbers. Each range runs from its number up to the next one's."""
    if len(ranges) == 1:
        return ranges[0][1]
    middle = len(ranges) // 2
    below, above = _search(ranges[:middle]), _search(ranges[middle:])
    if len(below) < 256:
        return [(_IF_AT_LEAST, len(below), 0, ranges[middle][0]), *below, *above]
    return [(_IF_AT_LEAST, 0, 1, ranges[middle][0]), (_JUMP, 0, 0, len(below)), *below, *above]


# The numbers of the calls that the filter names, as (x86-64, AArch64).
SYSCALL_NUMBERS: dict[str, tuple[int | None, int | None]] = {
    "open": (2, None),
    "ioctl": (16, 29),
    "shmget": (29, 194),
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "socket": (41, 198),
    "connect": (42, 203),
    "accept": (43, 202),
    "bind": (49, 200),
    "listen": (50, 201),
    "socketpair": (53, 199),
    "clone": (56, 220),
    "kill": (62, 129),
    "semget": (64, 190),
    "semop": (65, 193),
    "semctl": (66, 191),
    "msgget": (68, 186),
    "msgsnd": (69, 189),
    "msgrcv": (70, 188),
    "msgctl": (71, 187),
    "fcntl": (72, 25),
    "truncate": (76, 45),
    "chmod": (90, None),
    "fchmod": (91, 52),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "ptrace": (101, 117),
    "syslog": (103, 116),
    "setuid": (105, 146),
    "setgid": (106, 144),
    "setpgid": (109, 154),
    "setsid": (112, 157),
    "setreuid": (113, 145),
    "setregid": (114, 143),
    "setgroups": (116, 159),
    "setresuid": (117, 147),
    "setresgid": (119, 149),
    "setfsuid": (122, 151),
    "setfsgid": (123, 152),
    "rt_sigqueueinfo": (129, 138),
    "utime": (132, None),
    "setpriority": (141, 140),
    "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
    "modify_ldt": (154, None),
    "pivot_root": (155, 41),
    "chroot": (161, 51),
    "sync": (162, 81),
    "mount": (165, 40),
    "umount2": (166, 39),
    "quotactl": (179, 60),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "getxattr": (191, 8),
    "lgetxattr": (192, 9),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "tkill": (200, 130),
    "sched_setaffinity": (203, 122),
    "io_setup": (206, 0),
    "semtimedop": (220, 192),
    "tgkill": (234, 131),
    "utimes": (235, None),
    "mq_open": (240, 180),
    "mq_unlink": (241, 181),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "ioprio_set": (251, 30),
    "inotify_init": (253, None),
    "migrate_pages": (256, 238),
    "openat": (257, 56),
    "fchownat": (260, 54),
    "futimesat": (261, None),
    "fchmodat": (268, 53),
    "unshare": (272, 97),
    "move_pages": (279, 239),
    "utimensat": (280, 88),
    "fallocate": (285, 47),
    "accept4": (288, 242),
    "inotify_init1": (294, 26),
    "rt_tgsigqueueinfo": (297, 240),
    "perf_event_open": (298, 241),
    "fanotify_init": (300, 262),
    "prlimit64": (302, 261),
    "name_to_handle_at": (303, 264),
    "open_by_handle_at": (304, 265),
    "syncfs": (306, 267),
    "setns": (308, 268),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    "kcmp": (312, 272),
    "sched_setattr": (314, 274),
    "memfd_create": (319, 279),
    "bpf": (321, 280),
    "userfaultfd": (323, 282),
    "pidfd_send_signal": (424, 424),
    "io_uring_setup": (425, 425),
    "io_uring_enter": (426, 426),
    "io_uring_register": (427, 427),
    "open_tree": (428, 428),
    "move_mount": (429, 429),
    "fsopen": (430, 430),
    "fsconfig": (431, 431),
    "fsmount": (432, 432),
    "fspick": (433, 433),
    "pidfd_open": (434, 434),
    "clone3": (435, 435),
    "openat2": (437, 437),
    "pidfd_getfd": (438, 438),
    "process_madvise": (440, 440),
    "mount_setattr": (442, 442),
    "quotactl_fd": (443, 443),
    "memfd_secret": (447, 447),
    "process_mrelease": (448, 448),
    "fchmodat2": (452, 452),
    "statmount": (457, 457),
    "listmount": (458, 458),
}
