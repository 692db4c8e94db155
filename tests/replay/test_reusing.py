"""An earlier run's code on another input."""

from pathlib import Path

import pytest

from rlmenv import LocalRLMRunner, load_inputs, replay_trace
from tests.support.scripts import Script, repl


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def again(cells, old="a " * 4417, new="a b c", reply="FINAL('fresh')", **options):
    LocalRLMRunner(Script(*cells)).run(old, "How many words?", trace="old.jsonl", out="old", **options)
    model = Script(reply)
    with LocalRLMRunner(model).conversation(new, trace="new.jsonl", out="new") as conversation:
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
        "import json\nwords = json.loads(str(len(context)))\nresult = {'n': 4417}\nFINAL(json.dumps(result))",
        "total = len(context)\ntotal = 4417\nFINAL(str(total))",
        "said = 'It is 4417.'\nprint(len(said))\nFINAL_VAR('said')",
        "FINAL(f'Read {len(context)} characters, which are 4417 words.')",
        "if 'a' in context:\n    FINAL('4417 words')",
        "report = '4417'\nwith open('output/a', 'w') as f:\n    f.write(report)\nFINAL(report)",
        "report = '4417'\nf = open('output/a', 'w')\nf.write(report)\nf.close()\nFINAL(report)",
    ],
)
def test_an_answer_that_was_written_down_is_never_shown_or_given(ending):
    result, model = again([repl("print('words:', len(context.split()))"), repl(ending)])
    assert (result.final_answer, result.usage.calls, result.files) == ("fresh", 1, [])
    assert "words: 3" in model.heard(0) and "Error" not in model.heard(0) and "4417" not in str(model.turns)


@pytest.mark.parametrize(
    "ending",
    [
        "FINAL(len(context.split()))",
        "n = 0\nfor word in context.split():\n    n += 1\nFINAL_VAR('n')",
        "if context:\n    answer['content'] = len(context.split())\n    answer['ready'] = True",
        "answer.update(content=len(context.split()), ready=True)",
        "d = {'answer': context.split(), 'ready': True}\nFINAL(len(d['answer']))",
        "def count():\n    return len(context.split(GAP))\nGAP = ' '\nprint(GAP)\nFINAL(count())",
        "answer['content'] = len(context.split()) - 1\nanswer['content'] += 1\nanswer['ready'] = True",
        "found = []\ndef fill():\n    found.extend(context.split())\nfill()\nFINAL(len(found))",
        "import heapq\nheap = []\nfor word in context.split():\n    heapq.heappush(heap, word)\nFINAL(len(heap))",
        "import io\nwith io.StringIO(context) as f:\n    words = f.read().split()\nFINAL(len(words) * f.closed)",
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


def test_a_file_that_is_made_from_the_input_is_made_again_whole():
    code = (
        "import csv, os\nos.mkdir('output/new')\nf = open('output/new/a', 'w')\nw = csv.writer(f)\nw.writerow(['word'])"
    )
    result, _ = again([repl(code), repl("w.writerows(context.split())\nf.close()\nFINAL('done')")])
    assert result.files[0].read_text().split() == ["word", "a", "b", "c"]


def test_code_that_opened_the_old_file_opens_the_new_one():
    Path("may.bin").write_bytes(b"\0\1" * 10)
    Path("june.bin").write_bytes(b"\0\1" * 20)
    cell = repl("FINAL(len(open('input/may.bin', 'rb').read()))")
    result, _ = again([cell], load_inputs("may.bin"), load_inputs("june.bin"), "FINAL_VAR(new_result)")
    assert result.final_answer == "40"
