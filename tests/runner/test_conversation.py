"""Follow-up questions and long histories."""

import itertools

import pytest

from rlmenv import AccountLimitError, ContextWindowError, EpisodeError, LocalRLMRunner, replay_trace
from rlmenv.trace.reader import read_trace
from tests.support.scripts import Script, repl


@pytest.mark.parametrize("ending", ["FINAL(n)", "answer.update(content=n, ready=True)", "print(f'FINAL({n})')"])
def test_variables_and_history_stay_but_the_last_answer_does_not(ending):
    script = Script(repl(f"n = 5\n{ending}"), repl("print(n, answer)"), repl("FINAL(n + 1)"))
    with LocalRLMRunner(script).conversation("abc") as conversation:
        first, second = conversation.ask("First?", expected_answer="5"), conversation.ask("Second?")
    assert (first.final_answer, first.reward, second.final_answer, second.reward) == ("5", 1.0, "6", None)
    assert (second.iterations, second.usage.calls) == (2, 2)
    assert second.messages[: len(first.messages)] == first.messages
    assert "5 {'content': '', 'ready': False}" in script.heard(2)
    with pytest.raises(EpisodeError, match="closed"):
        conversation.ask("Third?")


def test_a_question_after_a_time_out_finds_its_variables():
    script = Script(repl("n = 5"), repl("while True: pass"), repl("FINAL(n)"))
    with LocalRLMRunner(script).conversation("") as conversation:
        assert conversation.ask("First?", timeout_s=1.5).stop_reason == "timeout"
        result = conversation.ask("Second?", output_type=int)
    assert result.output == 5
    assert all(a["role"] != b["role"] for a, b in itertools.pairwise(result.messages))


def test_a_fork_has_the_variables_files_and_history_and_goes_its_own_way(tmp_path):
    paid, add = [], "found.append({0!r}); open('f', 'a').write({0!r}); FINAL(''.join(found) + open('f').read())".format
    script = Script(repl("found = [llm_query('Well?')]; FINAL(1)"), *(repl(add(letter)) for letter in "bcd"))
    runner = LocalRLMRunner(script, sub_model=lambda messages: paid.append(messages) or "a")
    with runner.conversation("text", trace=tmp_path / "trace.jsonl") as conversation:
        first = conversation.ask("First?")
        branch = conversation.fork()
        own = [branch.ask("In the branch?"), conversation.ask("In the trunk?")]
    with branch:  # It outlives its parent.
        own.append(branch.ask("Again?"))
    assert [result.final_answer for result in own] == ["abb", "acc", "abdbd"] and len(paid) == 1
    assert all(result.messages[: len(first.messages)] == first.messages for result in own)
    assert "branch" not in str(own[1].messages) and "trunk" not in str(own[2].messages)
    assert [each.task_prompt for each in read_trace(conversation.trace_path).questions] == ["First?", "In the trunk?"]
    with pytest.raises(EpisodeError, match="closed"):
        conversation.fork()


def test_a_conversation_forks_before_its_first_question_and_after_it_is_reopened(tmp_path):
    runner = LocalRLMRunner(Script(repl("n = 5; FINAL(n)"), repl("FINAL('n' in dir())"), repl("FINAL(n + 1)")))
    with runner.conversation("text", trace=tmp_path / "trace.jsonl") as conversation, conversation.fork() as fresh:
        conversation.ask("First?")
        assert fresh.ask("Any n?").final_answer == "False"
    with runner.reopen(tmp_path / "trace.jsonl") as reopened, reopened.fork() as branch:
        with pytest.raises(EpisodeError, match="reopen"):
            branch.resume()
        assert branch.ask("One more?").final_answer == "6"


