"""The runs behind the traces and the evaluation in this folder, which the first release (ce22729) wrote."""

from rlmenv import ExactMatchRubric, FuzzyMatchRubric, LocalRLMRunner, REPLRubric, WeightedSum, evaluate, load_tasks
from tests.support.scripts import repl

CONTEXT = {"words": "a b c d", "span": (1, 2), 3: "three"}
CELLS = {
    "root": [
        "import time\ntime.sleep(60)",
        "kids = rlm_query_batched(['kid one', 'kid two'], contexts=['x', 'y'])\nprint(kids)",
        "size = measure(context['span'])\nwords = llm_query_batched(context['words'].split())\nprint(words)",
        "FINAL(' '.join([*words, kids[0], str(size)]))",
    ],
    "kid": ["loud = llm_query(context)", "FINAL(loud + '!')"],
}
ANSWER = "A B C D X! 2"


def runner(model, measured):
    """Its first cell times out, and its second child is past the batch's limit."""

    def measure(items):
        measured.append(items)
        return len(items)

    return LocalRLMRunner(model, tools=[measure], max_children_per_batch=1, max_batch_workers=1, step_timeout_s=1)


class Guesser:
    """Answers every task with 7, and keeps its prompts."""

    def __init__(self):
        self.prompts = []

    async def __call__(self, messages):
        self.prompts.append(messages)
        return "FINAL(7)" if len(messages) == 1 else repl("FINAL(7)")


def evaluation(model, out, **options):
    tasks = load_tasks("needle,count", count=4, sizes=["2KB"])
    rubric = REPLRubric(outcome=WeightedSum([ExactMatchRubric(), FuzzyMatchRubric()], [0.75, 0.25]))
    return evaluate(tasks, model, out=out, methods="plain,rlm", rubric=rubric, concurrency=1, **options)
