"""The playground in Chromium, against the real server."""

import gzip
import json

import pytest
from websockets.sync.client import connect

from rlmenv import ExactMatchRubric, REPLRubric, Rubric, WeightedSum, create_repl_app
from rlmenv.rubrics.score import failed
from tests.server.pages import asks_before_leaving, choose, playground, restarted, sign_in
from tests.support.browser import HOSTILE_TEXT, Blocking, expect, open_page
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


def submit(page, code):
    page.fill("#code", code)
    page.press("#code", "Shift+Enter")


def run(page, code):
    """Runs a cell, and gives what it printed."""
    step = page.locator("#cells .cell").count()
    submit(page, code)
    page.locator("#cells .cell").nth(step).locator(".chip").wait_for()
    return "".join(page.locator("#cells .cell").nth(step).locator(".stdout, .stderr").all_text_contents())


def drop(page, files):
    """A whole number in place of bytes makes a file of that size."""
    page.evaluate(DROP, [[name, data if isinstance(data, int) else list(data)] for name, data in files.items()])


def test_the_example_runs_to_a_reward_and_restarts():
    with playground(create_repl_app()) as page:
        page.click("#example")
        assert "crate 2337" in run(page, page.input_value("#code"))
        expect(page.locator("#variables dt")).to_have_text(["context", "answer", "damaged"])
        assert "ZeroDivisionError" in run(page, "1 / 0")
        expect(page.locator(".score")).to_have_text(["this step-0.05", "outcomeskipped", "process-0.05"])
        page.press("#code", "ArrowUp")
        assert page.input_value("#code") == "1 / 0"

        run(page, "FINAL(damaged[0].split()[1])")
        expect(page.locator(".ending")).to_have_text("Final answer2337Expected answer: 2337")
        expect(page.locator("#reward")).to_have_text("this step1outcome1processskipped0.95 in all, over 3 steps")
        expect(page.locator("#run")).to_be_disabled()

        page.fill("#context", "another")
        page.click("#start")  # Nothing is asked, because a finished episode stays readable.
        expect(page.locator("#status")).to_have_text("Step 0 of 30")
        assert run(page, "context, 'damaged' in globals()") == "('another', False)\n"
        page.click("text=Episode 1: 0.95 in all, over 3 steps")
        expect(page.locator("#earlier .ending")).to_be_visible()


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
    with playground(create_repl_app()) as page:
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
        choose(page, "Remove")
        page.evaluate(PASTE, "😀 line\r\n" * 40_000)
        expect(page.locator("#loaded-files")).to_have_text("Pasted text280,000 characters")
        page.set_input_files("#files", {"name": "one.txt", "mimeType": "text/plain", "buffer": files["utf-16"]})
        choose(page, "Replace")
        expect(page.locator("#loaded-files")).to_contain_text("one.txt")
        page.click("#start")
        choose(page, "Start again")
        expect(page.locator("#cells .cell")).to_have_count(0)
        assert run(page, "context") == f"{clean!r}\n"


def test_the_page_asks_for_the_token_and_stores_it_nowhere():
    token = "s3cret>>>???~"  # Its base64 has characters that a subprotocol may not.
    with playground(create_repl_app(token=token)) as page:
        choose(page, "Cancel")
        expect(page.locator("#problem")).to_contain_text("without its token")
        expect(page.locator("#code")).to_be_hidden()
        page.click("#sign-in")
        sign_in(page, "wrong")
        expect(page.locator("dialog")).to_contain_text("That token was refused.")
        sign_in(page, token)
        assert run(page, "6 * 7") == "42\n"
        expect(page.locator("#sources")).to_be_hidden()  # This server has no tasks.
        stored = "[localStorage.length, sessionStorage.length, document.cookie, location.search + location.hash]"
        assert page.evaluate(stored) == [0, 0, "", ""]
        expect(page.locator("#token")).to_have_count(0)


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
            expect(page.locator("dialog")).to_contain_text("stops the running step")
            choose(page, "Start again")
            expect(page.locator("#status")).to_have_text("Step 0 of 30")
            expect(page.locator("#earlier .cell-head")).to_have_text("Step 1stopped")
            assert run(page, "1 + 1") == "2\n"
        expect(page.locator("#problem")).to_contain_text("The session has ended")
        expect(page.locator("#run")).to_be_disabled()


def test_an_outage_is_shown_with_the_answer():
    def down(prompt):
        raise ConnectionError("down")

    with playground(create_repl_app(llm_query_fn=down)) as page:
        run(page, "llm_query('x'); FINAL(1)")
        expect(page.locator(".ending")).to_contain_text("the reward does not count: ConnectionError: down")


def test_a_missing_model_is_explained_by_its_flag():
    with playground(create_repl_app()) as page:
        assert "Start rlmenv serve with --model" in run(page, "llm_query('x')")


