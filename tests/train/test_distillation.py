import json

import pytest
import typer
from typer.testing import CliRunner

from rlmenv import ConfigError, InputError, LocalRLMRunner
from rlmenv.cli.export import export
from rlmenv.train import Exported, export_traces
from rlmenv.train.distillation import read_chats
from tests.support.scripts import Script, repl, task_of


def teacher(messages):
    if task_of(messages) == "Measure.":
        return repl("FINAL(len(context))")
    if task_of(messages) == "Stall.":
        return "Hmm."
    first = "n = rlm_query('Measure.', context=context)\nrlm_query('Stall.', context='x')\nprint(llm_query('Hi'))"
    return repl(first if len(messages) == 2 else "FINAL(n)")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    (folder / "results.jsonl").write_text('{"task_id": "a"}\n')
    runner = LocalRLMRunner(lambda messages: teacher(messages) if messages[1:] else "Hello", max_iterations=2)
    runs = {
        name: runner.run("abcde", "How long?", expected_answer=expected, trace=folder / f"{name}.jsonl")
        for name, expected in (("right", 5), ("wrong", 6), ("unscored", None))
    }
    return folder, runs


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_rewarded_run_is_exported_with_its_children_that_answered(recorded, tmp_path):
    folder, runs = recorded
    counts = export_traces(folder, tmp_path / "data.jsonl")
    assert counts == Exported(traces=3, kept=1, unscored=1, conversations=2, children=1)
    root, child = rows_of(tmp_path / "data.jsonl")
    assert root["messages"] == runs["right"].messages == read_chats(tmp_path / "data.jsonl")[0]
    assert (task_of(child["messages"]), child["depth"], child["reward"]) == ("Measure.", 1, 1.0)


@pytest.mark.parametrize(("min_reward", "rewards"), [(0.0, [1.0, 0.0]), (None, [1.0, None, 0.0])])
def test_the_filter_can_be_lowered(recorded, tmp_path, min_reward, rewards):
    export_traces([recorded[0], recorded[0]], tmp_path / "data.jsonl", min_reward=min_reward, children=False)
    assert [row["reward"] for row in rows_of(tmp_path / "data.jsonl")] == rewards


def test_a_conversation_ends_before_its_first_wrong_answer(tmp_path):
    with LocalRLMRunner(Script(repl("FINAL(1)"))).conversation("text", trace=tmp_path / "chat.jsonl") as chat:
        results = [chat.ask("Well?", expected_answer=expected) for expected in (1, 1, 2, 1)]
    export_traces(tmp_path / "chat.jsonl", tmp_path / "data.jsonl")
    assert read_chats(tmp_path / "data.jsonl") == [results[1].messages]


def test_a_compacted_run_gives_the_prompts_that_the_model_saw(tmp_path):
    model = Script(*[repl(f"print('{n}' * 3000)") for n in range(5)], repl("FINAL(1)"))

    def chat(messages):
        is_turn = "[Left:" in messages[-1]["content"][-200:]
        return model(messages) if is_turn else "A summary."

    result = LocalRLMRunner(chat, context_window=4000).run("t", "Well?", expected_answer=1, trace=tmp_path / "t.jsonl")
    export_traces(result.trace_path, tmp_path / "data.jsonl")
    chats = read_chats(tmp_path / "data.jsonl")
    assert len(chats) > 1 and all(chat[:-1] in model.turns for chat in chats)
    assert all(any(chat[: len(turn)] == turn for chat in chats) for turn in model.turns)


def test_nothing_is_overwritten_or_half_written(recorded, tmp_path):
    (old := tmp_path / "old.jsonl").write_text("precious")
    with pytest.raises(ConfigError, match="exists already"):
        export_traces(recorded[0], old)
    with pytest.raises(InputError, match="not an rlmenv trace"):
        export_traces([recorded[0], old], tmp_path / "new.jsonl")
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "precious"


def test_the_command_reports_and_fails_when_nothing_qualifies(recorded, tmp_path):
    app = typer.Typer()
    app.command()(export)
    arguments = [str(recorded[0]), "--out", str(tmp_path / "data.jsonl")]
    none = CliRunner().invoke(app, [*arguments, "--min-reward", "2"])
    assert none.exit_code == 1 and "--any-reward" in none.stderr and not list(tmp_path.iterdir())
    assert json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)["conversations"] == 2


@pytest.mark.parametrize("line", ["{", "[]", '{"messages": [1]}', '{"messages": [{"role": "user", "content": "x"}]}'])
def test_a_bad_line_is_named(tmp_path, line):
    good = json.dumps({"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]})
    (tmp_path / "data.jsonl").write_text(f"\ufeff{good}\r\n\r\n{line}\r\n")
    with pytest.raises(InputError, match="Line 3 "):
        read_chats(tmp_path / "data.jsonl")
