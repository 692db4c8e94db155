import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv.errors import NO_TEXT
from rlmenv.llm.base import Reply
from rlmenv.llm.markup import THINKING_FORMS, markup_tokens
from rlmenv.llm.reasoning import SampledReply, ThinkingReader, open_thought, split_reasoning
from tests.support.thinking import FORMS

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
        ("```repl\nFINAL(1)\n</think>\n```repl\nFINAL(2)\n```", "```repl\nFINAL(1)", "```repl\nFINAL(2)\n```"),
        ("No `<think>` or `</think>` here.</think>42", "No `<think>` or `</think>` here.", "42"),
        ("<think>It has </think> in it. FINAL(1)\n</think>42", "It has\n\nin it. FINAL(1)", "42"),
        ("<|channel|>final<|message|>42<|return|>", "", "42"),
        ("assistantfinal42", "", "42"),
        (
            "<|channel|>commentary<|message|>a<|end|><|start|>assistant<|channel|>analysis<|message|>hm<|end|>"
            "<|start|>assistant<|channel|>final <|constrain|>json<|message|>{}",
            "hm",
            "a\n{}",
        ),
        (
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>",
            "hm",
            "<tool_call>{}</tool_call>",
        ),
        ("<|channel|>analysis to=python code<|message|>f()<|call|>", "", "<tool_call>f()</tool_call>"),
        ("analysisHm.assistantcommentary to=f json{}", "Hm.", "<tool_call>f json{}</tool_call>"),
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
        "analysis of the logs shows nothing",
        "analysisResult",
        "analysis of the word assistantfinal and of is_assistantfinal",
        "assistantfinal is a word.",
        "For example:\n<think>\nhm\n</think>\nis a thought.",
    ],
)
def test_a_tag_in_code_or_prose_is_left_alone(text):
    assert split_reasoning(text) == ("", text)


@given(plain, plain)
def test_a_block_comes_apart_as_it_was_put_together(thought, reply):
    assert split_reasoning(f"<think>{thought}\n</think>\n{reply}") == (thought.strip(), reply.lstrip())


DRAFT, CODE = "Maybe\n```repl\nFINAL(1)\n```\nNo.", "```repl\nFINAL(2)\n```"


def test_every_form_has_an_example():
    for form, (opening, closing, _) in zip(THINKING_FORMS, FORMS, strict=True):
        assert form.header.match(opening)["thought"] and form.header.match(closing)["reply"]


@pytest.mark.parametrize(("opening", "closing", "end"), FORMS)
def test_each_form_is_split_whole_cut_or_opened_by_the_template(opening, closing, end):
    assert split_reasoning(opening + DRAFT + closing + CODE + end) == (DRAFT, CODE)
    assert split_reasoning(DRAFT + closing + CODE + end) == (DRAFT, CODE)
    assert split_reasoning(opening + DRAFT, cut_off=True) == (DRAFT, "")


@pytest.mark.parametrize(("opening", "closing", "end"), FORMS)
def test_a_mention_of_each_form_stays_whole(opening, closing, end):
    for text in (f"It ends with `{closing}`.", f"```repl\ncontext.split({closing!r})\n```", f"See {opening} here."):
        assert split_reasoning(text) == ("", text)
        assert split_reasoning(f"{opening}Hm.{closing}{text}") == ("Hm.", text)


PIECES = [*(piece for form in FORMS for piece in form), "\n", "```", "```repl\n", "`", '"', " ", "Hm.", "a"]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.booleans(), st.booleans())
def test_reading_a_reply_again_changes_nothing(text, truncated, is_turn):
    reader = ThinkingReader()
    once = reader.read(Reply(text, 1, 1, truncated=truncated), if_in_doubt=is_turn)
    assert reader.read(once, if_in_doubt=is_turn) == ThinkingReader().read(once) == once


def test_thoughts_without_end_leave_no_reply():
    assert split_reasoning("Hm.</think>" * 10_000 + CODE)[1] == ""


def cut(text):
    return Reply(text, 1, 1, truncated=True)


@pytest.mark.parametrize(
    ("earlier", "as_turn", "as_subcall"),
    [
        ([], "", DRAFT),
        (["Hm.</think>42"], "", ""),
        (["<think>Hm.</think>42"], "", DRAFT),
        (["42"], DRAFT, DRAFT),
        (["Hm.</think>42", "42"], DRAFT, DRAFT),
        (["Hm.</think>42", ""], "", ""),
    ],
)
def test_a_cut_reply_with_no_tag_is_read_by_how_the_model_last_wrote(earlier, as_turn, as_subcall):
    reader = ThinkingReader()
    for text in earlier:
        reader.read(Reply(text, 1, 1))
    turn, subcall = reader.read(cut(DRAFT), if_in_doubt=True), reader.read(cut(DRAFT))
    assert (turn.text, subcall.text, turn.text + turn.reasoning) == (as_turn, as_subcall, DRAFT)


@pytest.mark.parametrize(
    "reply",
    [
        cut(f"{CODE}\nAnd then"),
        Reply(DRAFT, 1, 1, truncated=True, reasoning="Hm."),
        SampledReply(DRAFT, 1, 1, truncated=True),
        cut(NO_TEXT),
        Reply(NO_TEXT, 1, 1),
    ],
)
def test_a_first_turn_that_is_known_not_to_be_thinking_is_kept(reply):
    assert ThinkingReader().read(reply, if_in_doubt=True) is reply


@pytest.mark.parametrize(
    ("prompt", "opening"),
    [
        ("assistant\n<think>\n", "<think>\n"),
        ("model\n<|channel>thought\n", "<|channel>thought\n"),
        ("assistant\n<think>\n\n</think>\n\n", ""),
        ("model\n<|channel>thought\n<channel|>", ""),
        ("<|end|><|start|>assistant", ""),
        ("analysis", ""),
    ],
)
def test_a_thought_that_the_prompt_leaves_open_is_found(prompt, opening):
    assert open_thought(prompt) == opening


def test_only_the_tokens_of_a_tokenizers_own_form_survive_decoding():
    assert markup_tokens({"<|end|>", "<|user|>", "[TOOL_CALLS]"}) == {"[TOOL_CALLS]"}
    assert markup_tokens({"<|end|>", "<|channel|>", "<|startoftext|>"}) == {"<|end|>", "<|channel|>"}