def test_a_lost_sandbox_is_explained():
    with playground(create_repl_app()) as page:
        run(page, "import os; os.kill(0, 9)")
        expect(page.locator(".ending")).to_contain_text("no answer (sandbox_lost)")
        expect(page.locator(".ending")).to_contain_text("The code ended or froze its own")


def test_a_served_task_is_picked_and_solved_and_its_answer_never_arrives(tmp_path):
    rows = [
        {"id": f"t{n}", "task_prompt": f"Double {n}.", "context": f"{n}", "expected_answer": f"gold{2 * n}"}
        for n in range(25)
    ]
    rows[0] |= {"id": HOSTILE_TEXT, "task_prompt": HOSTILE_TEXT, "context": HOSTILE_TEXT}
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with playground(create_repl_app(tasks=tmp_path / "tasks.jsonl", token="t")) as page:
        received, responses = [], []
        page.on("websocket", lambda socket: socket.on("framereceived", lambda frame: received.append(frame)))
        page.on("response", lambda response: responses.append(response))
        sign_in(page, "t")
        submit(page, "context")
        expect(page.locator("#problem")).to_contain_text("Pick a task first")
        page.click("#task-list button")
        for place in ("#task-list", "#chosen-task", ".task-name", ".opening >> nth=0", ".preview"):
            expect(page.locator(place)).to_contain_text(HOSTILE_TEXT)

        page.click("#next")
        page.click("text=Double 12.")
        expect(page.locator(".task-name")).to_have_text("t12")
        assert run(page, "context") == "'12'\n"
        page.click("text=Double 13.")
        choose(page, "Cancel")
        expect(page.locator("#task-list [aria-current=true]")).to_contain_text("t12")
        page.fill("#task-id", "t99")
        page.press("#task-id", "Enter")
        choose(page, "Start again")
        expect(page.locator("#problem")).to_contain_text("no task with the id 't99'")
        run(page, "FINAL('wrong')")  # The episode has outlived both.
        expect(page.locator("#reward")).to_contain_text("0 in all, over 2 steps")
        seen = [*received, *(Blocking(response).text() for response in responses), page.content()]
        assert "Double 12." in str(received) and "gold" not in str(seen)

        page.fill("#task-id", "t24")
        page.press("#task-id", "Enter")
        expect(page.locator(".task-name >> nth=-1")).to_have_text("t24")
        run(page, "FINAL('gold' + str(2 * int(context)))")
        expect(page.locator("#reward")).to_contain_text("this step1")


def test_a_large_family_is_paged_by_split_and_index():
    with playground(create_repl_app(tasks="needle?size=2KB&count=1000000")) as page:
        expect(page.locator("#split option")).to_have_text(["train", "test", "unseen"])
        page.select_option("#split", "unseen")
        expect(page.locator("#task-list")).to_contain_text("0 · needle-unseen")
        expect(page.locator("#task-list li")).to_have_count(10)
        page.fill("#first", "5000000")
        page.press("#first", "Enter")
        expect(page.locator("#task-list li")).to_have_count(1)
        expect(page.locator("#next")).to_be_disabled()
        page.click("#task-list button")
        expect(page.locator(".task-name")).to_have_text("needle-unseen-2KB-0-999999")

        run(page, "x = 1")
        page.check("#use-own")
        expect(page.locator("#changes")).to_contain_text("does not have your new context")
        submit(page, "x")
        choose(page, "Undo changes")
        expect(page.locator(".stdout")).to_have_text("1")
        expect(page.locator("#use-served")).to_be_checked()


