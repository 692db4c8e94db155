"""The viewer on a trace of 10,000 events, beside the same viewer on one of 100, in headless Chromium.

    python benchmarks/viewer.py

Each figure is a median of CPU time, which a busy machine inflates least: Python's, or that of the page's main thread
until it has painted. Exits with 1 if an action takes over 100 ms.
"""

import platform
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from rlmenv.trace.reader import read_trace
from rlmenv.viewer import write_view
from tests.support.browser import open_page
from tests.viewer.runs import record_batches

LIMIT_MS = 100
ROUNDS = 9

KEY = "document.getElementById('tree').dispatchEvent(new KeyboardEvent('keydown', {key: '%s', bubbles: true}))"
SEARCH = "const box = document.getElementById('search'); box.value = '%s'; box.dispatchEvent(new Event('input'))"
ACTIONS = {
    "expand or collapse all": "document.getElementById('fold').click()",
    "move one step": KEY % "ArrowDown",
    "zoom": KEY % "z",
    "search, no match": SEARCH % "absent words",
    "search, all match": SEARCH % "lorem",
}
UNTIL_PAINTED = "() => { %s; return new Promise((done) => requestAnimationFrame(() => setTimeout(done))) }"


def median_ms(clock, work):
    def once():
        began = clock()
        work()
        return (clock() - began) * 1000

    return statistics.median(once() for _ in range(ROUNDS))


def measure(trace):
    figures = {"write the page": median_ms(time.process_time, lambda: write_view(trace))}
    address = write_view(trace).as_uri()
    with open_page() as page:
        page.goto(address)
        devtools = page.context.new_cdp_session(page)
        devtools.send("Performance.enable", {"timeDomain": "threadTicks"})

        def main_thread():
            metrics = devtools.send("Performance.getMetrics")["metrics"]
            return next(metric["value"] for metric in metrics if metric["name"] == "ThreadTime")

        def paint(action=""):
            page.evaluate(UNTIL_PAINTED % action)

        def load_ms():
            page.reload()  # This sets Chromium's counter back to zero.
            paint()
            return main_thread() * 1000

        figures["open it"] = statistics.median(load_ms() for _ in range(ROUNDS))
        for name, action in ACTIONS.items():
            figures[name] = median_ms(main_thread, lambda action=action: paint(action))
    return figures


def main():
    print(f"Python {platform.python_version()}, {platform.machine()}")
    measured = []
    with tempfile.TemporaryDirectory() as folder:
        for calls in (5, 1000):
            record_batches(trace := Path(folder, f"{calls}.jsonl"), cells=5, calls=calls)
            measured.append(measure(trace))
            print(f"{len(read_trace(trace).events):,} events: a page of {write_view(trace).stat().st_size:,} bytes")
    small, large = measured
    for name in large:
        print(f"{name:24}{small[name]:8.1f} ms{large[name]:8.1f} ms{large[name] / small[name]:8.1f}x")
    return int(any(large[name] > LIMIT_MS for name in ACTIONS))


if __name__ == "__main__":
    sys.exit(main())
