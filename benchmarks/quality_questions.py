"""The questions of `benchmarks.quality`, in a half to tune on and a half that is held out.

The halves share no generated file and no code folder, and only the last question has one form in both.
Answers are computed here, but for those of XQuAD and Banking77, which come from the labels that people gave those data
sets. The other wordings are model-written.
"""

import csv
import io
import itertools
import json
import random
import re
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlmenv import load_context
from rlmenv.tasks import TaskSpec, load_tasks

SUBCALLS = "sub-calls"
_LONGEST_ANSWER_WORDS = 30


@dataclass(frozen=True)
class Top:
    """The answer to a "which" question. An answer that also names one of its `rivals` is wrong."""

    name: str
    rivals: frozenset[str] = frozenset()

    def __repr__(self) -> str:
        return repr(self.name)


@dataclass(frozen=True)
class Question:
    kind: str
    name: str | None
    context: Any
    text: str
    expected: float | Top

    def is_right(self, answer: str | None) -> bool:
        """A sentence may hold the answer, so that no system loses by being wordy."""
        if answer is None or len(answer.split()) > _LONGEST_ANSWER_WORDS:
            return False
        if isinstance(self.expected, Top):
            named = [name for name in (self.expected.name, *self.expected.rivals) if _mentions(answer, name)]
            return named == [self.expected.name]
        numbers = _numbers(answer)
        stated = [number for number in numbers if number not in _numbers(self.text)] or numbers
        return bool(stated) and abs(stated[0] - self.expected) < 0.0051


def _mentions(answer: str, name: str) -> bool:
    """A plural counts, and so does a file's name after its folder."""
    before = r"(?<![\w/])" if name.startswith("/") else r"(?<!\w)"
    return bool(re.search(rf"{before}{re.escape(name.removesuffix('s'))}s?(?![\w/])", " ".join(answer.split()), re.I))


def _numbers(text: str) -> list[float]:
    return [float(number.replace(",", "")) for number in re.findall(r"(?:(?<!\w)-)?\d+(?:,\d{3})*(?:\.\d+)?", text)]


def _top(counts: Iterable[str] | dict[str, float]) -> Top:
    (first, most), (_, second), *_ = ranked = Counter(counts).most_common()
    assert most > second, "The question has two answers."
    return Top(first, frozenset(name for name, _ in ranked[1:]))


