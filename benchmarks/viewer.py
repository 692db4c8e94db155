"""Time the viewer on a trace of 10,000 events, beside the same viewer on one of 100, in headless Chromium.

    python benchmarks/viewer.py [--rounds N]

Each figure is a median of CPU time, which a busy machine inflates least: Python's, or that of the page's main thread
until it has painted. It exits with 1 if the page shows a wrong count, or if the large trace misses a target:

- Writing its page takes at most 5 times as long as reading the trace, which is the floor.
- Opening the page, and each action in it, takes at most 10 times as long as with the small trace.
- No action takes over 100 ms.
"""

import argparse
import platform
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from rlmenv import read_trace
from rlmenv.viewer import write_view
from tests.support.browser import open_page
from tests.viewer.runs import record_batches

TIMES_READING = 5
TIMES_SMALL = 10
LIMIT_MS = 100
READ, WRITE, OPEN = "read the trace", "write the page", "open it"

KEY = "document.getElementById('tree').dispatchEvent(new KeyboardEvent('keydown', {key: '%s', bubbles: true}))"
SEARCH = "const box = document.getElementById('search'); box.value = '%s'; box.dispatchEvent(new Event('input'))"
ACTIONS = {
    "expand or collapse all": "document.getElementById('fold').click()",
    "move one step": KEY % "ArrowDown",
    "zoom": KEY % "z",
    "search, no match": SEARCH % "absent words",
    "search, all match": SEARCH % "lorem",
}


def paint(page, action=""):
    """Run a script in the page, and wait until the page has been painted."""
    page.evaluate(f"() => {{ {action}; return new Promise((done) => requestAnimationFrame(() => setTimeout(done))) }}")


def median_ms(clock, work, rounds):
    def once():
        began = clock()
        work()
        return (clock() - began) * 1000

    return statistics.median(once() for _ in range(rounds))


def measure(trace, calls, rounds):
    """The milliseconds of each step for one trace. Its run made `calls` model calls, which the page must show."""
    figures = {
        READ: median_ms(time.process_time, lambda: read_trace(trace), rounds),
        WRITE: median_ms(time.process_time, lambda: write_view(trace), rounds),
    }
    address = write_view(trace).as_uri()
    with open_page() as page:
        page.goto(address)
        devtools = page.context.new_cdp_session(page)
        devtools.send("Performance.enable", {"timeDomain": "threadTicks"})

        def main_thread():
            metrics = devtools.send("Performance.getMetrics")["metrics"]
            return next(metric["value"] for metric in metrics if metric["name"] == "ThreadTime")

        def load_ms():
            page.reload()  # This sets Chromium's counter back to zero.
            paint(page)
            return main_thread() * 1000

        figures[OPEN] = statistics.median(load_ms() for _ in range(rounds))
        for name, action in ACTIONS.items():
            figures[name] = median_ms(main_thread, lambda action=action: paint(page, action), rounds)
        if f"{calls:,}" not in (totals := page.locator("#totals dd").all_text_contents()):
            sys.exit(f"The page's totals are {totals}, but the run made {calls:,} model calls.")
    return figures


def meets(name, value, most, unit):
    print(f"{'met   ' if value <= most else 'MISSED'} {name}: {value:.1f}{unit}, at most {most}{unit}")
    return value <= most


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    print(f"Python {platform.python_version()}, {platform.machine()}")
    measured = []
    with tempfile.TemporaryDirectory() as folder:
        for calls in (5, 1000):
            result = record_batches(trace := Path(folder, f"{calls}.jsonl"), cells=5, calls=calls)
            measured.append(measure(trace, result.usage.calls, rounds))
            print(f"{len(read_trace(trace).events):,} events: a page of {write_view(trace).stat().st_size:,} bytes")
    small, large = measured
    for name in large:
        print(f"{name:24}{small[name]:8.1f} ms{large[name]:8.1f} ms{large[name] / small[name]:8.1f}x")
    verdicts = [
        meets("writing, beside reading", large[WRITE] / large[READ], TIMES_READING, "x"),
        *(
            meets(f"{name}, large beside small", large[name] / small[name], TIMES_SMALL, "x")
            for name in (OPEN, *ACTIONS)
        ),
        meets("the slowest action", max(large[name] for name in ACTIONS), LIMIT_MS, " ms"),
    ]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
