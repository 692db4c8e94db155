"""What a model of each family writes before its thought, between that and its reply, and after its reply."""

FORMS = [
    ("<think>", "</think>", ""),
    ("<thinking>", "</thinking>", ""),
    ("[THINK]", "[/THINK]", ""),
    ("<seed:think>", "</seed:think>", ""),
    ("<mm:think>", "</mm:think>", ""),
    ("<ernie:think>", "</ernie:think>", ""),
    ("◁think▷", "◁/think▷", ""),
    ("<|inner_prefix|>", "<|inner_suffix|>", ""),
    ("<|channel>thought\n", "<channel|>", "<turn|>"),
    ("<|START_THINKING|>", "<|END_THINKING|><|START_TEXT|>", "<|END_TEXT|>"),
    ("<|open|>think<|sep|>", "<|close|>think<|sep|><|open|>response<|sep|>", "<|close|>response<|sep|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>", "<|return|>"),
    ("analysis", "assistantfinal", ""),
    (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>", "<|eot|>"),
    ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>", "<|end_message|>"),
]
