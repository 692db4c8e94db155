"""A sampler with no model behind it. Each character is a token, and the loop and the sandbox stay real."""

from types import SimpleNamespace

import psutil

from rlmenv.llm.generation import ModelTraits
from rlmenv.tasks import load_tasks
from rlmenv.train.batching import BatchingSampler
from rlmenv.train.policy import Policy
from rlmenv.train.solvers import scripted_reply

START, END = 1, 2
SILENT = 3  # It decodes to nothing, so encoding a reply's text again would lose it.

TASKS = load_tasks("needle,count", split="train", count=4, sizes="2KB")
NEEDLE, COUNT = TASKS[0], TASKS[1]


class Tokenizer:
    """The part of transformers' tokenizer that the core uses. `opening` is what its template adds to a prompt."""

    chat_template, eos_token_id, split_special_tokens = "characters", END, False
    all_special_ids, all_special_tokens = (START, END, SILENT), ("\1", "\2", "\3")

    def __init__(self, opening=""):
        self.opening, self.added_tokens_decoder = opening, {}

    def apply_chat_template(self, messages, tokenize=False, add_generation_prompt=False):
        turns = "".join(f"\1{message['role']}\n{message['content']}\2\n" for message in messages)
        return turns + f"\1assistant\n{self.opening}" * add_generation_prompt

    def __call__(self, text, **_):
        return SimpleNamespace(input_ids=list(map(ord, text)))

    def decode(self, ids, **_):
        return "".join(map(chr, ids))


TOKENIZER = Tokenizer()


def messages_in(prompt):
    turns = TOKENIZER.decode(prompt).split("\1")[1:-1]
    return [dict(zip(("role", "content"), turn.removesuffix("\2\n").split("\n", 1), strict=True)) for turn in turns]


class ScriptedSampler(BatchingSampler):
    """`reply(messages)` writes each reply. `batches` has the size of each batch."""

    traits = ModelTraits("scripted", small=True, window=4000, briefing="bare", end_tokens=(END,))

    def __init__(self, reply, batch_size=32):
        super().__init__("scripted", batch_size=batch_size)
        self.reply, self.batches, self.draws = reply, [], []

    def _sample_batch(self, draws):
        self.batches.append(len(draws))
        self.draws += draws
        for draw in draws:
            draw.ids = [*map(ord, self.reply(messages_in(draw.prompt))), END][: draw.max_tokens]
            draw.logprobs, draw.finished = [-0.5] * len(draw.ids), draw.ids[-1] == END


def scripted_policy(reply):
    return Policy(ScriptedSampler(reply), TOKENIZER)


def solve(messages):
    is_needle = any(word in messages[1]["content"] for word in ("access code", "serial", "ticket", "locker"))
    return scripted_reply("needle" if is_needle else "count", messages)


def block(code):
    return f"```python\n{code}\n```"


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Metrics(dict):
    """TRL's `log_metric`."""

    def __call__(self, name, value):
        self[name] = value
