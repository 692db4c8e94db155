"""The `count` and `aggregate` families ask about a log.

Its lines are such as `2024-03-05T10:22:31Z level=ERROR service=billing user=u148213 ms=231`.
"""

import functools
from collections.abc import Callable, Sequence
from datetime import date, timedelta

from rlmenv.tasks.families.building_blocks import ONLY_THE_NUMBER, Question, TaskParams, Templates, mix_with_filler

_SERVICES = {
    "train": "billing search gateway catalog mailer storage checkout ranking session upload invoice profile",
    "test": "payments indexer router inventory notifier archive shipping metrics login export ledger reviews",
}
_USERS = {"train": range(100_000, 550_000), "test": range(550_000, 1_000_000)}
_LEVELS = ("DEBUG", "INFO", "WARN", "ERROR")
_DURATIONS = range(1, 5000)
_STAMP_WIDTH = len("2024-03-05T10:22:31Z ")
_LONGEST_LINE = _STAMP_WIDTH + len("level=ERROR service=inventory user=u148213 ms=4999\n")
_DAY_SECONDS = 86_400

_COUNT = Templates(
    seen=(
        "How many log lines have level {level} and service {service}?",
        "Count the {level} lines of the {service} service.",
        "How many times did the {service} service log at level {level}?",
        "Find the number of lines with service {service} and level {level}.",
        "In this log, how many {level} entries come from {service}?",
        "For the service {service}, what is the number of {level} lines?",
    ),
    unseen=(
        "I am auditing {service}. Tell me how often it wrote a line marked {level}.",
        "Tally every record whose level is {level}, keeping only those that {service} produced.",
        "Service: {service}. Level: {level}. Total matching lines?",
    ),
    ending=ONLY_THE_NUMBER,
)
_SUM = Templates(
    seen=(
        "What is the sum of ms over all lines of user {user}?",
        "Add up the ms values of every line whose user is {user}.",
        "In total, how many ms does the log record for user {user}?",
    ),
    unseen=(
        "User {user} is billed by the ms. Across the whole log, how many ms is that?",
        "Keep only the records of {user}. What does their ms field come to altogether?",
    ),
    ending=ONLY_THE_NUMBER,
)
_MAX = Templates(
    seen=(
        "What is the largest ms value on any line of user {user}?",
        "Find the highest ms among the lines whose user is {user}.",
        "How many ms did the slowest request of user {user} take?",
    ),
    unseen=(
        "User {user} complains of delays. What is the peak ms logged for them?",
        "Sort the records of {user} by ms, greatest first. Which ms value is on top?",
    ),
    ending=ONLY_THE_NUMBER,
)
_DISTINCT = Templates(
    seen=(
        "How many different users have at least one {level} line in the {service} service?",
        "Count the distinct users on the lines with level {level} and service {service}.",
        "Among the {level} lines of the {service} service, how many unique users are there?",
    ),
    unseen=(
        "I must write once to each user named on any {level} line of {service}. How many letters is that?",
        "Collect the users of all {level} records from {service} and drop the repeats. How many are left?",
    ),
    ending=ONLY_THE_NUMBER,
)
_TOP = Templates(
    seen=(
        "Which service has the most {level} lines?",
        "Find the service that logged at level {level} most often.",
        "Among the lines with level {level}, which service is the most frequent?",
    ),
    unseen=(
        "Rank the services by their number of {level} records, greatest first. Which one leads?",
        "One service wrote more {level} lines than any other. Name it.",
    ),
    ending="Answer with the service's name only.",
)

_Source = tuple[str, str]  # A level and a service.


