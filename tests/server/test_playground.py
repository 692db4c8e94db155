"""The playground in Chromium, against the real server."""

import contextlib
import gzip

import pytest
from websockets.sync.client import connect

from rlmenv import ExactMatchRubric, REPLRubric, Rubric, WeightedSum, create_repl_app
from rlmenv.rubrics.score import failed
from tests.support.browser import HOSTILE_TEXT, expect, open_page
from tests.support.serving import serving

pytestmark = pytest.mark.browser

DROP = """files => {
  const dataTransfer = new DataTransfer();
  for (const [name, bytes] of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""
PASTE = """text => {
  const clipboardData = new DataTransfer();
  clipboardData.setData("text/plain", text);
  document.getElementById("context").dispatchEvent(new ClipboardEvent("paste", { clipboardData, cancelable: true }));
}"""


class Unreadable(Rubric):
    def forward(self, action, observation):
        return failed(HOSTILE_TEXT)


@contextlib.contextmanager
def playground(app=None):
    with serving(app or create_repl_app()) as url, open_page() as page:
        elsewhere = []
        page.on("request", lambda request: request.url.startswith(url) or elsewhere.append(request.url))
        page.goto(url)
        yield page
        assert elsewhere == []


def submit(page, code):
    page.fill("#code", code)
    page.press("#code", "Shift+Enter")


def run(page, code):
    """Runs a cell, and gives what it printed."""
    step = page.locator(".cell").count()
    submit(page, code)
    page.locator(".cell").nth(step).locator(".chip").wait_for()
    return "".join(page.locator(".cell").nth(step).locator(".stdout, .stderr").all_text_contents())


def drop(page, files):
    """A whole number in place of bytes makes a file of that size."""
    page.evaluate(DROP, [[name, data if isinstance(data, int) else list(data)] for name, data in files.items()])


def test_the_example_runs_to_a_reward_and_restarts():
    with playground() as page:
        page.click("#example")
        assert "crate 2337" in run(page, page.input_value("#code"))
        expect(page.locator("#variables dt")).to_have_text(["context", "answer", "damaged"])
        assert "ZeroDivisionError" in run(page, "1 / 0")
        expect(page.locator(".score")).to_have_text(["this step-0.05", "outcomeskipped", "process-0.05"])
        page.press("#code", "ArrowUp")
        assert page.input_value("#code") == "1 / 0"

        run(page, "FINAL(damaged[0].split()[1])")
        expect(page.locator(".ending")).to_have_text("Final answer2337")
        expect(page.locator("#reward")).to_have_text("this step1outcome1processskipped0.95 in all, over 3 steps")
        expect(page.locator("#run")).to_be_disabled()

        page.fill("#context", "another")
        page.click("text=Restart with changes")
        expect(page.locator("#status")).to_have_text("Step 0 of 30")
        assert run(page, "context, 'damaged' in globals()") == "('another', False)\n"


def test_text_stays_text_and_the_reward_tree_nests():
    rubric = REPLRubric(WeightedSum([ExactMatchRubric(), Unreadable()], [0.75, 0.25]))
    with playground(create_repl_app(rubric=rubric)) as page:
        drop(page, {HOSTILE_TEXT: HOSTILE_TEXT.encode()})
        expect(page.locator("#loaded-files")).to_contain_text(HOSTILE_TEXT)
        page.fill("#task", HOSTILE_TEXT)
        page.fill("#expected", HOSTILE_TEXT)
        code = f"print(context)\nglobals()[context] = context\nraise ValueError({HOSTILE_TEXT!r})"
        assert run(page, code).startswith(f"{HOSTILE_TEXT}\nTraceback")
        run(page, "FINAL(context)")
        for place in ("#loaded-preview", ".opening", ".cell .stderr", "#variables", ".ending", ".scores"):
            expect(page.locator(place)).to_contain_text(HOSTILE_TEXT)
        expect(page.locator(".scores > ul > li > .score")).to_have_text(["outcome0.75", "processskipped"])
        expect(page.locator(".scores ul ul .score")).to_have_text(["rubric_01", "rubric_1failed0"])


def test_files_as_people_save_them_read_like_clean_ones():
    clean = "Café, €5\nline two\n"
    windows = clean.replace("\n", "\r\n")
    encodings = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    files = {encoding: windows.encode(encoding) for encoding in encodings}
    files["big-endian"] = f"\ufeff{windows}".encode("utf-16-be")
    files["old-mac"] = clean.replace("\n", "\r").replace("é", "e\u0301").encode()
    with playground() as page:
        drop(page, files)
        expect(page.locator("#context-note")).to_contain_text("cp1252 is not UTF-8, so was read as Windows-1252")
        assert run(page, "len(context), set(context.values())") == f"{(len(files), {clean})}\n"

        unusable = {
            "is not plain text": gzip.compress(b"text"),
            "There is no text in": b"\xef\xbb\xbf\r\n",
            "50 MB at most": 50_000_001,
        }
        for message, data in unusable.items():
            drop(page, {"bad": data})
            expect(page.locator("#problem")).to_contain_text(message)
        expect(page.locator("#loaded-files li")).to_have_count(len(files))  # What was loaded is not lost.

        page.click("#unload")
        page.evaluate(PASTE, "😀 line\r\n" * 40_000)
        expect(page.locator("#loaded-files")).to_have_text("Pasted text280,000 characters")
        page.set_input_files("#files", {"name": "one.txt", "mimeType": "text/plain", "buffer": files["utf-16"]})
        expect(page.locator("#loaded-files")).to_contain_text("one.txt")
        page.click("#start")
        expect(page.locator(".cell")).to_have_count(0)
        assert run(page, "context") == f"{clean!r}\n"


def test_the_page_asks_for_the_token_and_stores_it_nowhere():
    token = "s3cret>>>???~"  # Its base64 has characters that a subprotocol may not.
    with playground(create_repl_app(token=token)) as page:
        submit(page, "6 * 7")
        page.click("#token-cancel")
        expect(page.locator("#problem")).to_contain_text("without its token")
        page.click("#run")
        page.fill("#token", "wrong")
        page.press("#token", "Enter")
        expect(page.locator("#token-note")).to_have_text("That token was refused.")
        page.fill("#token", token)
        page.press("#token", "Enter")
        expect(page.locator(".stdout")).to_have_text("42")
        stored = "[localStorage.length, sessionStorage.length, document.cookie, location.search + location.hash]"
        assert page.evaluate(stored) == [0, 0, "", ""]
        assert page.input_value("#token") == ""


def test_a_stuck_cell_a_full_server_and_a_lost_session_are_clear():
    with open_page() as page:
        with serving(create_repl_app(max_sessions=2)) as url:
            page.goto(f"{url}/web")
            address = url.replace("http", "ws") + "/ws"
            with connect(address, proxy=None) as first, connect(address, proxy=None) as second:
                for socket in (first, second):
                    socket.send('{"type": "state"}')
                    socket.recv()  # Any reply shows that it holds a session.
                submit(page, "import time; time.sleep(600)")
                expect(page.locator("#problem")).to_contain_text("--max-sessions")
            page.click("#run")  # The cell is still in the box.
            expect(page.locator("#status")).to_have_text("Running…")
            page.click("#start")
            expect(page.locator("#status")).to_have_text("Step 0 of 30")
            assert run(page, "1 + 1") == "2\n"
        expect(page.locator("#problem")).to_contain_text("its variables are gone")
        expect(page.locator("#run")).to_be_disabled()


def test_an_outage_is_shown_with_the_answer():
    def down(prompt):
        raise ConnectionError("down")

    with playground(create_repl_app(llm_query_fn=down)) as page:
        run(page, "llm_query('x'); FINAL(1)")
        expect(page.locator(".ending")).to_contain_text("the reward does not count: ConnectionError: down")


def test_a_lost_sandbox_is_explained():
    with playground(create_repl_app()) as page:
        run(page, "import os; os.kill(0, 9)")
        expect(page.locator(".ending")).to_contain_text("no answer (sandbox_lost)The code ended or froze its own")