def test_the_task_list_follows_a_restarted_server(tmp_path):
    def app_with(name):
        rows = [{"id": f"{name}{n}", "task_prompt": "Say.", "context": "c", "expected_answer": "c"} for n in range(12)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return create_repl_app(tasks=tmp_path / f"{name}.jsonl")

    with open_page() as page:
        with serving(app_with("old")) as url:
            page.goto(url)
            page.click("#next")
            page.click("#task-list >> text=old11")
            expect(page.locator("#status")).to_have_text("Step 0 of 30")
            page.fill("#code", "draft")
        with restarted(page, app_with("old")):
            page.click("#start")
            expect(page.locator("#status")).to_have_text("Step 0 of 30")
            expect(page.locator("#task-list [aria-current=true]")).to_contain_text("old11")
        with restarted(page, app_with("new")):
            page.click("#start")
            expect(page.locator("#problem")).to_contain_text("no task with the id 'old11'")
            page.click("#task-list >> text=new10")
            expect(page.locator(".task-name")).to_have_text("new10")
        with restarted(page, create_repl_app()):
            page.click("#start")
            expect(page.locator("#status")).to_have_text("Step 0 of 30")
            expect(page.locator("#sources")).to_be_hidden()
            expect(page.locator("#context")).to_be_visible()
        assert page.input_value("#code") == "draft"


@pytest.mark.parametrize("width", [1280, 400])
def test_a_long_task_is_shown_from_its_start(width):
    with playground(create_repl_app()) as page:
        page.set_viewport_size({"width": width, "height": 720})
        page.fill("#task", "rule\n" * 50)
        page.click("#start")
        expect(page.locator("#code")).to_be_focused()
        top, opening = (page.locator(place).bounding_box() for place in ("#columns", ".opening"))
        assert top["y"] <= opening["y"] < top["y"] + 50


def test_nothing_discards_work_without_asking():
    with playground(create_repl_app()) as page:
        assert not asks_before_leaving(page)
        page.fill("#context", "mine")
        assert asks_before_leaving(page)
        run(page, "x = 1")
        for risk in (
            lambda: page.press("#expected", "Enter"),
            lambda: page.click("#start"),
            lambda: page.click("#example"),
            lambda: drop(page, {"other.txt": b"other"}),
        ):
            risk()
            expect(page.locator("dialog :focus")).to_have_text("Cancel")
            page.keyboard.press("Enter")
            expect(page.locator("dialog")).to_have_count(0)
        assert page.input_value("#context") == "mine"
        assert run(page, "x, context") == "(1, 'mine')\n"


def test_a_change_after_the_first_cell_never_looks_as_if_it_applied():
    with playground(create_repl_app()) as page:
        page.click("#start")
        expect(page.locator("#status")).to_have_text("Step 0 of 30")
        page.fill("#task", "Count.")
        run(page, "x = 1")  # With no work to lose, the change is simply applied.
        expect(page.locator(".opening")).to_contain_text("Task: Count.")

        drop(page, {"abc.txt": b"abc"})
        page.fill("#expected", "3")
        expect(page.locator("#changes")).to_contain_text("does not have your new context and expected answer.")
        expect(page.locator(".changed label")).to_contain_text(["Context", "Expected answer"])
        submit(page, "FINAL(len(context))")
        choose(page, "Cancel")
        expect(page.locator("#status")).to_have_text("Step 1 of 30")
        page.click("#run")
        choose(page, "Restart with changes")
        expect(page.locator("#reward")).to_contain_text("this step1")
        expect(page.locator("#changes")).to_be_hidden()

        page.fill("#expected", "4")
        expect(page.locator(".ending")).to_contain_text("Expected answer: 3")
        page.click("#undo-changes")
        choose(page, "Undo changes")
        expect(page.locator("#expected")).to_have_value("3")
        expect(page.locator(".changed")).to_have_count(0)
        expect(page.locator("#code")).to_be_focused()


def test_tab_indents_with_undo_and_escape_lets_the_focus_leave():
    def after(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.input_value("#code")

    with playground(create_repl_app()) as page:
        page.fill("#code", "if x:")
        assert after("Enter", "Tab", "y", "Space", "Tab", "z") == "if x:\n    y   z"
        assert after("Shift+Tab", "!") == "if x:\ny   z!"
        assert after("Enter", "Tab", "Shift+Tab", "Shift+Tab") == "if x:\ny   z!\n"

        page.fill("#code", "a\n\n  b\nc")
        assert after("Control+Home", *["Shift+ArrowDown"] * 3, "Tab", "Tab") == "        a\n\n          b\nc"
        assert after("Control+z") == "    a\n\n      b\nc"
        assert after("Control+a", "Shift+Tab", "Shift+Tab") == "a\n\nb\nc"

        expect(page.locator("#keys")).to_contain_text("Esc then Tab leaves")
        assert after("Escape", "Tab") == "a\n\nb\nc"
        expect(page.locator("#run")).to_be_focused()
        after("Shift+Tab", "Escape", "Shift+Tab")
        expect(page.locator("#start")).to_be_focused()
        expect(page.locator(".cell")).to_have_count(0)


@pytest.mark.parametrize("width", [1440, 400])
def test_the_status_stays_in_view(width):
    with playground(create_repl_app()) as page:
        page.set_viewport_size({"width": width, "height": 500})
        for _ in range(2):
            run(page, "print('line\\n' * 50)")
        page.fill("#expected", "late")
        page.locator("#run").scroll_into_view_if_needed()
        assert page.evaluate("columns.scrollTop") > 500 and page.evaluate("columns.scrollWidth") <= width
        for place in ("#status", "#changes"):
            expect(page.locator(place)).to_be_in_viewport(ratio=1)
        bar, reward = (page.locator(place).bounding_box() for place in ("#changes", "aside"))
        assert bar["y"] + bar["height"] <= reward["y"]
