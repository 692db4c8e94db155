"""Answer a family's task from its prompt and context alone. Each solver fails where a second answer is possible."""

import itertools
import re
from collections import Counter
from datetime import datetime


def only(values):
    [value] = values
    return value


def extreme(counts, pick=max):
    return only(name for name, count in counts.items() if count == pick(counts.values()))


def parse(pattern, context):
    rows = re.findall(f"(?m)^{pattern}$", context)
    assert len(rows) == len(context.splitlines())
    return rows


def look_up(task, context):
    rows = parse(r"The ([a-z ]+) of ([a-z]+-[a-z]+-\d{4}) is (\S+)\.", context)
    facts = {(key, attribute): value for attribute, key, value in rows}
    assert len(facts) == len(rows)
    key = only(set(re.findall(r"[a-z]+-[a-z]+-\d{4}", task.task_prompt)))
    hops = re.search(r" (\d) ", task.task_prompt)
    for _ in range(int(hops[1]) if hops else 0):
        key = facts[key, "successor"]
    return facts[key, only(set(re.findall(r"access code|(?:serial|ticket|locker) number", task.task_prompt)))]


def search_log(task, context):
    rows = parse(r"(\S+) level=(\w+) service=(\w+) user=(u\d{6}) ms=(\d+)", context)
    times = [datetime.fromisoformat(row[0]) for row in rows]
    assert times == sorted(times)
    words = set(re.findall(r"\w+", task.task_prompt))
    kind = task.metadata["kind"]
    if kind in ("sum", "max"):
        return (sum if kind == "sum" else max)(int(ms) for _, _, _, user, ms in rows if user in words)
    if kind == "top":
        return extreme(Counter(service for _, level, service, _, _ in rows if level in words))
    users = [user for _, level, service, user, _ in rows if level in words and service in words]
    return len(users if kind == "count" else set(users))


def read_survey(task, context, label_of):
    """The dates, users and true labels of the lines, and the question that follows the list of labels."""
    rows = [(d, int(u), label_of[t]) for d, u, t in parse(r"Date: (\S+) \|\| User: (\d+) \|\| Text: (.+)", context)]
    introduction, question = task.task_prompt.split("is repeated. ")
    listed = re.findall(r'"(.+?)"', introduction)
    assert {label for _, _, label in rows} <= set(listed)
    return rows, listed, question


def aggregate_labels(task, context, label_of):
    rows, listed, question = read_survey(task, context, label_of)
    kind = task.metadata["kind"]
    if kind.endswith("common"):
        counts = Counter(label for _, _, label in rows)
        assert set(counts) == set(listed)
        return extreme(counts, max if kind == "most_common" else min)
    rows = [row for row in rows if f'"{row[2]}"' in question]
    if kind == "top_user":
        return str(extreme(Counter(user for _, user, _ in rows)))
    if kind == "user_count":
        return sum(str(user) in question for _, user, _ in rows)
    if kind == "month_count":
        return sum(date[:7] in question for date, _, _ in rows)
    return len(rows)


def list_pairs(task, context, label_of):
    rows, _, question = read_survey(task, context, label_of)
    lines = Counter((user, label) for _, user, label in rows)
    bars = [(int(least), label) for least, label in re.findall(r'(\d+) or more lines with the label "(.+?)"', question)]

    def holds(one, other):
        if not bars:
            more, fewer = re.findall(r'"(.+?)"', question)
            return all(lines[user, more] > lines[user, fewer] for user in (one, other))
        return lines[one, bars[0][1]] >= bars[0][0] and lines[other, bars[-1][1]] >= bars[-1][0]

    users = sorted({user for _, user, _ in rows})
    return [[a, b] for a, b in itertools.combinations(users, 2) if holds(a, b) or holds(b, a)]


def solve(task, context, label_of):
    family = task.metadata["family"]
    if family in ("labels", "pairs"):
        return (aggregate_labels if family == "labels" else list_pairs)(task, context, label_of)
    return (look_up if family in ("needle", "multihop") else search_log)(task, context)
