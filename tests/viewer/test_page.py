"""What `write_view` puts in the page, and where it writes it."""

import base64
import hashlib
import json
import re
import shutil
from dataclasses import asdict, replace

import pytest

from rlmenv import InputError, LocalRLMRunner, Usage, read_trace
from rlmenv.text import dollars
from rlmenv.trace import events as ev
from rlmenv.viewer import write_view
from rlmenv.viewer.tree import build_tree, depth_first
from tests.support.browser import HOSTILE_TEXT
from tests.support.command import rlmenv
from tests.support.scripts import Script, repl
from tests.viewer.runs import QUESTION, page_data, record_tour


@pytest.fixture
def trace(tour, tmp_path):
    return shutil.copy(tour[0], tmp_path / "run.jsonl")


def started(id, parent, time, purpose=ev.Purpose.TURN):
    return ev.CallStarted(id=id, parent=parent, time=time, purpose=purpose, model="m", kept_messages=0, new_messages=[])


def finished(id, parent, time, purpose=ev.Purpose.TURN, **fields):
    usage = Usage(1, 10, 1, 0.5)
    return ev.CallFinished(id=id, parent=parent, time=time, purpose=purpose, usage=usage, duration_s=1, **fields)


def question(id, time):
    shape = {"context_type": "str", "context_length": 1}
    return ev.RunStarted(id=id, parent=None, time=time, depth=0, model="m", task_prompt="?", **shape)


def shown_usage(usage):
    return asdict(usage) | {"cost": dollars(usage.cost_usd)}


def outline(events):
    return [(node.label, parent, node.status, node.start, node.end) for node, parent in depth_first(build_tree(events))]


def test_a_call_shows_its_images_and_that_the_cache_answered_it():
    call = replace(
        started("q1.s1", "q1", 1, ev.Purpose.SUBCALL), images=(ev.ImageInfo("ab12", "image/png", 4, 3, 1200),)
    )
    [root] = build_tree([question("q1", 0), call, finished("q1.s1", "q1", 2, ev.Purpose.SUBCALL, cached=True)])
    [node] = root.children
    assert node.label == "Sub-call 1 (cached)" and "Cache" in node.facts
    assert [(text.title, text.text) for text in node.texts] == [
        ("Images", "image/png, 4 × 3, 1,200 bytes, SHA-256 ab12")
    ]


def test_every_run_shows_the_usage_that_it_reported(tour):
    nodes = {node["id"]: node for node in page_data(tour[0])["nodes"]}
    endings = [event for event in read_trace(tour[0]).events if isinstance(event, ev.RunFinished)]
    assert [ending.id for ending in endings] == ["q1.t3.c1.s1", "q1"]
    for ending in endings:
        assert nodes[ending.id]["usage"] == pytest.approx(shown_usage(ending.usage))
    assert [id for id, node in nodes.items() if node["status"] != "ok"] == ["q1.t1.c1", "q1.t2.c1.s3"]
    assert nodes["q1.t3.c1.f1"]["preview"] == "weigh(7, unit='lb')"


def test_a_trace_cut_at_any_event_has_a_whole_tree(tour):
    events = read_trace(tour[0]).events
    for count in range(1, len(events)):
        [root] = build_tree(events[:count])
        assert root.status == "unfinished"
        assert root.usage.calls == sum(isinstance(event, ev.CallFinished) for event in events[:count])
        assert all(root.start <= node.start <= node.end <= root.end for node, _ in depth_first([root]))


def test_a_resume_keeps_the_lost_attempt_and_pauses_are_left_out():
    events = [
        *(question("q1", 100), started("q1.t1~1", "q1", 101)),
        *(ev.Resumed(id="q1", parent=None, time=9000, settings={}), started("q1.t1", "q1", 9001)),
        *(finished("q1.t1", "q1", 9003), question("q2", 20_000), started("q2.t1", "q2", 20_001)),
    ]
    assert outline(events) == [
        ("Question 1", None, "unfinished", 0, 4),
        ("Turn 1 (before a resume)", 0, "unfinished", 1, 1),
        ("Resumed", 0, "ok", 1, 1),
        ("Turn 1", 0, "ok", 2, 4),
        ("Question 2", None, "unfinished", 4, 5),
        ("Turn 1", 4, "unfinished", 5, 5),
    ]


