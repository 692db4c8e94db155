"""`rlmenv view` writes a trace as one HTML page, and opens it."""

import os
import sys
import webbrowser
from pathlib import Path
from typing import Annotated

import typer

from rlmenv.cli import flags
from rlmenv.cli.output import print_text, say
from rlmenv.viewer import write_view

app = flags.subcommand()


@app.command()
def view(
    trace: Annotated[Path, typer.Argument(help="A file written by --trace.")],
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Default: the trace's path, ending in .html.")] = None,
    open_page: Annotated[bool, typer.Option("--open/--no-open", help="Show the page in your browser.")] = True,
) -> None:
    """Write a trace as one self-contained HTML page, print its path, and open it."""
    page = write_view(trace, out)
    print_text(str(page))
    if open_page and not _open_in_browser(page):
        say("No browser could be opened here. The page needs no other file, so you can copy it anywhere.")


def _open_in_browser(page: Path) -> bool:
    # With no display, Python would start a text browser, which takes over the terminal and cannot show the page.
    if sys.platform == "linux" and not any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
        return False
    return webbrowser.open(page.resolve().as_uri())
