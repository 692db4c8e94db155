"""Compare the time and memory of `load_context` with a plain read and decode: python benchmarks/loading.py

Each measurement is a fresh process that reads a generated log from the page cache. The two readers take turns, and
the best of the repeats counts. Time is processor time, which other work on the machine disturbs least.
The exit status is 1 if a text is misread, or if unzipped UTF-8 takes more than twice the plain time or memory.
"""

import argparse
import gzip
import hashlib
import io
import json
import resource
import subprocess
import sys
import tempfile
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

from rlmenv import load_context

LIMIT = 2.0


@dataclass(frozen=True)
class Kind:
    user: str
    encoding: str = "utf-8"
    newline: str = "\n"
    compressed: bool = False
    zipped: bool = False

    @property
    def has_target(self) -> bool:
        return self.encoding.startswith("utf-8") and not self.zipped


KINDS = {
    "ASCII": Kind("zoe"),
    "UTF-8": Kind("Zoë 東京"),
    "UTF-8, BOM, CRLF": Kind("Zoë 東京", "utf-8-sig", "\r\n"),
    "ASCII, CRLF": Kind("zoe", newline="\r\n"),
    "UTF-16": Kind("Zoë 東京", "utf-16"),
    "Windows-1252": Kind("Zoë", "cp1252"),
    "gzip": Kind("zoe", compressed=True),
    "zip": Kind("zoe", zipped=True),
}


def write_log(path: Path, kind: Kind, megabytes: int) -> Path:
    block = "".join(
        f"2026-03-01T12:{n % 60:02}:{n * 7 % 60:02}Z INFO user={kind.user} GET /orders/{n * 7919} 200 {n % 900} ms"
        + kind.newline
        for n in range(5000)
    )
    repeats = round(megabytes * 1e6 / len(block.encode(kind.encoding)))
    options = {"encoding": kind.encoding, "newline": ""}
    with gzip.open(path, "wt", 1, **options) if kind.compressed else open(path, "w", **options) as file:
        for _ in range(repeats):
            file.write(block)
    if kind.zipped:
        with zipfile.ZipFile(packed := path.with_suffix(".zip"), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.write(path, path.name)
        return packed
    return path


def read_plainly(path: Path, kind: Kind) -> str:
    """The peer is told the encoding, and leaves line ends as they are."""
    data = zipfile.Path(path, "server.log").read_bytes() if kind.zipped else path.read_bytes()
    return (gzip.decompress(data) if kind.compressed else data).decode(kind.encoding)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure_here(reader: str, path: Path, kind: Kind) -> tuple[float, float, str]:
    """Return the seconds, the growth in peak memory, and a hash of the text that was read."""
    load_context(io.BytesIO(b"warm"))  # pydantic sets itself up on first use. Like imports, that is not timed.
    memory, start = peak_megabytes(), time.process_time()
    text = read_plainly(path, kind) if reader == "plain" else load_context(path, on_notice=lambda _: None)
    seconds, peak = time.process_time() - start, peak_megabytes() - memory
    text = text["server.log"] if isinstance(text, dict) else text
    expected_form = text.replace("\r\n", "\n") if reader == "plain" else text
    return seconds, peak, hashlib.sha256(expected_form.encode()).hexdigest()


def measure(reader: str, path: Path, kind_name: str) -> list:
    command = [sys.executable, __file__, "--measure", reader, str(path), kind_name]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def compare(path: Path, name: str, megabytes: int, repeats: int) -> list[str]:
    """Print one row of the table, and return what failed."""
    path = write_log(path, KINDS[name], megabytes)
    runs = [measure("loader", path, name) + measure("plain", path, name) for _ in range(repeats)]
    seconds, peak, digest, plain_seconds, plain_peak, plain_digest = map(min, zip(*runs, strict=True))
    time_ratio, memory_ratio = seconds / plain_seconds, peak / plain_peak
    print(
        f"| {name} | {megabytes} | {seconds:.3f} | {time_ratio:.2f}x | {peak:.0f} | {memory_ratio:.2f}x |", flush=True
    )
    if digest != plain_digest:
        return [f"Misread: {name}, {megabytes} MB"]
    if KINDS[name].has_target and max(time_ratio, memory_ratio) > LIMIT:
        return [f"Missed the target of {LIMIT:g}x: {name}, {megabytes} MB"]
    return []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[30, 300])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        reader, path, kind_name = args.measure
        print(json.dumps(measure_here(reader, Path(path), KINDS[kind_name])))
        return 0

    print("| Input | MB | Seconds | Against plain | Peak MB | Against plain |\n|---|--:|--:|--:|--:|--:|")
    failures = []
    with tempfile.TemporaryDirectory() as folder:
        for name in args.kinds:
            for megabytes in args.megabytes:
                failures += compare(Path(folder, "server.log"), name, megabytes, args.repeats)
    print("\n".join(failures) or f"All texts are right, and UTF-8 is within {LIMIT:g}x.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
