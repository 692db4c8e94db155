"""The task sets behind `tasks.json`, which the first release (ce22729) wrote, and what is stored of each."""

import gzip
import hashlib
import json
import unicodedata

from rlmenv.tasks import load_tasks, task_from_id

FAMILIES = ("needle", "multihop", "count", "aggregate", "labels", "pairs")
SPLITS = ("train", "test", "unseen")

# Six tasks reach every kind of question. 300KB takes more than one block of lines.
IDS = [
    *(f"{family}-{split}-2KB-0-{index}" for family in FAMILIES for split in SPLITS for index in range(6)),
    *(f"{family}-train-300KB-7-1000003" for family in FAMILIES),
]

_LABELLED_ROWS = [
    f"Café note {number}{' please' * (number % 4)} on {label},{label}"
    for label in ("billing", "delivery", "refund", "login")
    for number in range(20)
]
_CSV = (
    'id,question,answer,context\nt1,Who runs the café?,Zoë,"Zoë runs it.\n\nIt opens at 9, daily."\nt2,Cups?,007,007\n'
)
_JSON_ROWS = [
    {"id": 1, "task_prompt": "Who?", "expected_answer": "Zoë", "context": "Zoë 東京 😀\r\nsecond line"},
    {"id": 2, "task_prompt": "How much?", "expected_answer": 3.5, "context": {"z": [1, None, 2.5], "a": {"é": True}}},
    {"id": 3, "task_prompt": "Which?", "expected_answer": ["a", "b"], "context": ["x", "y"], "metric": "set_f1"},
]
_OOLONG_ROW = {
    "id": 17,
    "question": "When?",
    "answer": "[datetime.date(2023, 1, 6)]",
    "answer_type": "ANSWER_TYPE.DATE",
    "context_window_text": "A transcript",
}
_CONTEXT_FILES = ["notes/a.txt", "notes/wide.txt", "notes/excel.csv", "notes", "notes/*.txt", ["notes/a.txt", "log.gz"]]


def _json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


FILES = {
    "texts.csv": "\n".join(["text,label", *_LABELLED_ROWS]).encode(),
    "tasks.csv": _CSV.encode(),
    "excel.csv": f"My tasks\n{_CSV}".replace("\n", "\r\n").encode("cp1252"),
    "wide.csv": _CSV.encode("utf-16"),
    "macos.csv": unicodedata.normalize("NFD", _CSV).encode(),
    "tasks.jsonl": _json_lines(_JSON_ROWS),
    "tasks.jsonl.gz": gzip.compress(_json_lines(_JSON_ROWS)),
    "oolong.jsonl": _json_lines([_OOLONG_ROW]),
    "files.jsonl": _json_lines({"question": "Who?", "answer": "Zoë", "context_file": name} for name in _CONTEXT_FILES),
    "notes/a.txt": unicodedata.normalize("NFD", "\ufeffZoë was here.\r\nSo was Ada.\r\n").encode(),
    "notes/wide.txt": "Zoë 東京\r\n".encode("utf-16"),
    "notes/excel.csv": "name;price\r\nCafé crème;3 €\r\n".encode("cp1252"),
    "log.gz": gzip.compress(b"12:00 INFO started\n"),
}

GENERATED_SETS = [
    *(f"{family}?csv=texts.csv&split={split}" for family in FAMILIES for split in SPLITS),
    "needle,count?size=2KB,1MB&count=7&seed=3&metric=fuzzy",
    "labels,needle?csv=texts.csv&size=64KiB",
]
FILE_SETS = [
    *("tasks.csv", "excel.csv", "wide.csv", "macos.csv", "tasks.jsonl", "tasks.jsonl.gz", "oolong.jsonl"),
    *("files.jsonl", "tasks.jsonl?count=2&metric=token_f1"),
]


def write_files(folder):
    (folder / "notes").mkdir()
    for name, content in FILES.items():
        (folder / name).write_bytes(content)


def describe_task(task):
    return {
        "prompt": task.task_prompt,
        "answer": task.expected_answer,
        "metric": task.metric,
        "context_key": task.context_key,
        "context_sha256": hashlib.sha256(json.dumps(task.load_context()).encode()).hexdigest(),
    }


def describe_id(task_id):
    return describe_task(task_from_id(task_id, csv="texts.csv"))


def describe_set(source):
    """A slice has a fingerprint of its own, made from its tasks."""
    tasks = load_tasks(source)
    description = {"fingerprint": tasks.fingerprint, "fingerprint_of_first_two": tasks[:2].fingerprint}
    if source in FILE_SETS:
        description["tasks"] = {task.id: describe_task(task) for task in tasks}
    return description
