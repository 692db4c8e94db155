"""The cost of a job that is run again on a grown input: `python -m benchmarks.rerun [QUERIES.csv]`.

The real command labels 3,000 rows through a scripted model on loopback, and then again with 1% appended. The file has
the columns `text` and `category`, as BANKING77 does, and without one the rows are made up. It exits with 1 if an answer
is wrong, or if the rerun with `--like` and `--cache` takes 5% or more of the first run's tokens.
"""

import csv
import json
import random
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.support.command import rlmenv
from tests.support.model_server import ModelServer, Request

ROWS, APPENDED, MOST_SHARE = 3000, 30, 0.05
QUESTION = "Label each query with one of the intents, write the labels as CSV, and give the five commonest."
LOOK = """```repl
import csv, io
rows = list(csv.DictReader(io.StringIO(context['queries.csv'])))
intents = context['intents.txt'].split()
print(len(rows), rows[:3], len(intents))
```"""
WORK = """```repl
from collections import Counter
labels = classify([row['text'] for row in rows], intents, "These are a bank's customer queries.")
with open('output/labels.csv', 'w', newline='') as file:
    csv.writer(file).writerows(zip([row['text'] for row in rows], labels))
top = Counter(labels).most_common(5)
print(top)
```"""


def read_rows(path: str | None) -> list[tuple[str, str]]:
    if path is None:
        return [(f"Why has payment {n} not arrived on my card?", f"intent_{n % 77}") for n in range(ROWS + APPENDED)]
    with open(path, encoding="utf-8", newline="") as file:
        rows = [(" ".join(row["text"].split()), row["category"]) for row in csv.DictReader(file)]
    random.Random(0).shuffle(rows)
    return rows[: ROWS + APPENDED]


def scripted(labels: dict[str, str], request: Request) -> str:
    """The root looks, works and answers. The sub-model knows every label."""
    if len(request.messages) > 1:
        is_done = "Counter(labels)" in request.messages[-2]["content"]
        return "FINAL_VAR(top)" if is_done else WORK if len(request.messages) > 2 else LOOK
    numbered = re.findall(r"^(\d+)\. (.*)$", request.prompt, re.MULTILINE)
    return "\n".join(f"{number}. {labels[text]}" for number, text in numbered)


def ask(folder: Path, rows: list[tuple[str, str]], *arguments: str) -> dict:
    with open(folder / "data" / "queries.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["text"], *([text] for text, _ in rows)])
    done = rlmenv("ask", *arguments, "--json", "--quiet", "--out", "out", cwd=folder)
    result = json.loads(done.stdout or sys.exit(done.stderr))
    if result["final_answer"] != str(Counter(label for _, label in rows).most_common(5)):
        sys.exit(f"Wrong answer: {result['final_answer']}\n{done.stderr}")
    return result["usage"]


def main() -> int:
    rows = read_rows(sys.argv[1] if sys.argv[1:] else None)
    labels = dict(rows)
    rows = [(text, labels[text]) for text, _ in rows]  # A text that occurs twice has one label.
    with tempfile.TemporaryDirectory() as name, ModelServer(lambda request: scripted(labels, request)) as server:
        folder, model = Path(name), ["--model", "scripted", "--base-url", server.base_url]
        (folder / "data").mkdir()
        (folder / "data" / "intents.txt").write_text("\n".join(sorted(set(labels.values()))))
        first = ask(folder, rows[:ROWS], QUESTION, "data", *model, "--cache", "cache", "--trace", "first.jsonl")
        runs = {
            "The first run": first,
            "Asked again": ask(folder, rows, QUESTION, "data", *model),
            "--like and --cache": ask(folder, rows, "--like", "first.jsonl", "data", *model, "--cache", "cache"),
        }
    for title, usage in runs.items():
        share = usage["total_tokens"] / first["total_tokens"]
        print(f"{title:<20} {usage['calls']:>4} calls {usage['total_tokens']:>8,} tokens {share:>7.1%}")
    print(f"{'met' if share < MOST_SHARE else 'MISSED':<6} the rerun takes under {MOST_SHARE:.0%} of the tokens")
    return int(share >= MOST_SHARE)


if __name__ == "__main__":
    sys.exit(main())
