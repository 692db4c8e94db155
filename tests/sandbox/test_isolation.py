import json

import pytest
from typer.testing import CliRunner

from rlmenv import Sandbox, SandboxError
from rlmenv.cli.main import app
from rlmenv.sandbox.probes import check_sandbox
from tests.sandbox.support import run_host

# The host gives up Landlock and namespaces for itself and its children, as a container's profile would.
RESTRICTED_MACHINE = """
import errno
from rlmenv.sandbox.guest import linux, seccomp
unshare, landlock_create_ruleset = seccomp.SYSCALL_NUMBERS["unshare"][seccomp.MACHINES[os.uname().machine][0]], 444
LOAD, IF_EQUAL, RETURN, ALLOW, FAIL, NO_NEW_PRIVS = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000, 38
tests = [(LOAD, 0, 0, 0), (IF_EQUAL, 2, 0, unshare), (IF_EQUAL, 1, 0, landlock_create_ruleset)]
linux.call("prctl", NO_NEW_PRIVS, 1, 0, 0, 0)
assert seccomp.Filter([*tests, (RETURN, 0, 0, ALLOW), (RETURN, 0, 0, FAIL | errno.ENOSYS)]).install()
"""


def test_auto_warns_once_strict_refuses_and_the_probes_agree():
    body = """
    import warnings
    from rlmenv.sandbox.probes import check_sandbox
    warnings.simplefilter("always")
    for _ in range(2):
        with await Sandbox.open() as sandbox:
            folder = (await sandbox.run("import os; print(os.getcwd(), end='')")).stdout
            shell = await sandbox.run("_ = os.system('echo a > b; cat b; bash -c \\"cat b\\"')")
            assert (shell.stdout, shell.stderr) == ("a\\na\\n", ""), shell
            assert (await sandbox.run("os._exit(1)")).rolled_back and os.path.isdir(folder)
        assert not os.path.exists(os.path.dirname(folder))
    assert {finding.guard for finding in await check_sandbox() if not finding.holds} == set(sandbox.missing_guards)
    try:
        await Sandbox.open(SandboxOptions(isolation="strict"))
    except SandboxError as error:
        print(error)
    """
    stdout, stderr = run_host(body, RESTRICTED_MACHINE)
    assert stderr.count("IsolationWarning:") == 1
    assert "ResourceWarning" not in stderr
    for text in (stdout, stderr):
        assert "files, signals" in text and "disk" in text and "network" not in text


async def test_the_probes_get_through_an_unconfined_worker(monkeypatch):
    real_open = Sandbox.open

    async def open_claiming_every_guard(*args, **kwargs):
        sandbox = await real_open(*args, **kwargs)
        sandbox.missing_guards = ()
        return sandbox

    monkeypatch.setattr(Sandbox, "open", open_claiming_every_guard)
    holding = {finding.guard for finding in await check_sandbox("none") if finding.holds}
    assert holding == {"memory", "time", "rollback"}


async def test_a_thread_that_predates_confinement_is_not_passed_off_as_confined(open_sandbox):
    with pytest.raises(SandboxError, match="files, network, signals"):
        await open_sandbox(extension="tests.sandbox.stray_thread:Relay", isolation="strict")


def test_doctor_reports_every_guard():
    shown = CliRunner().invoke(app, ["doctor"])
    assert shown.exit_code == 0
    assert "Every guard holds." in shown.stdout
    report = json.loads(CliRunner().invoke(app, ["doctor", "--json"]).stdout)
    assert report["ok"] and len(report["guards"]) == 8
