"""This module lists, as data, the markup with which models set off their thinking and their tool calls.

The sources are the parsers of vLLM 0.36 (`vllm/`) and SGLang 1.0.1 (`sglang/srt/`). No pattern here may have a
capturing group, or a repeat without a bound: a reply is hostile text, and is read in linear time.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

_NEVER = "(?!)"
_SGLANG = "sglang/srt/parser/reasoning_parser.py"
_SGLANG_HARMONY = "sglang/srt/parser/harmony_parser.py"


@dataclass(frozen=True)
class ThinkingForm:
    """A form is one family of models' way to divide its text into parts. Each pattern matches the header of a part.

    Attributes:
        source: Where the form is described.
        marks: The literal parts of the headers, for a quick search and for tokenizers. The first shows that a
            tokenizer has this form. Every header but a thought's holds one of the others.
        thought: What begins thinking.
        reply: What begins the reply, which is the last part. For a pair of tags, this is the closing one.
        remark: What begins a part for the user that more thinking may follow.
        call: What begins a tool call.
        endings: What may follow the last part.
        is_words: Whether the headers are plain words, with which an ordinary text could begin.
    """

    source: str
    marks: tuple[str, ...]
    thought: str
    reply: str
    remark: str = _NEVER
    call: str = _NEVER
    endings: tuple[str, ...] = ()
    is_words: bool = False

    @cached_property
    def mark(self) -> re.Pattern[str]:
        """This matches any of `marks`. It is a much quicker search than one for a header."""
        return re.compile("|".join(map(re.escape, self.marks)))

    @cached_property
    def header(self) -> re.Pattern[str]:
        """This matches any header, in a group that is named after its kind."""
        kinds = ("call", "thought", "reply", "remark")
        return re.compile("|".join(f"(?P<{kind}>{getattr(self, kind)})" for kind in kinds))


def _tags(opening: str, closing: str, source: str) -> ThinkingForm:
    return ThinkingForm(source, (opening, closing), re.escape(opening), re.escape(closing))


_HARMONY_START = r"(?:<\|(?:end|call)\|>\s{0,4})?(?:<\|start\|>assistant)?"
_HARMONY_MESSAGE = r"[\w ]{0,20}(?:<\|constrain\|>\w{1,20})?<\|message\|>"
_HARMONY_WORD = r"(?:(?<![ _])|(?<=[.!?] ))assistant"
_MUSE_START = r"(?:<\|eom\|>)?(?:<\|start\|>assistant)? ?to="
_INKLING_START = r"(?:<\|end_message\|>)?(?:<\|message_model\|>)?"

THINKING_FORMS = (
    _tags("<think>", "</think>", "vllm/reasoning/deepseek_r1_reasoning_parser.py"),  # Also Qwen, GLM and many more.
    _tags("<thinking>", "</thinking>", "No parser: prompts ask for it."),
    _tags("[THINK]", "[/THINK]", f"{_SGLANG}, MistralDetector"),
    _tags("<seed:think>", "</seed:think>", "vllm/parser/seed_oss.py"),
    _tags("<mm:think>", "</mm:think>", f"{_SGLANG}, MiniMaxM3Detector"),
    _tags("<ernie:think>", "</ernie:think>", f"{_SGLANG}, Ernie5_5ReasoningDetector"),
    _tags("◁think▷", "◁/think▷", f"{_SGLANG}, KimiDetector"),
    _tags("<|inner_prefix|>", "<|inner_suffix|>", f"{_SGLANG}, Apertus2509Detector"),
    ThinkingForm(
        "vllm/reasoning/gemma4_utils.py",
        marks=("<|channel>", "<channel|>"),
        thought=r"<\|channel>(?:thought)?",
        reply=r"<channel\|>",
        endings=("<turn|>",),
    ),
    ThinkingForm(
        f"{_SGLANG}, CohereCommand4Detector",
        marks=("<|START_THINKING|>", "<|END_THINKING|>", "<|START_TEXT|>"),
        thought=r"<\|START_THINKING\|>",
        reply=r"<\|END_THINKING\|>|<\|START_TEXT\|>",
        endings=("<|END_TEXT|>",),
    ),
    ThinkingForm(
        "vllm/reasoning/kimi_k3_reasoning_parser.py",
        marks=("<|open|>", "<|close|>", "<|sep|>"),
        thought=r"<\|open\|>think<\|sep\|>",
        reply=r"<\|close\|>think<\|sep\|>|<\|open\|>response<\|sep\|>",
        endings=("<|close|>message<|sep|>", "<|close|>response<|sep|>"),
    ),
    ThinkingForm(
        f"{_SGLANG_HARMONY}, CanonicalStrategy",  # gpt-oss
        marks=("<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>", "<|call|>"),
        thought=rf"{_HARMONY_START}<\|channel\|>analysis{_HARMONY_MESSAGE}",
        reply=rf"{_HARMONY_START}<\|channel\|>final{_HARMONY_MESSAGE}",
        remark=rf"{_HARMONY_START}<\|channel\|>commentary{_HARMONY_MESSAGE}",
        call=_HARMONY_START
        + rf"(?: ?to=[\w.-]{{1,80}}<\|channel\|>|<\|channel\|>\w{{1,20}} to=[\w.-]{{1,80}}+){_HARMONY_MESSAGE}",
        endings=("<|return|>", "<|call|>", "<|end|>"),
    ),
    ThinkingForm(
        f"{_SGLANG_HARMONY}, TextStrategy",  # gpt-oss, from a server that drops special tokens
        marks=("assistantanalysis", "assistantfinal", "assistantcommentary", "assistantanalysis to="),
        thought=rf"(?:\A|{_HARMONY_WORD})analysis",
        reply=rf"{_HARMONY_WORD}final(?! [a-z=])",
        remark=rf"{_HARMONY_WORD}commentary(?! [a-z=])",
        call=rf"(?:\A|{_HARMONY_WORD})(?:analysis|commentary) to=",
        is_words=True,
    ),
    ThinkingForm(
        f"{_SGLANG}, MuseGlimmerDetector",
        marks=("<|eom|>", "<|message|>", "<|start|>"),
        thought=rf"{_MUSE_START}self<\|message\|>",
        reply=rf"{_MUSE_START}user<\|message\|>",
        remark=rf"{_MUSE_START}commentary<\|message\|>",
        call=rf"{_MUSE_START}(?!(?:self|user|commentary)<)[\w.-]{{1,80}}<\|message\|>",
        endings=("<|eot|>", "<|eom|>"),
    ),
    ThinkingForm(
        f"{_SGLANG}, InklingDetector",
        marks=("<|content_thinking|>", "<|content_text|>"),
        thought=rf"{_INKLING_START}<\|content_thinking\|>",
        reply=rf"{_INKLING_START}<\|content_text\|>",
        endings=("<|content_model_end_sampling|>", "<|end_message|>"),
    ),
)

THOUGHT_OPENING = "|".join(form.thought for form in THINKING_FORMS if not form.is_words)
"""This pattern matches any tag that opens a thought."""

_TOOL_CALLS = {
    # <tool_call>, <minimax:tool_call>, <|tool_call>, <|tool_calls_section_begin|>, <function_calls> and the like
    "vllm/tool_parsers/, vllm/parser/": r"<[\w:|\uff5c]{0,20}(?:tool|function)[_\u2581]call[^<>\n]{0,40}>",
    "vllm/parser/minimax_m2.py, sglang/srt/function_call/deepseekv32_detector.py": r"<[\w:\uff5c]{0,20} ?invoke name=",
    "vllm/parser/qwen3.py, vllm/tool_parsers/minicpm5xml_tool_parser.py": r"<function(?:=| name=)",
    "sglang/srt/function_call/mistral_detector.py": r"\[TOOL_CALLS\]",
    "vllm/parser/llama_json.py": r'<\|python_tag\|>|\{ ?"name": ?"[\w.-]{1,80}", ?"(?:parameters|arguments)":',
    "sglang/srt/function_call/cohere_command4_detector.py": r"<\|START_ACTION\|>",
    "sglang/srt/function_call/internlm_detector.py": r"<\|action_start\|>",
    "sglang/srt/function_call/gpt_oss_detector.py": r"<\|channel\|>\w{1,20} to=",
}
TOOL_CALL = re.compile("|".join(_TOOL_CALLS.values()))
"""This matches the start of a tool call that a model has written out as text."""


def markup_tokens(vocabulary: Collection[str]) -> set[str]:
    """Give those of a tokenizer's added tokens that mark thinking or a tool call, and so must survive decoding."""
    marks = {mark for form in THINKING_FORMS if form.marks[0] in vocabulary for mark in form.marks}
    return {token for token in vocabulary if token in marks or TOOL_CALL.match(token)}