def test_a_resumed_run_reads_as_one_and_adds_up(tmp_path):
    script = Script(repl("notes = llm_query_batched(list('abcdef'))"), repl("FINAL(len(notes))"))
    first = LocalRLMRunner(script, max_llm_calls=4, max_batch_workers=1).run("x", "?", trace=tmp_path / "run.jsonl")
    assert first.usage.calls == 4
    result = LocalRLMRunner(Script(repl("FINAL(len(notes))"))).resume(tmp_path / "run.jsonl")
    shown = page_data(tmp_path / "run.jsonl")
    assert shown["usage"] == shown["nodes"][0]["usage"] == shown_usage(result.usage)
    calls = [(node["preview"], node["status"]) for node in shown["nodes"] if node["label"].startswith("Sub-call")]
    assert calls == [(f"echo:{letter}", "ok") for letter in "abcdef"]
    assert [node["label"] for node in shown["nodes"]].count("Resumed") == 1 and shown["nodes"][0]["status"] == "ok"


def test_cells_belong_to_a_turns_retry_and_subcalls_show_without_a_model_call():
    events = [
        *(question("q1", 0), started("q1.t1", "q1", 0), finished("q1.t1", "q1", 1, error="too long")),
        *(started("q1.t1.a2", "q1", 1), finished("q1.t1.a2", "q1", 2)),
        ev.CellStarted(id="q1.t1.c1", parent="q1.t1", time=2, code="..."),
        ev.SubcallFailed(id="q1.t1.c1.s10", parent="q1.t1.c1", time=3, error="Error: max_llm_calls"),
        ev.SubcallsAnswered(id="q1.t1.c1", parent=None, time=4, values={"q1.t1.c1.s9": "from a callback"}),
    ]
    assert outline(events)[1:] == [
        ("Turn 1", 0, "failed", 0, 1),
        ("Turn 1 (retry)", 0, "ok", 1, 4),
        ("Cell 1", 2, "unfinished", 2, 4),
        ("Sub-call 9", 3, "ok", 4, 4),
        ("Sub-call 10", 3, "failed", 3, 3),
    ]


@pytest.mark.parametrize(
    ("millions", "kept"), [((1, 19), [1, 19]), ((2, 30), [2, 18]), ((4, 9, 30), [4, 8, 8]), ((11, 12), [10, 10])]
)
@pytest.mark.slow
def test_a_page_holds_twenty_million_characters_and_cuts_no_more_than_it_must(tour, tmp_path, millions, kept):
    header = tour[0].read_text().partition("\n")[0]
    cells = [
        {"event": "cell_started", "id": f"c{number}", "parent": None, "time": 0, "code": "z" * size * 10**6}
        for number, size in enumerate(millions)
    ]
    (path := tmp_path / "long.jsonl").write_text("\n".join([header, *map(json.dumps, cells), ""]))
    shown = page_data(path)
    texts = [node["texts"][0]["text"] for node in shown["nodes"]]
    assert [text.count("z") / 10**6 for text in texts] == kept
    assert ["characters omitted" in text for text in texts] == [a != b for a, b in zip(millions, kept, strict=True)]
    assert any("Search skips the rest" in notice for notice in shown["notices"]) is (sum(millions) > 20)


def test_the_heading_comes_from_the_last_question(tour):
    shown = page_data(tour[0])
    assert shown["last_question"] == {"task": f"{QUESTION} Bergen", "stop_reason": "final"} and shown["notices"] == []


