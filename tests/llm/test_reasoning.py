import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv.llm.reasoning import split_reasoning

plain = st.text(alphabet="ab `\n'.<>/~")


@pytest.mark.parametrize(
    ("text", "reasoning", "reply"),
    [
        ("<think>hm</think>42", "hm", "42"),
        ("\n<thinking>\nhm\n</thinking>\n\n42", "hm", "42"),
        ("<think></think>\n\n42", "", "42"),
        ("<think>a</think>\n<think>b</think>42", "a\n\nb", "42"),
        ("<think>cut off by the limit", "cut off by the limit", ""),
        ("<think>I end with `</think>` soon</think>42", "I end with `</think>` soon", "42"),
        ("<think>call `f`</think>```repl\nf()\n```", "call `f`", "```repl\nf()\n```"),
        ("<think>a</think>print('</think>')", "a", "print('</think>')"),
        ("hm\n</think>\n\n42", "hm", "42"),
        ("hm\r\n</think>\r\n42", "hm", "42"),
        ("So it is 42.</think>FINAL(42)", "So it is 42.", "FINAL(42)"),
        ("hm</think>\n42", "hm", "42"),
        ("```repl\nFINAL(1)\n```\n</think>\nFINAL(2)", "```repl\nFINAL(1)\n```", "FINAL(2)"),
        ("```repl\nFINAL(1)\n```</think>\nFINAL(2)", "```repl\nFINAL(1)\n```", "FINAL(2)"),
        ("Maybe FINAL(1)</think>FINAL(2)", "Maybe FINAL(1)", "FINAL(2)"),
        ("Maybe FINAL(1). </think> FINAL(2)", "Maybe FINAL(1).", "FINAL(2)"),
    ],
)
def test_reasoning_is_split_off(text, reasoning, reply):
    assert split_reasoning(text) == (reasoning, reply)


@pytest.mark.parametrize(
    "text",
    [
        "  no tags \n",
        "Models write <think> and then </think> to reason.",
        "The closing tag is </think>",
        "The tag </think> ends it.",
        "It ends with `</think>`.",
        "FINAL(</think>)",
        'FINAL("done.</think>")',
        "```repl\nparts = context.split('</think>')\n```",
        '```repl\ntext = """\n</think>\n"""\n```',
        "````\n```\n</think>\n```\n````",
        "For example:\n<think>\nhm\n</think>\nis a thought.",
    ],
)
def test_a_tag_in_code_or_prose_is_left_alone(text):
    assert split_reasoning(text) == ("", text)


@given(plain, plain)
def test_a_block_comes_apart_as_it_was_put_together(thought, reply):
    assert split_reasoning(f"<think>{thought}\n</think>\n{reply}") == (thought.strip(), reply.lstrip())
