"""This module holds what the loader knows of the rows of OOLONG, RULER and LongBench, so that they need no mapping."""

import re
from collections.abc import Sequence
from typing import Any

from rlmenv.tasks.files.rows import Row, is_blank, plain_name

OOLONG_CONTEXT = "context_window_text"
OOLONG_LABELLED_CONTEXT = "context_window_text_with_labels"
_OOLONG_METRICS = {"ANSWER_TYPE.USER": "oolong_user", "ANSWER_TYPE.COMPARISON": "oolong_comparison"}

_RULER_TASK_OF_ALL = re.compile(r"niah|vt$|cwe|fwe|variable_tracking|(?:common|freq)_words")
_ASKS_FOR_ALL = re.compile(
    r"\b(?:what are|find|list|name|give) all\b|\bmost (?:common|frequently appeared) words\b", re.IGNORECASE
)
_RULER_QUESTION = re.compile(r"Question:|What (?:is|are all) the special magic")
_LONGEST_QUESTION = 1000

_SUMMARIES = {"gov_report", "multi_news", "vcsum", "qmsum", "samsum", "dureader"}
_CLASSIFY = "The context has labelled examples. Answer with the label of this one, spelt as it is there."
_NEXT_LINE = "Answer with the next line of this code and nothing else."
# LongBench keeps each set's instruction outside its rows, and in these sets `input` is empty or is no question.
_LONGBENCH_INSTRUCTIONS = {
    "gov_report": "Summarise the report in the context in about a page.",
    "multi_news": "Summarise the news articles in the context in about a page.",
    "vcsum": "Summarise the meeting in the context, in Chinese.",
    "samsum": "Summarise this dialogue in a few short sentences, as the examples in the context do.",
    "trec": _CLASSIFY,
    "lsht": _CLASSIFY,
    "passage_count": "Some paragraphs of the context repeat. How many different ones are there? Give the number only.",
    "passage_retrieval_en": 'Which paragraph of the context does this text summarise? Answer as in "Paragraph 7".',
    "passage_retrieval_zh": 'Which paragraph of the context does this text summarise? Answer as in "段落7".',
    "lcc": f"The context is the start of a program. {_NEXT_LINE}",
    "repobench-p": f"The context holds other files of the same project. {_NEXT_LINE}",
}


def oolong_metric(row: Row) -> str | None:
    """Return the metric for a row of OOLONG, or `None` for any other row. OOLONG-real has no `answer_type`."""
    answer_type = str(row.values.get("answer_type"))
    if OOLONG_CONTEXT in row.values and "answer_type" not in row.values:
        return "oolong_real"
    if OOLONG_CONTEXT in row.values or answer_type.startswith("ANSWER_TYPE."):
        return _OOLONG_METRICS.get(answer_type, "oolong")
    return None


def wants_all(row: Row, column: str, members: Sequence[Any], prompt: str) -> bool:
    """Return whether a list holds values that are all wanted, as in RULER's tasks other than question answering."""
    task = str(row.values.get("task", ""))
    if task.startswith("qa") or _longbench_set(row):
        return False
    if _RULER_TASK_OF_ALL.match(task):
        return True
    if plain_name(column) != "outputs":
        return bool(_ASKS_FOR_ALL.search(prompt))
    if "based on the given documents" in str(row.values.get("input"))[:_LONGEST_QUESTION]:
        return False
    # RULER's own files do not name their task. Its values are distinct single words, and are never names.
    words = list(map(str, members))
    are_values = len(set(words)) == len(words) and not any(
        " " in word or (word.isalpha() and word.istitle()) for word in words
    )
    return are_values or bool(_ASKS_FOR_ALL.search(prompt))


def ruler_question(text: str) -> str:
    """Return the question that ends a RULER row's `input`, which holds the instruction and the haystack too."""
    tail = text[-_LONGEST_QUESTION:]
    starts = [match.start() for match in _RULER_QUESTION.finditer(tail)]
    return tail[starts[-1] if starts else tail.rfind("\n") + 1 :].strip()


def is_summary(row: Row) -> bool:
    """Return whether this is a row that LongBench scores by its overlap with a long reference text."""
    return _longbench_set(row) in _SUMMARIES


def longbench_question(row: Row) -> str | None:
    """Return the whole question of a LongBench row whose `input` is not enough, or `None` for any other row."""
    instruction = _LONGBENCH_INSTRUCTIONS.get(_longbench_set(row))
    return (
        instruction if not instruction or is_blank(row.values["input"]) else f"{instruction}\n\n{row.values['input']}"
    )


def _longbench_set(row: Row) -> str:
    is_longbench = {"input", "context", "answers", "dataset"} <= row.values.keys()
    return str(row.values["dataset"]).removesuffix("_e") if is_longbench else ""
