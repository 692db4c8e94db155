"""What the warm start teaches under each chat template that TRL ships, with a tokenizer of single bytes."""

import itertools
import re
from importlib.resources import files

import pytest

from rlmenv import ConfigError
from rlmenv.llm.generation import read_ids
from rlmenv.llm.messages import alternate
from rlmenv.llm.reasoning import split_reasoning
from rlmenv.train.chat_format import ChatFormat
from rlmenv.train.transcript import labelled_rows

pytestmark = pytest.mark.real_model

REPLIES = ["```python\nprint(len(context))\n```", "FINAL(4321)"]
CHAT = [
    {"role": "system", "content": "Answer with code."},
    {"role": "user", "content": "How long is it?"},
    {"role": "assistant", "content": REPLIES[0]},
    {"role": "user", "content": "Output:\n4321"},
    {"role": "assistant", "content": REPLIES[1]},
]
TOKEN = re.compile(r"<[/|｜\w][^<>\s'\"{}]{0,40}>|\[/?[A-Z_]{3,20}\]")
END = re.compile(
    r"<\|(?:im_end|eot_id|eot|end|return|END_OF_TURN_TOKEN|content_model_end_sampling)\|>"
    r"|<end_of_(?:turn|utterance)>|<turn\|>|<｜end▁of▁sentence｜>|</assistant>"
)


def tokenizer_for(template):
    """The template's markup is special tokens, and those with which its models end a turn are the end tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<bos>", eos_token="<eos>")
    tokenizer.add_tokens(marks := sorted(set(TOKEN.findall(template))), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer, tokenizer.convert_tokens_to_ids(["<eos>", *filter(END.fullmatch, marks)])


def taught(name, **variables):
    """Each taught stretch, as its prompt's text, its own text, and the reply that the loop would read in it."""
    tokenizer, end_tokens = tokenizer_for((files("trl") / "chat_templates" / name).read_text())
    format, found = ChatFormat(tokenizer, variables), []
    for row in labelled_rows(CHAT, format, end_tokens):
        ids = row["input_ids"]
        for is_taught, run in itertools.groupby(range(len(ids)), key=lambda at: row["labels"][at] >= 0):
            if is_taught and (places := list(run)):
                prompt, own = ids[: places[0]], ids[places[0] : places[-1] + 1]
                text, is_whole = read_ids(format, prompt, own, (), end_tokens)
                assert is_whole, name
                assert prompt == format.encode(alternate(CHAT[: 2 + 2 * len(found)])), name
                found.append((tokenizer.decode(prompt), tokenizer.decode(own), split_reasoning(text)))
    return found


def test_every_template_is_taught_its_replies_after_the_prompts_of_ask_with_no_thought_left_open():
    names = [file.name for file in (files("trl") / "chat_templates").iterdir() if file.name.endswith(".jinja")]
    names = [name for name in names if not re.match(r"idefics|llava|smolvlm(_training)?\.", name)]  # Images only.
    assert len(names) > 150
    for name in names:
        assert [(thought, reply.strip()) for _, _, (thought, reply) in taught(name)] == [("", r) for r in REPLIES], name


@pytest.mark.parametrize(
    ("name", "variables", "prompt_ends", "text"),
    [
        ("qwen2_5", {}, "assistant\n", "FINAL(4321)<|im_end|>"),
        ("qwen3", {}, "assistant\n", "<think>\n\n</think>\n\nFINAL(4321)<|im_end|>"),
        ("qwen3", {"enable_thinking": False}, "</think>\n\n", "FINAL(4321)<|im_end|>"),
        ("qwen3_thinking_2507", {}, "<think>\n", "\n</think>\n\nFINAL(4321)<|im_end|>"),
        ("deepseek_r1_distill", {}, "<think>\n", "</think>\n\nFINAL(4321)<｜end▁of▁sentence｜>"),
        ("gptoss", {}, "<|start|>assistant", "<|channel|>final<|message|>FINAL(4321)<|return|>"),
    ],
)
def test_the_taught_text(name, variables, prompt_ends, text):
    prompt, own, _ = taught(f"{name}.jinja", **variables)[-1]
    assert prompt.endswith(prompt_ends) and own == text


def test_a_template_that_drops_plain_text_is_refused():
    with pytest.raises(ConfigError, match="Train a text model"):
        taught("idefics3.jinja")
