import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv import LocalRLMRunner, extract_code_blocks
from rlmenv.rlm.replies import actions_in, has_unrun_code, last_answer_in
from tests.support.hostile import NAMED_CASES, fails_on_warning, hostile_text
from tests.support.scripts import Script, cases, repl


@pytest.mark.parametrize("row", cases("replies"))
def test_shared_cases(row):
    script = Script(*row["replies"])
    result = LocalRLMRunner(script).run(row["context"], "What is k?")
    assert (result.final_answer, len(script.turns)) == (row["final_answer"], len(row["replies"]))
    assert [message["role"] for message in result.messages] == ["system"] + ["user", "assistant"] * len(script.turns)
    assert all(message["content"] for message in result.messages)


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ("```python\na\n```\n```repl\nb\n```", ["a", "b"]),
        ("```Python \r\na\r\nb\r\n```", ["a\nb"]),
        ("Look: ```repl\na```", ["a"]),
        ("```repl print(1)```", ["print(1)"]),
        ("1. Step\n   ```py\n   if a:\n       b\n   ```", ["if a:\n    b"]),
        ("````repl\ns = '```'\n````", ["s = '```'"]),
        ('```python title="my file"\na\n```', ["a"]),
        ("~~~python\na\n~~~", ["a"]),
        ("```repl\n# it's ``` here\na\n```", ["# it's ``` here\na"]),
        ("```repl\na\n```repl\nb\n```", ["a", "b"]),
        ("```repl\nx = '''open\n```", ["x = '''open"]),
        ("```json\n{}\n```\n```\noutput\n```\n```replace\nx\n```", []),
        ("I will use a ```repl``` block.\n```repl\na\n```", ["a"]),
        ("I will write ```repl blocks now.\n```repl\na\n```", ["a"]),
        ("```repl\na\n```\n```repl\nfor x in", ["a"]),
        ("<think>\n```repl\na\n```", []),
        ("```repl\na\n```\n<think>\n```repl\nb\n```\n</think>\n```repl\nc\n```", ["a", "c"]),
        ("```repl\na = '''\n<think>\nb\n</think>\n'''\n```", ["a = '''\n<think>\nb\n</think>\n'''"]),
    ],
)
def test_code_blocks(text, blocks):
    assert extract_code_blocks(text) == blocks


@given(st.lists(st.text(), min_size=1, max_size=3))
def test_any_string_literal_survives_in_a_block(texts):
    codes = [f"s = {text + '```'!r}" for text in texts]
    assert extract_code_blocks("\nAnd it's then:\n".join(map(repl, codes))) == codes


def read(action):
    return action and (action.code or action.final_answer)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I counted.\n\n**FINAL(42)**", "42"),
        ("The answer is FINAL(42).", "42"),
        ("Final answer: `FINAL('a b')`", "a b"),
        ("FINAL(line one\nline two)", "line one\nline two"),
        ("FINAL(Paris)", "Paris"),
        ("FINAL(max)", "max"),
        ("FINAL(context)", "context"),
        ("FINAL(2024-05-01)", "2024-05-01"),
        ("FINAL(rows)", "FINAL_VAR('rows')"),
        ("FINAL(sum(x for x in rows))", "FINAL(sum(x for x in rows))"),
        ("FINAL(rows > 2)", "FINAL(rows > 2)"),
        ("```\nrows = len(context)\nFINAL(rows)\n```", None),
        ("<repl>\ntotal = 1\nFINAL_VAR('total')\n</repl>", None),
        ("x = 6 * 7\nFINAL(42)", "42"),
        ("FINAL(len(rows))", "FINAL(len(rows))"),
        ("FINAL(not rows)", "not rows"),
        ("FINAL(rows and context)", "rows and context"),
        ("FINAL_VAR(rows)", "FINAL_VAR('rows')"),
        ("I will end with FINAL(n)", None),
        ("Then I'll give the answer: FINAL(n)", None),
        ("FINAL(n) comes after I read it", None),
        ("FINAL(...)", None),
        ("```repl\nFINAL(1)", None),
    ],
)
def test_prose_answers(text, expected):
    actions = actions_in(text, {"context", "rows"})
    assert [read(action) for action in actions] == ([] if expected is None else [expected])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Maybe FINAL(1), no, FINAL(2) I think", "2"),
        (repl("FINAL(1)") + "\nOn reflection FINAL(2)", "2"),
        ("FINAL(1)\n" + repl("n = 2") + "\n" + repl("FINAL(n)"), "n = 2\nFINAL(n)"),
        ("FINAL(42)\nI did not call FINAL(answer) earlier.", "42"),
        (repl("answer.update(content=7, ready=True)"), "answer.update(content=7, ready=True)"),
        ("I do not know.", None),
        (repl("n = 2") + "\nFINAL(n)", "n = 2\nFINAL_VAR('n')"),
        (repl("print(context)") + "\nOutput: k=12\nFINAL(12)", None),
    ],
)
def test_the_last_marker_of_a_forced_reply_wins(text, expected):
    assert read(last_answer_in(text, set())) == expected


@fails_on_warning
@given(hostile_text | st.sampled_from(NAMED_CASES))
def test_any_reply_is_read(text):
    for reply in (text, f"FINAL({text})", f"FINAL('{text}')", repl(text)):
        for action in filter(None, [*actions_in(reply, {"x"}), last_answer_in(reply, {"x"})]):
            assert action.is_final == (action.final_answer is not None)


def test_a_long_quoted_answer_loses_its_quotes():
    text = "It's (long).\n" * 1000
    assert [read(action) for action in actions_in(f"FINAL({text!r})", set())] == [text]


@pytest.mark.parametrize(
    "code",
    [
        '<tool_call>{"name": "repl", "arguments": {"code": "print(context)"}}</tool_call>',
        '<invoke name="repl">\n<parameter name="code">\nprint(context)\n</parameter>\n</invoke>',
        "<function=repl>\n<parameter=code>\nprint(context)\n</parameter>\n</function>",
        "<\uff5ctool\u2581calls\u2581begin\uff5c>repl",
        "<|tool_call>call:repl{}<tool_call|>",
        '[TOOL_CALLS]repl{"code": "1"}',
        "<|python_tag|>print(context)",
        '{"name": "repl", "parameters": {"code": "1"}}',
        "<|channel|>commentary to=repl<|message|>print(context)<|call|>",
        "```\nprint(context)\n```",
        "~~~\nk = context[2:]\n~~~",
        "```\n>>> context\n'k=12'\n```",
        "```bash\ngrep k input\n```",
        "<code>\nprint(context)\n</code>",
    ],
)
def test_no_answer_is_taken_after_code_that_is_not_run(code):
    for answer in ("FINAL(12)", repl("FINAL(12)"), repl("answer.update(content=12, ready=True)")):
        reply = f"{code}\nOutput: k=12\n{answer}"
        assert (actions_in(reply, set()), last_answer_in(reply, set()), has_unrun_code(reply)) == ([], None, True)
    assert [read(action) for action in actions_in(f"{code}\n{repl('print(1)')}", set())] == ["print(1)"]


@pytest.mark.parametrize(
    "text",
    [
        "The output was:\n```\nk=12\n```\nFINAL(12)",
        "```\nFINAL(12)\n```",
        '```json\n{"k": 12}\n```\nFINAL(12)',
        "The value of <code>k</code> is clear.\nFINAL(12)",
        "The log has 12 `<tool_call>` tags.\nFINAL(12)",
    ],
)
def test_quoted_data_is_not_code(text):
    assert [read(action) for action in actions_in(text, set())] == ["12"] and not has_unrun_code(text)
