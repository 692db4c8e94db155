"""Time and memory of `load_context` against a plain read and decode: python benchmarks/loading.py

Each measurement is a fresh process that reads a generated log from the page cache. The two readers take turns, and
the best of the repeats counts. Time is processor time, which other work on the machine disturbs least.
"""

import argparse
import gzip
import json
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from rlmenv.inputs import load_context


@dataclass(frozen=True)
class Kind:
    user: str
    encoding: str = "utf-8"
    newline: str = "\n"
    compressed: bool = False


KINDS = {
    "ASCII": Kind("zoe"),
    "UTF-8": Kind("Zoë 東京"),
    "UTF-8, BOM, CRLF": Kind("Zoë 東京", "utf-8-sig", "\r\n"),
    "ASCII, CRLF": Kind("zoe", newline="\r\n"),
    "UTF-16": Kind("Zoë 東京", "utf-16"),
    "Windows-1252": Kind("Zoë", "cp1252"),
    "gzip": Kind("zoe", compressed=True),
}


def write_log(path: Path, kind: Kind, megabytes: int) -> None:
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


def read_plainly(path: Path, kind: Kind) -> str:
    """The peer is told the encoding, and leaves line ends as they are."""
    data = path.read_bytes()
    return (gzip.decompress(data) if kind.compressed else data).decode(kind.encoding)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def measure_here(reader: str, path: Path, kind: Kind) -> tuple[float, float]:
    memory, start = peak_megabytes(), time.process_time()
    text = read_plainly(path, kind) if reader == "plain" else load_context(path, on_notice=lambda _: None)
    result = time.process_time() - start, peak_megabytes() - memory
    if kind.user not in text[:200]:
        raise SystemExit(f"The {reader} reader misread {path}.")
    return result


def measure(reader: str, path: Path, kind_name: str) -> list[float]:
    command = [sys.executable, __file__, "--measure", reader, str(path), kind_name]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[30, 300])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        reader, path, kind_name = args.measure
        print(json.dumps(measure_here(reader, Path(path), KINDS[kind_name])))
        return

    print("| Input | MB | Seconds | Against plain | Peak MB | Against plain |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "server.log")
        for name in args.kinds:
            for megabytes in args.megabytes:
                write_log(path, KINDS[name], megabytes)
                runs = [measure("loader", path, name) + measure("plain", path, name) for _ in range(args.repeats)]
                seconds, peak, plain_seconds, plain_peak = map(min, zip(*runs, strict=True))
                print(
                    f"| {name} | {megabytes} | {seconds:.3f} | {seconds / plain_seconds:.2f}x "
                    f"| {peak:.0f} | {peak / plain_peak:.2f}x |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