def test_no_text_can_end_the_data_and_the_policy_allows_only_the_pages_own_code(tmp_path):
    record_tour(path := tmp_path / "run.jsonl", HOSTILE_TEXT)
    page = write_view(path).read_text()
    assert page.count("</script>") == 2 and "<img" not in page and "<!--" not in page
    assert page_data(path)["last_question"]["task"].endswith(HOSTILE_TEXT)
    for kind, pattern in (("script", '<script type="module">(.*)</script>'), ("style", "<style>(.*?)</style>")):
        digest = hashlib.sha256(re.search(pattern, page, re.DOTALL)[1].encode()).digest()
        assert f"{kind}-src 'sha256-{base64.b64encode(digest).decode()}';" in page


def test_any_character_reaches_the_page_as_it_was(tmp_path):
    text = "港 \U0001f6a2 \ud800 \\\udfff \u2028 \x00 \r\n"
    LocalRLMRunner(Script(repl("FINAL(1)"))).run("", text + ".", trace=tmp_path / "run.jsonl")
    assert page_data(tmp_path / "run.jsonl")["last_question"]["task"] == text + "."


def test_a_number_that_is_not_finite_is_refused(trace):
    trace.write_text(re.sub(r'"cost_usd":[\d.]+', '"cost_usd":1e999', trace.read_text()))
    with pytest.raises(InputError, match="damaged"):
        write_view(trace)


def test_the_page_goes_beside_the_trace_as_private_as_it_is(trace, tmp_path):
    trace.chmod(0o600)
    assert write_view(trace) == write_view(str(trace)) == tmp_path / "run.html"
    assert (tmp_path / "run.html").stat().st_mode & 0o777 == 0o600
    assert write_view(trace, f"{tmp_path}/pages/") == tmp_path / "pages/run.html"
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["pages", "run.html", "run.html", "run.jsonl"]


def test_nothing_of_the_users_is_overwritten(trace, tmp_path):
    recorded = trace.read_bytes()
    (tmp_path / "run.html").write_text("my report")
    with pytest.raises(InputError, match="not an earlier view"):
        write_view(trace)
    with pytest.raises(InputError, match="overwrite the trace"):
        write_view(trace, trace)
    with pytest.raises(InputError, match="cannot be written"):
        write_view(trace, trace / "page.html")
    assert ((tmp_path / "run.html").read_text(), trace.read_bytes()) == ("my report", recorded)


def test_the_command_prints_the_path_and_opens_it(trace, tmp_path):
    browser = tmp_path / "browser"
    browser.write_text('#!/bin/sh\nprintf %s "$1" > opened\n')
    browser.chmod(0o700)
    done = rlmenv("view", trace.name, "--out", "a page.html", cwd=tmp_path, BROWSER=str(browser))
    assert (done.returncode, done.stdout, done.stderr) == (0, "a page.html\n", "")
    assert (tmp_path / "opened").read_text() == (tmp_path / "a page.html").resolve().as_uri()

    refused = rlmenv("view", "a page.html", "--no-open", cwd=tmp_path)
    assert refused.returncode == 2 and "not an rlmenv trace" in refused.stderr


def test_a_run_that_met_an_outage_shows_that_in_place_of_a_score(tmp_path):
    def down(*_):
        raise ConnectionError("down")

    script = Script(repl("llm_query('x')\ntry: tool()\nexcept OSError: FINAL(1)"), subcall=down)
    result = LocalRLMRunner(script, tools={"tool": down}).run("", "q", expected_answer=1, trace=tmp_path)
    nodes = {node.id: node for node, _ in depth_first(build_tree(read_trace(result.trace_path).events))}
    assert (nodes["q1"].status, nodes["q1"].score) == ("failed", None)
    assert nodes["q1"].texts[0].text == "The run met an outage, so it has no reward: ConnectionError: down"
    assert nodes["q1.t1.c1.f1"].texts[0].text == "ConnectionError: down"
