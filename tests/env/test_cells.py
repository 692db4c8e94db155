"""Inside the REPL: ordinary Python, the helpers, and the ways to finish."""

import pytest

from tests.support.scripts import cases


def run(env, *cells, context="abc"):
    env.reset(context=context)
    return [env.execute(cell) for cell in cells][-1]


@pytest.mark.parametrize("row", cases("python"))
def test_ordinary_python(make_env, row):
    step = run(make_env(llm_query_fn=lambda prompt: "echo:" + prompt), *row["cells"])
    assert step.observation.result.stdout == row["stdout"]


@pytest.mark.parametrize("row", cases("endings"))
def test_endings(make_env, row):
    step = run(make_env(), *row["cells"], context=row["context"])
    assert step.observation.metadata["final_answer"] == row["final_answer"]
    assert step.done == (row["final_answer"] is not None)


@pytest.mark.parametrize(
    ("context", "code", "answer"),
    [
        ("FINAL(draft)", "print(context)", None),
        ("a\nFINAL(draft)", "for line in context.splitlines():\n    print(line)", None),
        ("a\nFINAL(draft)", "print([l for l in context.split() if l.startswith('FINAL(')][0])", None),
        ({"a": ["FINAL(draft)"]}, "prefix = 'FINAL('\nprint(context['a'][0])", None),
        ("abc", "tag = 'FINAL('\nprint(llm_query('x'))", None),
        ("abc", "print('Next I call FINAL(n)')", None),
        ("abc", "import sys; print('FINAL(1)', file=sys.stderr)", None),
        ("abc", "print('FINAL(never closed')", None),
        ("abc", "print('FINAL_VAR(missing)')", None),
        ("FINAL(7)", "print(f'FINAL({3 + 4})')", "7"),
        ("FINAL(draft)\n", "print(context)\nprint('FINAL(%s)' % 'real')", "real"),
        ("abc", "line = 'FINAL({})'.format(5)\nprint(line)", "5"),
        ("abc", "print('FINAL(', 5, ')', sep='')", "5"),
        ("abc", "text = 'a\\nb'\nprint(f'Done.\\nFINAL({text})')", "a\nb"),
        ("abc", "print('x' * 20000); print('FINAL(mid)'); print('y' * 20000)", "mid"),
        ("abc", "FINAL('  two\\nlines) ')", "  two\nlines) "),
        ("1) tea\n2) milk", "print(f'FINAL({context})')", "1) tea\n2) milk"),
        (":(", "print('FINAL(' + context + ')')\nprint('1) checked')", ":("),
        ("abc", "answer = {'ready': True, 'value': 3}", None),
        ("abc", "answer = {'ready': False}\nFINAL(answer)", "{'ready': False}"),
        ("abc", "FINAL_VAR('answer')", None),
        ("abc", "import json\nFINAL_VAR('json')", None),
        ("abc", "FINAL('')", ""),
        ("abc", "FINAL('x' * 50000)", "x" * 50000),
        ("abc", "FINAL(1)\n1 / 0", "1"),
        ("abc", "answer = {'content': 0, 'ready': True}", "0"),
        ("abc", "answer['content'] = 'draft'", None),
        ("abc", "answer['content'] = 'kept'\nFINAL_VAR('answer')", "kept"),
        ("abc", "import threading\nt = threading.Thread(target=FINAL, args=[8]); t.start(); t.join()", "8"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_only_a_marker_that_the_code_meant_finishes(make_env, context, code, answer):
    step = run(make_env(llm_query_fn=lambda prompt: "FINAL(from a reply)"), code, context=context)
    assert step.observation.metadata["final_answer"] == answer


def test_final_returns_its_marker_and_the_cell_runs_on(make_env):
    assert run(make_env(), "print(FINAL(3)); print('after')").observation.result.stdout == "FINAL(3)\nafter\n"


def test_a_missing_final_variable_is_reported(make_env):
    result = run(make_env(), "print('FINAL_VAR(digest)')").observation.result
    assert not result.success
    assert "no variable is called 'digest'" in result.stderr


def test_a_cell_that_times_out_gives_no_answer(make_env):
    env = make_env(step_timeout_s=0.2)
    step = run(env, "FINAL(1)\nwhile True: pass")
    assert not step.done and not step.observation.result.success
    assert not env.execute("pass").done


def test_a_failing_cell_keeps_output_and_shows_its_line(make_env):
    env = make_env()
    step = run(env, "x = 1\nprint('before')\nx / 0")
    result = step.observation.result
    assert (result.stdout, result.success, step.reward) == ("before\n", False, -0.05)
    assert "line 3" in result.stderr and "ZeroDivisionError" in result.exception
    assert env.execute("x").observation.result.stdout == "1\n"


def test_long_output_keeps_head_and_tail(make_env):
    stdout = run(make_env(max_output_length=200), "print('HEAD' + 'x' * 5000 + 'TAIL')").observation.result.stdout
    assert stdout.startswith("HEAD") and stdout.endswith("TAIL\n") and "omitted" in stdout and len(stdout) < 400


def test_rebound_names_are_restored_and_the_model_is_told(make_env):
    env = make_env()
    stderr = run(env, "context = 1\ndel FINAL").observation.result.stderr
    assert "`context`" in stderr and "`FINAL`" in stderr
    assert env.execute("FINAL(context)").observation.metadata["final_answer"] == "abc"


def test_helpers_are_listed_and_variables_are_shown(make_env):
    env = make_env()
    names = env.reset(context="abc").observation.available_variables
    assert {"context", "answer", "FINAL", "FINAL_VAR", "SHOW_VARS", "llm_query", "llm_batch", "rlm_query"} <= set(names)
    observation = env.execute("rows = [1, 2]\nprint(SHOW_VARS())").observation
    assert "rows: list of length 2" in observation.result.stdout
    assert set(observation.available_variables) == {*names, "rows"} == set(env.list_variables())
    assert "rows" in observation.result.locals_snapshot and "FINAL" not in observation.result.locals_snapshot


@pytest.mark.parametrize("context", [{"a.txt": "one", "b": [1, None, 2.5]}, ["x", "y"], 0, False, "", "é\U0001f600"])
def test_any_json_like_context(make_env, context):
    assert run(make_env(), "print(repr(context))", context=context).observation.result.stdout == f"{context!r}\n"


def test_find_passages_is_a_helper(make_env):
    context = "Filler words go here. " * 500 + "The keeper of the lighthouse was Ana Brandt. " + "More filler. " * 500
    step = run(make_env(), "print(find_passages('Who kept the lighthouse?', 1, 100)[0])", context=context)
    assert "Ana Brandt" in step.observation.result.stdout
