"""Measure `rlmenv view --whole-prompts` on 10 MB of real text: the source of Python's standard library.

    python -m benchmarks.whole_prompts [--passes N]

A scripted model sends the text in 100 sub-calls, once for each pass. It exits with 1 if a prompt is not rebuilt as it
was sent, if the trace is larger than a tenth of what was sent, or if the page's search misses a line in a prompt.
"""

import argparse
import contextlib
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from benchmarks.viewer import paint
from rlmenv import LocalRLMRunner, TraceFile, load_context
from rlmenv.replay import replay_prompts
from rlmenv.viewer import write_view
from tests.support.browser import open_page
from tests.support.scripts import is_subcall, repl

SIZE, PIECE = 10_000_000, 100_000
NEEDLE = "The crate is in Bergen."


def library_source():
    root = Path(sysconfig.get_path("stdlib"))
    files = (path for path in sorted(root.rglob("*.py")) if "site-packages" not in path.relative_to(root).parts)
    text = "".join(path.read_text(encoding="utf-8", errors="ignore") for path in files)[: SIZE - len(NEEDLE)]
    middle = len(text) // 2 + PIECE // 2
    return text[:middle] + NEEDLE + text[middle:]


def record(folder, passes):
    """Gives the trace's path, and the prompts that the model got."""
    sent = []

    async def model(messages):
        if is_subcall(messages):
            sent.append(messages[0]["content"])
            return "Nothing of note."
        turn = sum(message["role"] == "assistant" for message in messages)
        pieces = f"[f'Pass {turn}: ' + context[at : at + {PIECE}] for at in range(0, len(context), {PIECE})]"
        return repl(f"llm_query_batched({pieces})" if turn < passes else "FINAL('Bergen')")

    (source := folder / "library.txt").write_text(library_source(), encoding="utf-8")
    trace = TraceFile(folder / "run.jsonl", paths=source)
    LocalRLMRunner(model, max_total_tokens=None).run(load_context(source), "Where is the crate?", trace=trace)
    return trace.path, sent


@contextlib.contextmanager
def timed(name):
    began = time.perf_counter()
    yield
    print(f"{name:32}{time.perf_counter() - began:8.2f} s")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--passes", type=int, default=1)
    passes = parser.parse_args().passes
    with tempfile.TemporaryDirectory() as folder, open_page() as page:
        trace, sent = record(Path(folder), passes)
        sizes = {"trace": trace.stat().st_size, "page": write_view(trace).stat().st_size}
        with timed("rebuild the prompts"):
            prompts = replay_prompts(trace)
        with timed("write the page"):
            view = write_view(trace, prompts=prompts)
        with timed("open it"):
            page.goto(view.as_uri())
            paint(page)
        with timed("search"):
            page.fill("#search", NEEDLE)
            paint(page)
        found = page.text_content("#found")
        with timed("show all of a prompt"):
            page.click("text=Show all")
            paint(page)
        for name, size in (sizes | {"page with whole prompts": view.stat().st_size}).items():
            print(f"{name:32}{size / 1e6:8.2f} MB")
    checks = {
        f"all {len(sent):,} prompts are as they were sent": sorted(prompts.values()) == sorted(sent),
        "the trace is under a tenth of what was sent": sizes["trace"] < SIZE * passes / 10,
        f"the search finds the line in each pass ({found})": found.split()[0] == str(passes),
    }
    for name, is_met in checks.items():
        print("met   " if is_met else "MISSED", name)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
