"""The viewer on a trace of 10,000 events, beside the same viewer on one of 100, in headless Chromium.

    python benchmarks/viewer.py

Each figure is a median. An action is timed until its layout is done. Exits with 1 if one takes over 100 ms.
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
TIMED = """() => {
  const began = performance.now();
  %s;
  document.body.offsetHeight;
  const took = performance.now() - began;
  return new Promise((done) => requestAnimationFrame(() => done(took)));
}"""


def median_ms(work):
    return statistics.median(work() for _ in range(ROUNDS))


def measure(trace):
    def write():
        began = time.process_time()
        write_view(trace)
        return (time.process_time() - began) * 1000

    def load():
        page.goto(address)
        return page.evaluate("performance.getEntriesByType('navigation')[0].domComplete")

    figures = {"write the page (CPU)": median_ms(write)}
    address = write_view(trace).as_uri()
    with open_page() as page:
        figures["open it"] = median_ms(load)
        for name, action in ACTIONS.items():
            figures[name] = median_ms(lambda action=action: page.evaluate(TIMED % action))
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
