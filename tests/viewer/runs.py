"""Real traces from scripted models."""

import asyncio
import json
import re

from rlmenv import CodeExecutionRubric, ExactMatchRubric, LocalRLMRunner, ModelError, Price, REPLRubric
from rlmenv.viewer import write_view
from tests.support.scripts import is_subcall, repl, task_of

QUESTION = "Which port has the damaged crate?"
WIDTH = 4
HOSTILE_NAME = "<b id=injected>.pdf"


def weigh(crate, unit="kg"):
    return {"crate": crate, unit: 61}


def record_tour(path, text="Bergen"):
    """A run with one of everything: a failing cell, a parallel batch, a failed call, a child and a tool."""
    together = asyncio.Barrier(WIDTH)
    root_turns = [
        "First a look at the data.\n" + repl("print(context)\nmissing_name"),
        repl(f"notes = llm_query_batched([f'part {{n}}' for n in range({WIDTH})])\nprint(len(notes))"),
        repl("print(weigh(7, unit='lb'))\nport = rlm_query('Name the port.', context=context)"),
        repl("FINAL(port)"),
    ]

    async def model(messages):
        if is_subcall(messages):
            if messages[0]["content"].startswith("part"):
                await together.wait()
            if messages[0]["content"] == "part 2":
                raise ModelError("the needle of an error")
            return f"{text} in {messages[0]['content']}"
        if task_of(messages) == "Name the port.":
            return repl("llm_query('check')\nFINAL(context)")
        return root_turns[sum(message["role"] == "assistant" for message in messages)]

    rubric = REPLRubric(ExactMatchRubric(), CodeExecutionRubric())
    runner = LocalRLMRunner(model, price=Price(100, 400), tools=[weigh], rubric=rubric, max_batch_workers=WIDTH)
    return runner.run(text, f"{QUESTION} {text}", expected_answer=text, trace=path)


def record_batches(path, cells, calls):
    """`cells` turns, each with a batch of `calls` sub-calls, and so about `2 * cells * calls` events."""

    async def model(messages):
        if is_subcall(messages):
            await asyncio.sleep(0)  # So that calls overlap.
            return f"Nothing of note in {messages[0]['content'][:40]}."
        turn = sum(message["role"] == "assistant" for message in messages)
        batch = f"notes = llm_query_batched([f'piece {turn}-{{n}}; ' + context for n in range({calls})])"
        return repl(batch if turn < cells else "FINAL(len(notes))")

    runner = LocalRLMRunner(model, price=Price(1, 4), max_llm_calls=None, max_iterations=cells + 1)
    return runner.run("lorem ipsum " * 80, "Read every piece.", trace=path)


def record_citing(path, text):
    """A run that cites `text`, has a child cite too, and delivers a file."""

    def model(messages):
        if task_of(messages) == "Who slept?":
            return repl("cite('The mate slept.')\nFINAL('The mate')")
        write = f"open('output/{HOSTILE_NAME}', 'w').write('x')"
        return repl(f"cite(context[{HOSTILE_NAME!r}][9:])\n{write}\nFINAL(rlm_query('Who slept?'))")

    context = {HOSTILE_NAME: f"[page 2]\n{text}", "deck.txt": "The mate slept."}
    return LocalRLMRunner(model).run(context, QUESTION, trace=path, out=path.with_name("out"))


def record_reading(path, needle, expected_answer=None):
    """A run that sends both halves of a text, and gives a child the second, in whose middle is `needle`."""
    entries = [f"Entry {number} of the log." for number in range(6000)]
    entries[4321] = f"{needle}\n"
    code = "a, b = context[:60_000], context[60_000:]\nllm_query_batched([a, b])\nrlm_query('kid', context=b)"

    def model(messages):
        if is_subcall(messages):
            return "Nothing."
        return repl("FINAL(1)" if task_of(messages) == "kid" else f"{code}\nFINAL('Oslo')")

    runner = LocalRLMRunner(model, price=Price(0.0001, 0.0001))
    return runner.run(" ".join(entries), QUESTION, expected_answer=expected_answer, trace=path)


def page_data(trace, **options):
    """What `write_view` hands to the page's script."""
    return data_in(write_view(trace, **options))


def data_in(path):
    page = path.read_text(encoding="utf-8")
    return json.loads(re.search(r'<script id="trace" type="application/json">(.*?)</script>', page)[1])
