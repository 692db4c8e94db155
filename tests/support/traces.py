"""A scripted model with no state, so that a resumed run can meet it at any point."""

from collections import Counter

from rlmenv import ModelUnavailableError, Usage, read_trace
from rlmenv.trace import events as ev
from tests.support.scripts import is_subcall, repl, task_of


def name_of(messages):
    """A sub-call's prompt, or a turn's task and number, such as `root:2`."""
    if is_subcall(messages):
        return messages[-1]["content"]
    return f"{task_of(messages)}:{sum(message['role'] == 'assistant' for message in messages) + 1}"


class Plan:
    """`cells` gives the code of each turn, by task. Calls named in `down` fail, and the rest are kept in `answered`."""

    def __init__(self, down=(), **cells):
        self.cells = cells
        self.down = set(down)
        self.answered = []
        self.prompts = {}

    def reply(self, name):
        task, _, turn = name.partition(":")
        return repl(self.cells[task.split()[0]][int(turn) - 1]) if turn else name.upper()

    async def __call__(self, messages):
        if (name := name_of(messages)) in self.down:
            raise ModelUnavailableError("The server is down.")
        self.answered.append(name)
        self.prompts[name] = messages
        return self.reply(name)


TREE = {
    "root": [
        "import random\nluck = random.random()\nwords = llm_query_batched(context.split())\nprint(luck, set(words))",
        "kids = rlm_query_batched(['kid one', 'kid two'], contexts=['x', 'y'])\nprint(kids)",
        "FINAL(' '.join(words + kids))",
    ],
    "kid": ["import random\nprint(random.random())\nloud = llm_query(context)", "FINAL(loud + '!')"],
}
TREE_CONTEXT = "a b c d"
TREE_ANSWER = "A B C D X! Y!"
TREE_CALLS = sorted([*"abcdxy", "root:1", "root:2", "root:3", "kid one:1", "kid one:2", "kid two:1", "kid two:2"])


def of_kind(trace, kind):
    return [event for event in trace.events if isinstance(event, kind)]


def read_whole(path):
    """Read a finished trace, and check that it is one tree whose usage adds up at every level."""
    trace = read_trace(path)
    assert not trace.cut_off
    for kind in (ev.RunStarted, ev.RunFinished, ev.CallStarted, ev.CallFinished, ev.CellStarted, ev.CellFinished):
        assert set(Counter(event.id for event in of_kind(trace, kind)).values()) <= {1}, kind
    calls = of_kind(trace, ev.CallFinished)
    for run in of_kind(trace, ev.RunFinished):
        assert run.usage == sum((call.usage for call in calls if call.id.startswith(f"{run.id}.")), Usage())
    ids = {event.id for event in trace.events}
    assert all(event.parent in ids or event.parent + ".a2" in ids for event in trace.events if event.parent)
    return trace
