"""A sampler with no model behind it. Each character is a token, and the loop and the sandbox stay real."""

import psutil

from rlmenv.tasks import load_tasks
from rlmenv.train.solvers import scripted_reply

START, END = 1, 2
SILENT = 3  # It decodes to nothing, so encoding a reply's text again would lose it.

TASKS = load_tasks("needle,count", split="train", count=4, sizes="2KB")
NEEDLE, COUNT = TASKS[0], TASKS[1]


class Encoder:
    def encode(self, messages):
        turns = "".join(f"\1{message['role']}\n{message['content']}\2\n" for message in messages)
        return list(map(ord, turns + "\1assistant\n"))

    def decode(self, ids):
        return "".join(chr(token) for token in ids if token > SILENT)

    def messages_in(self, prompt):
        turns = "".join(map(chr, prompt)).split("\1")[1:-1]
        return [dict(zip(("role", "content"), turn.removesuffix("\2\n").split("\n", 1), strict=True)) for turn in turns]


class ScriptedSampler:
    """`reply(messages)` writes each reply. `batches` has the size of each batch."""

    name, small, briefing, window = "scripted", True, "bare", 4000
    end_tokens = (END,)

    def __init__(self, reply):
        self.encoder, self.reply, self.batches, self.draws = Encoder(), reply, [], []

    def sample(self, draws):
        self.batches.append(len(draws))
        self.draws += draws
        for draw in draws:
            draw.ids = [*map(ord, self.reply(self.encoder.messages_in(draw.prompt))), END][: draw.max_tokens]
            draw.logprobs = [-0.5] * len(draw.ids)
            draw.text, draw.finished = self.encoder.decode(draw.ids), draw.ids[-1] == END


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
