"""The worked examples of the compact briefing. A small model copies them, so it gets those for its input's format."""

import re

from rlmenv.rlm.overview import Format
from rlmenv.types import Message

NEW_INPUT = "Now a new input."
READ_PASSAGES = "If the answer stands above, call FINAL with it. Write code only to count, to measure or to search."
LABEL_RECORDS = (
    "If the question is about what texts mean, keywords miss most. Call the built-in classify(texts, labels)."
)
ASK_CHILDREN = "Unless they must be joined, do not parse these texts yourself. Hand each to the built-in rlm_query."

_SHORT_OUTPUT = 60


def after_output(output: str) -> str:
    """Say what may follow a cell's output. A short one is spelt out as a call, since small models copy it badly."""
    output = output.strip()
    if not output:
        return "Print the answer, or call FINAL with it."
    if len(output) > _SHORT_OUTPUT or "\n" in output:
        return "If this holds the answer, call FINAL with the answer alone. If not, write more code."
    call = f"FINAL({output if re.fullmatch(r'-?(?:0|[1-9][0-9]*)', output) else repr(output)})"
    return f"If this answers the question, call {call}. If not, write more code."


def _turn(user: str, code: str) -> list[Message]:
    return [{"role": "user", "content": user}, {"role": "assistant", "content": f"```python\n{code}\n```"}]


def _computed(question: str, code: str, output: object, *, about: str = "") -> list[Message]:
    """The answer is copied from the output, since a small model would copy a variable's name that it never set."""
    asked = "\n".join(filter(None, [about, f"Question: {question}"]))
    shown = f"Output:\n{output}\n\n{after_output(str(output))}"
    return _turn(asked, f"{code}\nprint(result)") + _turn(shown, f"FINAL({output!r})")


def _about_prose(*passages: str) -> str:
    quoted = "".join(f"> {passage}\n" for passage in passages)
    return f"`context` is running text. The passages that best match the question:\n{quoted}{READ_PASSAGES}"


def _read(question: str, passages: list[str], answer: str) -> list[Message]:
    return _turn(f"{_about_prose(*passages)}\nQuestion: {question}", f"FINAL({answer!r})")


_FOUND = "A dog barked.\n\nHis old hound, Biscuit, slept."
_READ_TABLE = "import csv, io\nrows = list(csv.DictReader(io.StringIO(context)))"
_READ_OBJECTS = 'import json\nrows = [json.loads(line) for line in context.split("\\n") if line.strip()]'

