import asyncio

import pytest

from rlmenv import SandboxError
from tests.sandbox.support import echo, eventually, is_running, members, printed


async def test_branches_have_their_own_variables_and_the_same_random_state(sandbox):
    await sandbox.run("import random; items = host([1]); numbers = iter(range(9)); next(numbers)", on_call=echo)
    with await sandbox.fork() as branch:
        assert await printed(branch, "items.append(host(2)); items, next(numbers)", on_call=echo) == "([1, 2], 1)"
        assert await printed(sandbox, "items, next(numbers)") == "([1], 1)"
        assert await printed(sandbox, "random.random()") == await printed(branch, "random.random()")


async def test_branches_have_their_own_files_and_positions(sandbox):
    await printed(
        sandbox,
        """
        import os, tempfile
        os.mkdir("notes"); os.chdir("notes"); os.symlink("log", "link")
        files = [open("log", "w+b", buffering=0), tempfile.TemporaryFile(buffering=0)]
        for file in files: file.write(b"shared ")
        """,
    )
    with await sandbox.fork() as branch:
        for each, word in ((branch, "branch"), (sandbox, "root")):
            await each.run(f"for file in files: file.write(b'{word}'); file.seek(0)")
        for each, word in ((branch, "branch"), (sandbox, "root")):
            read = await printed(each, "{open('link', 'rb').read(), *(file.read() for file in files)}")
            assert read == f"{{b'shared {word}'}}"
        assert await printed(branch, "tempfile.gettempdir() == os.path.dirname(os.getcwd())") == "True"


async def test_a_branch_outlives_its_ancestors_and_ends_the_process_group(sandbox):
    group = int(await printed(sandbox, "import os; depth = 0; os.getpgrp()"))
    current = sandbox
    for _ in range(20):  # Deeper than Landlock's 16 layers.
        with current:
            current = await current.fork()
        await current.run("depth += 1")
    assert (await current.run("depth = -1; os._exit(1)")).rolled_back
    assert await printed(current, "depth") == "20"
    await eventually(lambda: len(members(group)) == 2)
    current.close()
    await eventually(lambda: not members(group))


async def test_branches_that_crash_together_each_roll_back(sandbox):
    branches = [sandbox, *[await sandbox.fork() for _ in range(5)]]
    for number, branch in enumerate(branches):
        await branch.run(f"import os; x = {number}")
    await asyncio.gather(*(branch.run("x = None; os.abort()") for branch in branches))
    assert [await printed(branch, "x") for branch in branches] == list("012345")
    for branch in branches:
        branch.close()


async def test_closing_a_branch_ends_only_its_subprocesses(sandbox):
    start = "import subprocess; subprocess.Popen(['sleep', '1000']).pid"
    kept = int(await printed(sandbox, start))
    with await sandbox.fork() as branch:
        ended = int(await printed(branch, start))
    await eventually(lambda: not is_running(ended))
    assert is_running(kept)


async def test_closed_branches_give_back_their_processes_and_disk(open_sandbox):
    sandbox = await open_sandbox(max_processes=16, disk_limit_mb=4)
    await printed(sandbox, "import os, pathlib; pathlib.Path('data').write_bytes(bytes(2**20))")
    for _ in range(20):
        with await sandbox.fork() as branch:
            pid = int(await printed(branch, "os.getpid()"))
        await eventually(lambda pid=pid: not is_running(pid))
    assert await printed(sandbox, "len(os.listdir('..'))") == "2"


async def test_a_fork_past_a_limit_names_it_and_harms_nothing(open_sandbox):
    sandbox = await open_sandbox(max_processes=8, disk_limit_mb=4)
    branches = []
    with pytest.raises(SandboxError, match="max_processes"):
        for _ in range(9):
            branches.append(await sandbox.fork())
    for branch in branches:
        assert await printed(branch, "1") == "1"
        branch.close()

    sandbox = await open_sandbox(disk_limit_mb=4)
    await printed(sandbox, "import pathlib; pathlib.Path('data').write_bytes(bytes(3 * 2**20))")
    with pytest.raises(SandboxError, match="disk_limit_mb"):
        await sandbox.fork()
    assert await printed(sandbox, "pathlib.Path('more').write_bytes(bytes(2**19))") == "524288"
