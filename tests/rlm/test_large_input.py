"""What a model is told of an input that is too large to split, and whether that works in the sandbox."""

import json
import re

import pytest

import rlmenv
from rlmenv import LocalRLMRunner
from rlmenv.rlm.examples import worked_examples
from rlmenv.rlm.large_input import HOW_TO_GO_ON, HOW_TO_STREAM, streaming
from rlmenv.rlm.overview import Format
from tests.support.scripts import Script, repl

ROWS = 400_000
LOG = "level=WARN ms=12\n" * ROWS
TABLE = "town,note\n" + 'Cork,"two\nlines"\n' * ROWS
OBJECTS = (json.dumps({"town": "Cork"}) + "\n") * ROWS
FULL, COMPACT = rlmenv.RLM_SYSTEM_PROMPT, rlmenv.RLM_SYSTEM_PROMPT_COMPACT


def play(context, *replies, **options):
    script = Script(*replies)
    return script, LocalRLMRunner(script, **{"memory_limit_mb": 16} | options).run(context, "How many?")


def told(script):
    return "\n".join(message["content"] for message in script.turns[0])


@pytest.mark.parametrize("prompt", [FULL, COMPACT], ids=["full", "compact"])
@pytest.mark.parametrize("context", [LOG, TABLE, OBJECTS, dict.fromkeys("abcde", LOG)], ids=range(4))
def test_no_message_shows_code_that_splits_a_large_input(context, prompt):
    script, _ = play(context, repl("FINAL(len(context))"), system_prompt=prompt)
    assert HOW_TO_STREAM in told(script)
    assert not re.search(r'(context|text)\.splitlines|context\.split\("\\n"\)|StringIO', told(script))


def test_an_input_that_fits_is_told_nothing_of_it():
    script, _ = play(LOG, repl("FINAL(len(context))"), memory_limit_mb=2048)
    assert "iter_lines" not in told(script)


@pytest.mark.parametrize(
    ("context", "format", "check"),
    [(TABLE, Format.TABLE, "row['note'] == 'two\\nlines'"), (OBJECTS, Format.JSON_LINES, "row == {'town': 'Cork'}")],
    ids=["table", "json"],
)
def test_the_way_that_is_shown_fits_where_the_usual_way_does_not(context, format, check):
    example = worked_examples(format, subcalls=False, children=False)[1]["content"]
    reading = "\n".join(example.split("\n")[1:3])
    count = f"\nFINAL(sum({check} for row in rows))"
    script, result = play(context, repl(reading + count), repl(streaming(reading) + count))
    assert "MemoryError" in script.heard(1) and HOW_TO_GO_ON in script.heard(1)
    assert result.final_answer == str(ROWS)


def test_one_pass_can_span_several_blocks():
    take = "total += sum(1 for _ in itertools.islice(lines, 300_000))"
    start = "import itertools; lines = iter_lines(context); total = 0"
    _, result = play(LOG, repl(f"{start}; {take}"), repl(f"{take}; FINAL(total)"))
    assert result.final_answer == str(ROWS)


def test_one_large_json_value_is_not_to_be_read_by_lines():
    script, _ = play(json.dumps([{"town": "Cork"}] * ROWS), repl("FINAL(len(context))"))
    assert "raw_decode" in script.heard(0) and HOW_TO_STREAM not in script.heard(0)


def test_a_small_input_gets_the_advice_once_it_has_run_out_of_memory():
    script, _ = play("a b c", repl("rows = [context] * 10**8"), repl("FINAL(len(context))"))
    assert HOW_TO_STREAM not in script.heard(0) and HOW_TO_STREAM in script.heard(1)
