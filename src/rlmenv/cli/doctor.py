"""`rlmenv doctor` shows which of the sandbox's guards hold on this machine."""

import dataclasses
import platform

import typer

from rlmenv.cli import flags
from rlmenv.cli.output import FAILED, print_json, say
from rlmenv.concurrency import run_blocking
from rlmenv.errors import RLMEnvError, describe
from rlmenv.sandbox.probes import check_sandbox

app = flags.subcommand()


@app.command()
def doctor(as_json: flags.Json = False) -> None:
    """Show which of the sandbox's guards hold on this machine, by trying each. Exits with 1 if any does not."""
    try:
        findings = run_blocking(check_sandbox())
    except (RLMEnvError, OSError) as error:
        say(f"Error: {describe(error)}")
        raise typer.Exit(FAILED) from None
    all_hold = all(finding.holds for finding in findings)
    machine = f"Python {platform.python_version()} on {platform.system()} {platform.release()} ({platform.machine()})"
    if as_json:
        print_json({"ok": all_hold, "machine": machine, "guards": list(map(dataclasses.asdict, findings))})
    else:
        print(machine)
        for finding in findings:
            print(f"{'ok' if finding.holds else 'MISSING':<8}{finding.guard:<10} {finding.promise}")
            if finding.advice:
                print(f"{'':<18} {finding.advice}")
        print("Every guard holds." if all_hold else "--isolation auto warns and runs here; strict refuses.")
    raise typer.Exit(0 if all_hold else FAILED)