class Talker:
    """Prints a lot for 12 turns, then reads its first output back from the REPL. Its window is 3,000 tokens."""

    def __init__(self, refusal=ContextWindowError):
        self.refusal = refusal
        self.turns = 0
        self.prompts = []

    def __call__(self, messages):
        if sum(len(message["content"]) for message in messages) > 12_000:
            raise self.refusal("Too long.")
        self.prompts.append(messages)
        if "Write brief notes" in messages[-1]["content"]:
            return "MY NOTES"
        self.turns += 1
        if self.turns <= 12:
            return repl(f"print('page-' + '{self.turns}', 'x' * 1500)")
        return repl("FINAL(next(m['content'] for m in chat_history if 'xxx' in m['content']).split()[1])")


@pytest.mark.parametrize(
    ("window", "refusal"), [(3000, ContextWindowError), (None, ContextWindowError), (None, AccountLimitError)]
)
def test_a_long_history_is_compacted_and_stays_readable(window, refusal):
    talker = Talker(refusal)
    result = LocalRLMRunner(talker, context_window=window).run("", "The long task")
    assert (result.final_answer, len(result.messages)) == ("page-1", 1 + 2 * 13)
    last = talker.prompts[-1]
    assert (
        last[0] == talker.prompts[0][0] and "The long task" in last[1]["content"] and "MY NOTES" in last[1]["content"]
    )
    assert all(a["role"] != b["role"] for prompt in talker.prompts for a, b in itertools.pairwise(prompt))


def test_a_window_too_small_for_the_first_prompt_is_a_result():
    result = LocalRLMRunner(pytest.fail, context_window=100).run("", "q")
    assert (result.final_answer, result.stop_reason) == (None, "context_window")


def test_a_thread_of_the_last_question_cannot_answer_the_next():
    first = "import threading\ngo = threading.Event()\n"
    first += "late = threading.Thread(target=lambda: go.wait() and FINAL('old')); late.start(); FINAL(1)"
    with LocalRLMRunner(Script(repl(first), repl("go.set(); late.join()"), "FINAL(new)")).conversation(
        ""
    ) as conversation:
        assert [conversation.ask(question).final_answer for question in ("First?", "Second?")] == ["1", "new"]


def test_a_compaction_repeats_the_question_as_it_was_first_put():
    talker = Talker()
    LocalRLMRunner(talker, context_window=3000).run("", "The long task")
    assert talker.prompts[-1][1]["content"].endswith(talker.prompts[0][1]["content"])


def test_notes_never_take_the_last_call():
    def model(messages):
        assert "Write brief notes" not in messages[-1]["content"]
        return "x" * 3000 + "\nFINAL(1)"

    with LocalRLMRunner(model, context_window=3000, max_llm_calls=1).conversation("") as conversation:
        assert [conversation.ask("Again?").final_answer for _ in range(5)] == ["1"] * 5


def test_a_variable_is_read_as_plain_data_and_reading_it_leaves_no_mark(tmp_path):
    cells = [
        "rows = [{'n': 1, 'tags': {'a'}}]\nblob = object()\nFINAL(1)",
        "import warnings\nwarnings.warn('x')\nFINAL(2)",
    ]
    with LocalRLMRunner(Script(*map(repl, cells))).conversation("", trace=tmp_path / "run.jsonl") as conversation:
        with pytest.raises(EpisodeError, match="Ask a question first"):
            conversation.get_variable("rows")
        conversation.ask("One.")
        assert conversation.get_variable("rows") == [{"n": 1, "tags": ["a"]}]
        with pytest.raises(KeyError, match="rows, blob"):
            conversation.get_variable("row")
        with pytest.raises(EpisodeError, match="cannot leave the REPL"):
            conversation.get_variable("blob")
        conversation.ask("Two.")
    assert replay_trace(tmp_path / "run.jsonl").matches


def test_a_results_repr_is_short():
    result = LocalRLMRunner(Script(repl("cite('long')\nFINAL(context)"))).run("long " * 10_000, "Repeat it.")
    assert len(repr(result)) < 250 and "stop_reason='final'" in repr(result) and "evidence=<1>" in repr(result)