def _totals(pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for name, value in pairs:
        totals[name] = totals.get(name, 0) + value
    return totals


def _about(kind: str, name: str | None, context: Any, answers: dict[str, Any]) -> list[Question]:
    return [Question(kind, name, context, text, expected) for text, expected in answers.items()]


def _as_csv(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _as_json_lines(rows: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


def _date(rng: random.Random) -> str:
    return f"2025-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"


def _book(data: Path, held_out: bool) -> list[Question]:
    text = str(load_context(data / "moby_dick.txt"))
    lines = text.splitlines()
    tuning = {
        "How many times is Queequeg mentioned?": text.count("Queequeg"),
        "How many lines mention both Ahab and Starbuck?": sum("Ahab" in x and "Starbuck" in x for x in lines),
        "How many characters does the longest line have?": max(map(len, lines)),
    }
    others = {
        "Count the occurrences of the name Tashtego.": text.count("Tashtego"),
        "Who is named most often: Stubb, Flask or Bildad?": _top(re.findall("Stubb|Flask|Bildad", text)),
        "How many lines end with an exclamation mark?": sum(line.endswith("!") for line in lines),
    }
    return _about("prose", "moby_dick.txt", text, others if held_out else tuning)


def _articles(data: Path, held_out: bool) -> list[Question]:
    """XQuAD's paragraphs as one text. Its questions were written for one paragraph, so only longer ones are drawn."""
    articles = json.loads((data / "xquad.en.json").read_text(encoding="utf-8"))["data"]
    text = "\n\n".join(paragraph["context"] for article in articles for paragraph in article["paragraphs"])
    pairs = [
        (pair["question"].strip(), pair["answers"][0]["text"])
        for article in articles[held_out::2]
        for paragraph in article["paragraphs"]
        for pair in paragraph["qas"]
    ]
    clear = [(question, Top(answer)) for question, answer in pairs if len(question) > 60 and len(answer.split()) <= 2]
    return _about("prose", "articles.txt", text, dict(random.Random(1).sample(clear, 4)))


def _banking(data: Path, held_out: bool) -> list[Question]:
    name = "banking77_test.csv" if held_out else "banking77_train.csv"
    text = str(load_context(data / name))
    rows = list(csv.DictReader(io.StringIO(text)))
    if held_out:
        answers: dict[str, Any] = {
            "How many different categories are there?": len({row["category"] for row in rows}),
            "How many queries are longer than 100 characters?": sum(len(row["text"]) > 100 for row in rows),
        }
    else:
        answers = {
            "How many queries are in the category card_arrival?": sum(r["category"] == "card_arrival" for r in rows),
            "Which category has the most queries?": _top(row["category"] for row in rows),
        }
    return _about("csv", name, text, answers)


def _orders() -> list[Question]:
    rng = random.Random(2)
    rows = [
        {
            "order_id": 10_000 + number,
            "date": _date(rng),
            "customer": f"{rng.choice(['Okafor', 'Lindqvist', 'Tanaka', 'Moreau'])}, {rng.choice('ABCDEFGH')}.",
            "country": rng.choice(["Germany", "Brazil", "Japan", "Kenya", "Canada", "India", "Spain", "Chile"]),
            "quantity": rng.randint(1, 9),
            "unit_price": rng.randint(199, 9999) / 100,
            "status": rng.choices(["delivered", "refunded", "cancelled"], [8, 1, 1])[0],
        }
        for number in range(20_000)
    ]
    japan = [row for row in rows if row["country"] == "Japan"]
    answers = {
        "How many orders from Japan were refunded?": sum(row["status"] == "refunded" for row in japan),
        "What is the total revenue (quantity times unit price) of delivered orders?": sum(
            row["quantity"] * row["unit_price"] for row in rows if row["status"] == "delivered"
        ),
        "Which country bought the most units?": _top(_totals((row["country"], row["quantity"]) for row in rows)),
        "How many orders were placed in March 2025?": sum(row["date"].startswith("2025-03") for row in rows),
    }
    return _about("csv", "orders.csv", _as_csv(rows), answers)


def _flights() -> list[Question]:
    rng, airports = random.Random(3), ["AMS", "LIS", "OSL", "VIE", "DUB", "ATH", "PRG", "ZRH", "HEL"]
    rows = [
        {
            "Flight": f"F{number:05}",
            "Day": _date(rng),
            "Airline": rng.choice(["Northwind", "Aero Sol", "Blue, Inc.", "Kestrel", "TransAlp"]),
            **dict(zip(("From", "To"), rng.sample(airports, 2), strict=True)),
            "Delay (min)": int(rng.expovariate(1 / 20)),
            "Passengers": rng.randint(40, 220),
        }
        for number in range(15_000)
    ]
    delays = [row["Delay (min)"] for row in rows if row["Airline"] == "Kestrel"]
    answers = {
        "How many flights were delayed by more than an hour?": sum(row["Delay (min)"] > 60 for row in rows),
        "What is the average delay of Kestrel's flights, to two decimals?": sum(delays) / len(delays),
        "How many passengers flew from LIS to OSL in all?": sum(
            row["Passengers"] for row in rows if (row["From"], row["To"]) == ("LIS", "OSL")
        ),
        "Which flight had the longest delay?": _top({row["Flight"]: row["Delay (min)"] for row in rows}),
    }
    return _about("csv", "flights.csv", _as_csv(rows), answers)


def _web_log() -> list[Question]:
    rng, paths = random.Random(4), ["/", "/login", "/cart", "/api/items", "/api/users", "/search", "/help"]
    hits = [
        (
            f"203.0.{rng.randint(1, 6)}.{rng.randint(1, 250)}",
            rng.choices(["GET", "POST", "DELETE"], [8, 3, 1])[0],
            rng.choice(paths),
            rng.choices([200, 302, 404, 500, 503], [30, 4, 3, 1, 1])[0],
            rng.randint(100, 9000),
        )
        for _ in range(20_000)
    ]
    text = "".join(
        f'{ip} - - [12/May/2025:{at // 900:02}:{at // 15 % 60:02}:{at * 4 % 60:02} +0000] "{verb} {path} HTTP/1.1" '
        f"{status} {size}\n"
        for at, (ip, verb, path, status, size) in enumerate(hits)
    )
    answers = {
        "How many requests got a 404?": sum(hit[3] == 404 for hit in hits),
        "How many distinct IP addresses are there?": len({hit[0] for hit in hits}),
        "Which path returned status 500 most often?": _top(hit[2] for hit in hits if hit[3] == 500),
        "How many bytes were sent in reply to POST requests?": sum(hit[4] for hit in hits if hit[1] == "POST"),
        "How many DELETE requests went to /cart?": sum(hit[1:3] == ("DELETE", "/cart") for hit in hits),
    }
    return _about("log", "access.log", text, answers)


def _mail_log() -> list[Question]:
    rng, domains = random.Random(5), ["example.com", "example.org", "example.net", "mail.test", "corp.test"]
    mails = [
        (
            f"mx{rng.randint(1, 4)}",
            rng.choices(["sent", "deferred", "bounced"], [12, 2, 1])[0],
            f"user{rng.randint(1, 900)}@{rng.choice(domains)}",
            rng.randint(1, 90_000),
        )
        for _ in range(20_000)
    ]
    text = "".join(
        f"Jun {1 + at // 1000:02} {at // 42 % 24:02}:{at % 60:02}:07 {host} smtp[{2000 + at % 700}]: {outcome} "
        f"message to <{to}> of {size} bytes\n"
        for at, (host, outcome, to, size) in enumerate(mails)
    )
    answers = {
        "How many messages bounced?": sum(mail[1] == "bounced" for mail in mails),
        "Which host deferred the most messages?": _top(mail[0] for mail in mails if mail[1] == "deferred"),
        "What is the size in bytes of the largest bounced message?": max(m[3] for m in mails if m[1] == "bounced"),
        "How many different recipients appear?": len({mail[2] for mail in mails}),
        "How many messages to corp.test addresses were deferred?": sum(
            mail[1] == "deferred" and mail[2].endswith("@corp.test") for mail in mails
        ),
    }
    return _about("log", "mail.log", text, answers)


def _events() -> list[Question]:
    rng = random.Random(6)
    rows: list[dict[str, Any]] = []
    for number in range(12_000):
        user = {"id": rng.randint(1, 1500), "plan": rng.choice(["free", "pro", "team"])}
        event = rng.choices(["view", "click", "signup", "purchase"], [9, 5, 1, 2])[0]
        rows.append({"seq": number, "event": event, "user": user, "device": rng.choice(["ios", "android", "web"])})
        rows[-1] |= {"amount": rng.randint(100, 20_000) / 100} if event == "purchase" else {}
    sales = [row for row in rows if row["event"] == "purchase"]
    answers = {
        "How many signups happened on android?": sum((r["event"], r["device"]) == ("signup", "android") for r in rows),
        "How much was spent in total?": sum(row["amount"] for row in sales),
        "How many different users made a purchase?": len({row["user"]["id"] for row in sales}),
        "Users of which plan clicked the most?": _top(row["user"]["plan"] for row in rows if row["event"] == "click"),
    }
    return _about("jsonl", "events.jsonl", _as_json_lines(rows), answers)


def _tickets() -> list[Question]:
    rng = random.Random(7)
    rows: list[dict[str, Any]] = [
        {
            "key": f"T-{number}",
            "priority": rng.choices(["low", "normal", "urgent"], [3, 5, 1])[0],
            "owner": {"name": rng.choice(["Ana", "Bo", "Chidi", "Dov", "Eun", "Farah", "Gus"]), "site": "remote"},
            "tags": rng.sample(["billing", "login", "mobile", "export", "speed"], rng.randint(0, 3)),
            "hours_to_close": None if rng.random() < 0.15 else rng.randint(1, 300),
        }
        for number in range(10_000)
    ]
    hours = [row["hours_to_close"] for row in rows if row["hours_to_close"] is not None]
    answers = {
        "How many urgent tickets are tagged login?": sum(
            row["priority"] == "urgent" and "login" in row["tags"] for row in rows
        ),
        "Who owns the most urgent tickets?": _top(row["owner"]["name"] for row in rows if row["priority"] == "urgent"),
        "On average, how many hours did the closed tickets take to close? Give two decimals.": sum(hours) / len(hours),
        "What is the most common tag?": _top(tag for row in rows for tag in row["tags"]),
    }
    return _about("jsonl", "tickets.jsonl", _as_json_lines(rows), answers)


def _code(held_out: bool) -> list[Question]:
    package = "asyncio" if held_out else "email"
    files = load_context(Path(sysconfig.get_path("stdlib"), package))
    assert isinstance(files, dict)

    def where(pattern: str) -> Top:
        return _top({name: len(re.findall(pattern, text, re.MULTILINE)) for name, text in files.items()})

    if held_out:
        answers: dict[str, Any] = {
            "Where is the function open_connection defined? Give the file.": where(r"def open_connection\("),
            "How many lines do all the files have together?": sum(len(text.splitlines()) for text in files.values()),
            "Which file uses the keyword await most often?": where(r"\bawait\b"),
            "How many files mention CancelledError?": sum("CancelledError" in text for text in files.values()),
        }
    else:
        answers = {
            "Which file defines the class FeedParser?": where(r"^class FeedParser\b"),
            "Which file has the most lines?": where(r"\n"),
            "How many files import the re module?": sum("\nimport re\n" in text for text in files.values()),
            "How many times is HeaderParseError raised?": len(
                re.findall("raise .*HeaderParseError", "".join(files.values()))
            ),
        }
    return _about("code", package, files, answers)


def _of_task(kind: str, task: TaskSpec) -> Question:
    expected = task.expected_answer
    return Question(
        kind, None, task.load_context(), task.task_prompt, Top(expected) if isinstance(expected, str) else expected
    )


def _families(held_out: bool) -> Iterator[Question]:
    """A family has few unseen wordings, so the held-out half takes the first seed that gives it another."""

    def drawn(family: str, place: int, seed: int) -> tuple[Question, list[str]]:
        task = load_tasks(family, split="unseen", count=place + 1, seed=seed)[place]
        return _of_task("family", task), task.task_prompt.split()[:1]

    for family, place in (("needle", 0), ("multihop", 0), ("count", 0), *(("aggregate", place) for place in range(3))):
        tuning, opening = drawn(family, place, 100)
        others = (drawn(family, place, seed) for seed in itertools.count(101))
        yield next(question for question, other in others if other != opening) if held_out else tuning


def _meanings(data: Path, held_out: bool) -> Iterator[Question]:
    """Questions that code alone cannot answer. Their inputs are short, because a CPU takes seconds for each record."""
    path, rng = data / "banking77_test.csv", random.Random(8 + held_out)
    rows = list(csv.DictReader(io.StringIO(str(load_context(path)))))

    def messages(**counts: int) -> list[str]:
        by_label = {label: [" ".join(r["text"].split()) for r in rows if r["category"] == label] for label in counts}
        chosen = [text for label, count in counts.items() for text in rng.sample(by_label[label], count)]
        return rng.sample(chosen, len(chosen))

    if held_out:
        inbox = messages(terminate_account=7, exchange_rate=8, atm_support=7)
        question, count = "How many of these customers want to leave the bank?", 7
        survey, leader = messages(age_limit=5, country_support=11, change_pin=6), "which countries are served"
        topics = ["age limits", leader, "PIN changes"]
    else:
        inbox = messages(card_arrival=6, passcode_forgotten=8, exchange_charge=8)
        question, count = "How many of these customers are still waiting for a card?", 6
        survey, leader = messages(request_refund=5, edit_personal_details=11, top_up_limits=6), "personal details"
        topics = ["refunds", leader, "top-up limits"]
    yield Question(SUBCALLS, "inbox.txt", "\n".join(inbox), question, count)
    table = _as_csv([{"id": number, "message": text} for number, text in enumerate(survey, 1)])
    question = f"What are the messages most often about: {topics[0]}, {topics[1]} or {topics[2]}?"
    yield Question(SUBCALLS, "survey.csv", table, question, Top(leader, frozenset(topics) - {leader}))
    yield _of_task(
        SUBCALLS, load_tasks("labels", split="unseen", count=1, sizes="2KB", csv=path, seed=100 + held_out)[0]
    )


def _branches(held_out: bool) -> Question:
    """Each file has a format of its own, so that a child for each is the short way."""
    rng = random.Random(10 + held_out)
    wanted, other = ("damaged", "intact") if held_out else ("late", "punctual")
    states = [rng.choices([wanted, other], [1, 4], k=3000) for _ in range(3)]
    files = {
        "east.csv": _as_csv([{"parcel": number, "condition": state} for number, state in enumerate(states[0])]),
        "north.jsonl": _as_json_lines([{"n": n, f"is_{wanted}": state == wanted} for n, state in enumerate(states[1])]),
        "west.log": "".join(f"parcel #{number} arrived {state.upper()}\n" for number, state in enumerate(states[2])),
    }
    question = f"Each depot keeps its own kind of record. How many parcels were {wanted} at all depots together?"
    return Question(SUBCALLS, "depots", files, question, sum(each.count(wanted) for each in states))


def questions(data: Path, held_out: bool) -> list[Question]:
    """List one half. `data` is the folder of moby_dick.txt, xquad.en.json and the two Banking77 files."""
    return [
        *_book(data, held_out),
        *_articles(data, held_out),
        *_banking(data, held_out),
        *(_flights() if held_out else _orders()),
        *(_tickets() if held_out else _events()),
        *_code(held_out),
        *(_mail_log() if held_out else _web_log()),
        *_families(held_out),
        *_meanings(data, held_out),
        _branches(held_out),
    ]
