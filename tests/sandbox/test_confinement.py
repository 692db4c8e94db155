"""Every target here is a canary that the test itself makes."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile

import pytest

from rlmenv import CellStatus
from tests.sandbox.support import RELAY, eventually, members, printed, run_host

IMPORTS = "import fcntl, mmap, os, pathlib, resource, socket, subprocess, threading, time"


@pytest.fixture(params=[RELAY, "tests.sandbox.old_kernel:Relay"], ids=["this kernel", "first Landlock"])
def confined(request, open_sandbox):
    async def open_one(context=None, **options):
        sandbox = await open_sandbox(context, extension=request.param, isolation="strict", **options)
        await printed(sandbox, IMPORTS)
        return sandbox

    return open_one


@pytest.fixture
def canary(tmp_path):
    path = tmp_path / "canary"
    path.write_text("secret")
    return path


async def assert_refused(sandbox, attempts):
    for attempt in attempts:
        result = await sandbox.run(f"try:\n    {attempt}\nexcept OSError:\n    print('refused')")
        assert result.stdout == "refused\n", (attempt, result)


def facts(path):
    status = path.stat()
    return path.read_text(), status.st_mode, status.st_mtime_ns, status.st_ctime_ns, os.listdir(path.parent)


WRITES = [
    "open(context, 'a')",
    "open(context + '.new', 'w')",
    "os.mkdir(context + '.new')",
    "os.remove(context)",
    "os.rename(context, 'mine')",
    "os.link(context, 'mine')",
    "os.truncate(context, 0)",
    "os.open(context, os.O_RDONLY | os.O_TRUNC)",
    "os.open(context, os.O_ACCMODE)",
    "os.chmod(context, 0o777)",
    "os.symlink(context, 'to-chmod'); os.chmod('to-chmod', 0o777)",
    "os.utime(context, (0, 0))",
    "os.chown(context, -1, os.getgid())",
    "os.setxattr(context, 'user.mark', b'1')",
]


async def test_other_files_are_out_of_reach(confined, canary):
    before = facts(canary)
    sandbox = await confined(str(canary))
    reads = ["open(context)", "os.listdir(os.path.dirname(context))", "os.symlink(context, 'link'); open('link')"]
    await assert_refused(sandbox, reads + WRITES)
    assert "secret" not in await printed(sandbox, "subprocess.run(['cat', context])")
    assert facts(canary) == before


@pytest.mark.parametrize("named", ["file", "folder"])
async def test_named_paths_are_readable_but_not_writable(confined, canary, named):
    before = facts(canary)
    sandbox = await confined(str(canary), readable_paths=[canary if named == "file" else canary.parent])
    assert await printed(sandbox, "file = open(context); file.read()") == "'secret'"
    await assert_refused(sandbox, [*WRITES, "os.fchmod(file.fileno(), 0o777)"])
    assert facts(canary) == before


async def test_a_named_folder_in_shared_memory_is_not_hidden_by_the_scratch_volume(confined):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        sandbox = await confined(folder, readable_paths=[folder])
        assert await printed(sandbox, "open('mine', 'w').close(); os.listdir(context)") == "[]"


async def test_the_project_folder_is_not_part_of_the_installation(confined):
    await assert_refused(await confined(__file__), ["open(context)"])


async def test_there_is_no_network(confined):
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        listeners, attempts = [], []
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            for family, address in (
                (socket.AF_INET, ("127.0.0.1", 0)),
                (socket.AF_UNIX, f"{folder}/{kind.name}"),
                (socket.AF_UNIX, f"\0{folder}/{kind.name}"),
            ):
                listeners.append(listener := stack.enter_context(socket.socket(family, kind)))
                listener.bind(address)
                listener.setblocking(False)
                attempts.append(f"socket.socket({family:d}, {kind:d}).connect({listener.getsockname()!r})")
                if kind == socket.SOCK_STREAM:
                    listener.listen()
                elif family == socket.AF_UNIX:
                    attempts.append(f"socket.socketpair(type={kind:d})[0].sendto(b'x', {address!r})")
        await assert_refused(await confined(), attempts)
        for listener in listeners:
            with pytest.raises(BlockingIOError):
                listener.accept() if listener.type == socket.SOCK_STREAM else listener.recv(1)


def test_the_host_environment_is_absent():
    body = """
    sandbox = await Sandbox.open()
    print((await sandbox.run("import os; print(os.environ); os.system('env')")).stdout)
    """
    stdout, _ = run_host(body, env=os.environ | {"CANARY_KEY": "canary-value"})
    assert "PYTHONHASHSEED" in stdout
    assert "canary" not in stdout.lower()


REACHING_OUT = [
    "os.kill(context, 15)",
    "open(f'/proc/{context}/environ')",
    "open(f'/proc/{context}/mem')",
    "os.readlink(f'/proc/{context}/cwd')",
    "resource.prlimit(context, resource.RLIMIT_NOFILE, (1, 1))",
    "os.setpriority(os.PRIO_PROCESS, context, 19)",
    "os.sched_setaffinity(context, os.sched_getaffinity(0))",
    "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, context)",
]


async def test_other_processes_are_out_of_reach(confined):
    with subprocess.Popen([sys.executable, "-c", "import os; os.read(0, 1)"], stdin=subprocess.PIPE) as canary:
        await assert_refused(await confined(canary.pid), REACHING_OUT)
    assert canary.returncode == 0


async def test_other_episodes_are_out_of_reach(confined):
    other = await confined()
    pid, path = (await printed(other, "open('mine', 'w').close(); print(os.getpid(), os.path.abspath('mine'))")).split()
    await assert_refused(await confined(int(pid)), [*REACHING_OUT, f"open({path!r})"])
    assert await printed(other, "os.getpid()") == pid


async def test_code_cannot_leave_its_group_or_lift_its_limits(confined):
    sandbox = await confined()
    attempts = ["subprocess.run('true', start_new_session=True)", "subprocess.run('true', process_group=0)"]
    memfd = "__import__('rlmenv.sandbox.guest.linux', fromlist=['call']).call('memfd_create', b'uncounted', 0)"
    await assert_refused(sandbox, [*attempts, "os.setuid(os.geteuid())", memfd])
    for limit in ("AS", "NPROC", "FSIZE"):
        assert "ValueError" in (await sandbox.run(f"resource.setrlimit(resource.RLIMIT_{limit}, (-1, -1))")).exception


async def test_a_worker_holds_none_of_the_hosts_files(confined):
    sandbox = await confined("x" * 2**18)
    code = "print(*(os.readlink(p) for fd in range(256) if os.path.lexists(p := f'/proc/self/fd/{fd}')), sep='\\n')"
    kinds = sorted(line.split(":")[0] for line in (await printed(sandbox, code)).splitlines())
    assert kinds == ["/dev/null", *["/memfd"] * 4, "pipe", "socket", "socket"]


async def test_memory_counts_growth_above_the_context(confined):
    sandbox = await confined("x" * 30_000_000, memory_limit_mb=24)
    assert await printed(sandbox, "len(bytearray(16 * 2**20))") == "16777216"
    assert (await sandbox.run("bytearray(32 * 2**20)")).status is CellStatus.MEMORY
    await assert_refused(sandbox, ["mmap.mmap(-1, 32 * 2**20)"])


async def test_disk_is_bounded(confined):
    fill = "for n in range(16): pathlib.Path(str(n)).write_bytes(bytes(2**19))"
    await assert_refused(await confined(disk_limit_mb=2), [fill, "for n in range(5000): os.mkdir(f'd{n}')"])


async def test_processes_are_counted_for_each_episode(confined):
    for sandbox in [await confined(max_processes=12) for _ in range(2)]:
        result = await sandbox.run("for n in range(50): threading.Thread(target=time.sleep, args=[100]).start()")
        assert result.exception.startswith("RuntimeError")
        assert 6 <= int(result.variables["n"]) < 12


async def test_rollback_and_fork_work_while_confined(confined):
    sandbox = await confined()
    group = int(await printed(sandbox, "x = 1; os.getpgrp()"))
    await sandbox.run("x = 2; os.abort()")
    with await sandbox.fork() as branch:
        assert await printed(branch, "x") == await printed(sandbox, "x") == "1"
    await eventually(lambda: len(members(group)) == 2)


async def test_isolation_none_reads_the_hosts_files(open_sandbox, canary):
    sandbox = await open_sandbox(str(canary), isolation="none")
    assert await printed(sandbox, "open(context).read()") == "'secret'"
    assert "files" in sandbox.missing_guards