_PROSE = [
    *_read(
        "Who built the bridge?", ["Tom crossed the bridge.", "In 1821 Edda Thorne built the bridge."], "Edda Thorne"
    ),
    *_computed(
        "Are there more paragraphs about the mill or about the harbor?",
        'paragraphs = context.split("\\n\\n")\n'
        'counts = {word: sum(word in p for p in paragraphs) for word in ["mill", "harbor"]}\n'
        "result = max(counts, key=counts.get)",
        "harbor",
        about=_about_prose("The mill stood far from the harbor."),
    ),
    *_turn(
        _about_prose("The miller rose early.") + "\nQuestion: What was the miller's dog called?",
        'print(find_passages("dog hound named"))',
    ),
    *_turn(f"Output:\n{_FOUND}\n\n{after_output(_FOUND)}", "FINAL('Biscuit')"),
    *_computed("How often does the text ask something?", 'result = context.count("?")', 86),
    *_read("How did the new mill differ from the old?", ["The new mill stood taller than the one before."], "taller"),
]
_LINES = [
    *_computed(
        "What was the coldest reading in shed B?",
        """matching = [line for line in context.splitlines() if line.split()[2].removeprefix('shed:') == 'B']\n"""
        """result = min(int(line.split()[3].removeprefix('(').removesuffix(')')) for line in matching)""",
        2,
        about="`context` has 9,120 lines. Some of its lines:\n> 'day 14 shed:B (5) door open'\n"
        "The fields of each line:\n- int(line.split()[1]): such as 14, 15\n"
        "- line.split()[2].removeprefix('shed:'): such as 'B', 'A', 'C'\n"
        "- int(line.split()[3].removeprefix('(').removesuffix(')')): such as 5, 11\n"
        "- line.split()[5]: such as 'open', 'shut'",
    ),
    *_computed(
        "Which shed was least often found open?",
        "from collections import Counter\n"
        "matching = [line for line in context.splitlines() if line.split()[5] == 'open']\n"
        "counts = Counter(line.split()[2].removeprefix('shed:') for line in matching)\n"
        "result = min(counts, key=counts.get)",
        "C",
    ),
    *_turn(
        f"Some of its lines:\n> 'day 9 shed:A (7) door open'\n> 'day 9 shed:B (3) door shut'\n{READ_PASSAGES}\n"
        "Question: Look up day 9 for me. How warm was shed A?",
        "FINAL(7)",
    ),
]
_TABLE = [
    *_computed(
        "What share of the oaks are under 5 metres?",
        f'{_READ_TABLE}\noaks = [row for row in rows if row["species"] == "oak"]\n'
        'result = sum(float(row["height"]) < 5 for row in oaks) / len(oaks)',
        "0.25",
        about="`context` is a table. Its columns:\n- 'park': such as 'Elm Green', 'Mill Field'\n"
        "- 'species': such as 'oak', 'ash', 'lime'\n- 'height': such as '12.5', '3'",
    ),
    *_computed(
        "Which park's trees are shortest, added together?",
        f"from collections import Counter\n{_READ_TABLE}\ntotals = Counter()\n"
        'for row in rows:\n    totals[row["park"]] += float(row["height"])\nresult = min(totals, key=totals.get)',
        "Mill Field",
    ),
]
_JSON_LINES = [
    *_computed(
        "What is the earliest year of a poetry book?",
        f'{_READ_OBJECTS}\npoetry = [row for row in rows if row["shelf"] == "poetry"]\n'
        'result = min(row["year"] for row in poetry if row.get("year") is not None)',
        1798,
        about="`context` is JSON Lines. Their keys:\n- 'shelf': such as 'poetry', 'travel'\n"
        "- 'author': such as {'name': 'Ida Roe', 'born': 'Cork'}\n- 'year': such as 1911, 1874; often missing",
    ),
    *_computed(
        "Which birthplace is rarest among the travel writers?",
        f"from collections import Counter\n{_READ_OBJECTS}\n"
        'counts = Counter(row["author"]["born"] for row in rows if row["shelf"] == "travel")\n'
        "result = min(counts, key=counts.get)",
        "Leeds",
    ),
]
_FILES = [
    *_computed(
        "Which recipe is the shortest, in words?",
        "counts = {name: len(text.split()) for name, text in context.items()}\nresult = min(counts, key=counts.get)",
        "soups/leek.md",
        about="`context` is a dict of 85 entries. It maps paths to texts. Some keys: 'soups/leek.md', 'bread.md'.",
    ),
    *_computed(
        "How many steps say to stir?",
        'result = sum("Stir" in line for text in context.values() for line in text.splitlines())',
        214,
    ),
]
_VALUE = _computed(
    "What do the crates weigh together?",
    'result = sum(crate["kg"] for crate in context["crates"])',
    5210,
    about="`context` is a dict. Its structure: {'crates': [{'kg': 12}, ... 400 items]}",
)
_JSON = _computed(
    "What do the crates weigh together?",
    'import json\ndata = json.loads(context)\nresult = sum(crate["kg"] for crate in data["crates"])',
    5210,
    about="`context` is JSON. Its structure: {'crates': [{'kg': 12}, ... 400 items]}",
)
_BY_FORMAT = {
    Format.PROSE: _PROSE,
    Format.LINES: _LINES,
    Format.TABLE: _TABLE,
    Format.JSON_LINES: _JSON_LINES,
    Format.JSON: _JSON,
    Format.FILES: _FILES,
    Format.VALUE: _VALUE,
}


def _judged(about: str, texts: str, reading: str = "") -> list[Message]:
    labelling = f'labels = classify({texts}, ["praises the food", "complains of the food", "something else"])'
    code = [reading, labelling, 'result = labels.count("complains of the food")']
    about = f"{about} 'The soup came cold.', 'Lovely view!'\n{LABEL_RECORDS}"
    return _computed("How many guests disliked their meal?", "\n".join(filter(None, code)), 12, about=about)


_REVIEWS = '[row["review"] for row in rows]'
_BY_MEANING = {
    Format.LINES: _judged("`context` has 60 lines, such as", "context.splitlines()"),
    Format.TABLE: _judged("`context` is a table. Its columns:\n- 'review': such as", _REVIEWS, _READ_TABLE),
    Format.JSON_LINES: _judged("`context` is JSON Lines. Their keys:\n- 'review': such as", _REVIEWS, _READ_OBJECTS),
}
_BY_CHILDREN = _computed(
    "What is the highest tide in any of them?",
    'tides = [rlm_query("What is the highest tide?", context=text, output_type=float) for text in context.values()]\n'
    "result = max(tides)",
    "6.1",
    about="`context` is a dict of 2 entries. Each is a text:\n"
    "context['cove.txt'] starts 'Monday: 4.2 m\\n'...\ncontext['pier.xml'] starts '<tide metres=\"5.0\"/>\\n'...\n"
    + ASK_CHILDREN,
)


def worked_examples(format: Format, *, subcalls: bool, children: bool) -> list[Message]:
    """Give the examples for a format. They show sub-calls and children only where those would be of use."""
    meaning = _BY_MEANING.get(format, []) if subcalls else []
    return [dict(message) for message in (_BY_CHILDREN if children else _BY_FORMAT[format] + meaning)]
