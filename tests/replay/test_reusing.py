"""An earlier run's code on another input."""

from pathlib import Path

import pytest

from rlmenv import LocalRLMRunner, load_inputs, replay_trace
from tests.support.scripts import Script, repl


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def again(cells, old="a " * 4417, new="a b c", reply="FINAL('fresh')", **options):
    LocalRLMRunner(Script(*cells)).run(old, "How many words?", trace="old.jsonl", **options)
    model = Script(reply)
    with LocalRLMRunner(model).conversation(new, trace="new.jsonl") as conversation:
        return conversation.ask_like("old.jsonl"), model


@pytest.mark.parametrize(
    "ending",
    [
        "FINAL(4417)",
        "FINAL('There are 4417.')  # 4417",
        "total = 4417\nprint(total)\nFINAL_VAR('total')",
        "total = '4417'\nFINAL(f'{total} words')",
        "print('FINAL(4417)')",
        "answer['content'] = 4417\nanswer['ready'] = True",
        "answer = {'content': 4417, 'ready': True}",
        "answer.update(content=4417, ready=True)",
        "cite('a a a')\nFINAL(4417)",
    ],
)
def test_an_answer_that_was_written_down_is_never_shown_or_given(ending):
    result, model = again([repl("print('words:', len(context.split()))"), repl(ending)])
    assert (result.final_answer, result.usage.calls) == ("fresh", 1)
    assert "words: 3" in model.heard(0) and "Error" not in model.heard(0) and "4417" not in str(model.turns)


@pytest.mark.parametrize(
    "ending",
    [
        "FINAL(len(context.split()))",
        "n = 0\nfor word in context.split():\n    n += 1\nFINAL_VAR('n')",
        "if context:\n    answer['content'] = len(context.split())\n    answer['ready'] = True",
        "answer.update(content=len(context.split()), ready=True)",
        "gap = ' '\nprint(gap)\nFINAL(len(context.split(gap)))",
    ],
)
def test_a_computed_answer_is_shown_and_the_model_still_has_the_last_word(ending):
    result, model = again([repl(ending)], reply="FINAL_VAR(new_result)")
    assert (result.final_answer, result.usage.calls) == ("3", 1) and "new_result = 3" in model.heard(0)


def test_a_failed_cell_gives_only_what_ran_and_the_new_trace_is_an_ordinary_one():
    cells = ["import re\nprint(context.nope)\nnever = 1", "print(f'FINAL({len(re.findall(\"[a-z]\", context))})')"]
    result, model = again(map(repl, cells), reply="FINAL(3)", output_type=int)
    assert result.output == 3 and "result(3)" in model.heard(0) and "nope" not in str(model.turns)
    assert replay_trace("new.jsonl").matches
    assert LocalRLMRunner(Script("unused")).resume("new.jsonl").output == 3


def test_code_that_opened_the_old_file_opens_the_new_one():
    Path("may.bin").write_bytes(b"\0\1" * 10)
    Path("june.bin").write_bytes(b"\0\1" * 20)
    cell = repl("FINAL(len(open('input/may.bin', 'rb').read()))")
    result, _ = again([cell], load_inputs("may.bin"), load_inputs("june.bin"), "FINAL_VAR(new_result)")
    assert result.final_answer == "40"
