"""`rlmenv doctor`."""

import dataclasses
import json
import platform
import sys
from typing import Annotated

import typer

from rlmenv.errors import RLMEnvError, describe


def doctor(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False) -> None:
    """Show which of the sandbox's guards hold on this machine, by trying each. Exits with 1 if any does not."""
    from rlmenv.concurrency import run_blocking
    from rlmenv.sandbox.probes import check_sandbox

    try:
        findings = run_blocking(check_sandbox())
    except (RLMEnvError, OSError) as error:
        print(f"Error: {describe(error)}", file=sys.stderr)
        raise typer.Exit(1) from None
    all_hold = all(finding.holds for finding in findings)
    machine = f"Python {platform.python_version()} on {platform.system()} {platform.release()} ({platform.machine()})"
    if as_json:
        print(json.dumps({"ok": all_hold, "machine": machine, "guards": list(map(dataclasses.asdict, findings))}))
    else:
        print(machine)
        for finding in findings:
            print(f"{'ok' if finding.holds else 'MISSING':<8}{finding.guard:<10} {finding.promise}")
            if finding.advice:
                print(f"{'':<18} {finding.advice}")
        print("Every guard holds." if all_hold else 'isolation="auto" warns and runs here; "strict" refuses.')
    raise typer.Exit(0 if all_hold else 1)