class _Log:
    """The sources and users of one log. Its filler is drawn from those that the question leaves free."""

    def __init__(self, params: TaskParams) -> None:
        self.params = params
        self.plan = params.rng("plan")
        self.room = params.size // _LONGEST_LINE  # At least this many lines fit.
        self.services = self.plan.sample(_SERVICES[params.pool].split(), min(8, self.room // 4))
        self.sources = [(level, service) for level in _LEVELS for service in self.services]
        users = _USERS[params.pool]
        crowd = max(6, self.room // 30)
        first = self.plan.below(len(users) - crowd)
        self.users = users[first : first + crowd]
        self._rng = params.rng("context")

    def typical_count(self) -> int:
        """Return about as many lines as one source would write by chance, but varied enough not to be guessed."""
        share = self.room // len(self.sources)
        return self.plan.between(max(1, share // 2), min(self.room // 2, 2 * share + 12))

    def lines(
        self,
        count: int,
        sources: Sequence[_Source],
        *,
        users: Sequence[int] | None = None,
        durations: Sequence[int] | None = None,
    ) -> list[str]:
        """Return `count` lines without their times. `users` and `durations`, if given, have a value for each line."""
        columns = zip(
            self._rng.choices(sources, count),
            users or self._rng.choices(self.users, count),
            durations or self._rng.choices(_DURATIONS, count),
            strict=True,
        )
        return [f"level={level} service={service} user=u{user} ms={ms}\n" for (level, service), user, ms in columns]

    def write_without_sources(self, planted: list[str], taken: Sequence[_Source]) -> str:
        free = [source for source in self.sources if source not in taken]
        return self._write(planted, lambda count: self.lines(count, free))

    def write_without_user(self, planted: list[str], taken: int) -> str:
        free = [user for user in self.users if user != taken]
        return self._write(planted, lambda count: self.lines(count, self.sources, users=self._rng.choices(free, count)))

    def _write(self, planted: list[str], filler: Callable[[int], list[str]]) -> str:
        second = self._rng.below(365 * _DAY_SECONDS)
        step = 7
        parts = []
        for block in mix_with_filler(self._rng, self.params.size, planted, filler, margin=_STAMP_WIDTH):
            times = range(second, second + step * len(block), step)
            stamped = [f"{_minute(at // 60)}{_SECONDS[at % 60]}{line}" for at, line in zip(times, block, strict=True)]
            parts.append("".join(stamped))
            second = times.stop
        return "".join(parts)


_SECONDS = [f"{second:02}Z " for second in range(60)]


@functools.lru_cache(maxsize=1)
def _minute(minutes: int) -> str:
    days, minute = divmod(minutes, 24 * 60)
    return f"{date(2024, 1, 1) + timedelta(days)}T{minute // 60:02}:{minute % 60:02}:"


def count(params: TaskParams) -> Question:
    """Ask for the number of lines of one level and service."""
    log = _Log(params)
    source, total = log.plan.choice(log.sources), log.typical_count()

    def write() -> str:
        return log.write_without_sources(log.lines(total, [source]), [source])

    return Question("count", _COUNT, {"level": source[0], "service": source[1]}, total, "numeric", write)


def aggregate(params: TaskParams) -> Question:
    """Ask, by turns, for a sum, a maximum, a count of distinct users or the top service."""
    kinds = (_sum, _maximum, _distinct, _top)
    return kinds[params.index % len(kinds)](_Log(params))


def _sum(log: _Log) -> Question:
    return _over_one_user(log, "sum", _SUM, sum)


def _maximum(log: _Log) -> Question:
    return _over_one_user(log, "max", _MAX, max)


def _over_one_user(log: _Log, kind: str, templates: Templates, reduce: Callable[[list[int]], int]) -> Question:
    user = log.plan.choice(log.users)
    # A ceiling of the user's own keeps the maximum from always lying near that of the whole log.
    possible = _DURATIONS[: log.plan.between(500, len(_DURATIONS))]
    durations = log.plan.choices(possible, log.plan.between(3, min(50, log.room // 3)))

    def write() -> str:
        planted = log.lines(len(durations), log.sources, users=[user] * len(durations), durations=durations)
        return log.write_without_user(planted, user)

    return Question(kind, templates, {"user": f"u{user}"}, reduce(durations), "numeric", write)


def _distinct(log: _Log) -> Question:
    source, total = log.plan.choice(log.sources), log.typical_count() + 1
    most = min(total - 1, len(log.users))  # One user at least comes twice, so counting lines is wrong.
    distinct = log.plan.between(max(1, most // 3), most)

    def write() -> str:
        users = log.plan.sample(log.users, distinct)
        users += log.plan.choices(users, total - distinct)
        return log.write_without_sources(log.lines(total, [source], users=users), [source])

    return Question("distinct", _DISTINCT, {"level": source[0], "service": source[1]}, distinct, "numeric", write)


def _top(log: _Log) -> Question:
    level = log.plan.choice(_LEVELS)
    share = max(2, log.room // len(log.sources))
    totals = {service: log.plan.between(share // 2, share) for service in log.services}
    leader = log.plan.choice(log.services)
    totals[leader] = max(totals.values()) + log.plan.between(1, 1 + share // 50)

    def write() -> str:
        planted = [line for service, total in totals.items() for line in log.lines(total, [(level, service)])]
        return log.write_without_sources(planted, [(level, service) for service in totals])

    return Question("top", _TOP, {"level": level}, leader, "exact", write)
