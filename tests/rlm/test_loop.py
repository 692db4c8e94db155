"""The loop at the root: turns, endings, rewards and failures."""

import asyncio
import threading

import pytest
from pydantic import BaseModel

import rlmenv
from rlmenv import LLMClient, LocalRLMRunner, StopReason
from tests.support.scripts import Script, repl


def test_the_model_sees_output_and_a_sample_but_never_the_whole_context():
    script = Script(repl("print(len(context))"), repl("FINAL(context[-3:])"))
    result = LocalRLMRunner(script).run("hidden " * 1000 + "end", "Last word?", expected_answer="end")
    assert (result.final_answer, result.reward, result.iterations, result.depth) == ("end", 1.0, 2, 0)
    assert (result.stop_reason, result.usage.calls, result.usage.cost_usd) == (StopReason.FINAL, 2, None)
    assert "Last word?" in script.heard(0) and "7003" in script.heard(1)
    assert 0 < str(result.messages).count("hidden") < 100


@pytest.mark.parametrize("context", ["hidden " * 1000, "hidden", {"a": "hidden"}, [{"hidden": 1}] * 1000])
def test_with_no_preview_the_model_sees_none_of_the_context(context):
    result = LocalRLMRunner(Script("FINAL(1)"), context_preview_length=0).run(context, "Last word?")
    assert result.final_answer == "1" and "hidden" not in str(result.messages)


def test_each_prompt_extends_the_one_before_and_says_what_is_left():
    script = Script(repl("1"), repl("llm_query('x')"), "FINAL(3)")
    LocalRLMRunner(script, max_iterations=5, max_llm_calls=10).run("abc", "q")
    first, second, third = script.turns
    assert second[:2] == first and third[:4] == second
    assert "3 turns, 7 model calls" in script.heard(2)


def test_a_mapping_is_described_by_its_keys():
    script = Script("FINAL(1)")
    LocalRLMRunner(script).run({"a.txt": "xx", "b/c.txt": "yyy"}, "q")
    assert "dict of 2 entries, 5 characters" in script.heard(0) and '"b/c.txt": "yyy"' in script.heard(0)


def test_blocks_stop_at_the_one_that_finishes():
    script = Script(repl("1 / 0") + "\n" + repl("FINAL(1)") + "\n" + repl("llm_query('never')"))
    assert (LocalRLMRunner(script).run("", "q").final_answer, script.subcalls) == ("1", [])


def test_without_an_expected_answer_there_is_no_reward():
    assert LocalRLMRunner(Script("FINAL(1)")).run("", "q").reward is None


@pytest.mark.parametrize("last", ["FINAL(1), or rather FINAL(7)", "FINAL_VAR(n)", repl("FINAL(n)")])
def test_out_of_turns_the_answer_is_forced_and_scored(last):
    script = Script(repl("n = 7"), repl("n"), last)
    result = LocalRLMRunner(script, max_iterations=2).run("", "q", expected_answer="7")
    assert (result.final_answer, result.stop_reason, result.iterations, result.reward) == ("7", "forced", 2, 1.0)
    assert "run out of REPL iterations" in script.heard(2)


def test_a_forced_reply_without_a_marker_is_no_answer():
    result = LocalRLMRunner(Script("Hmm."), max_iterations=1).run("", "q", expected_answer="7")
    assert (result.final_answer, result.stop_reason, result.reward) == (None, "max_iterations", -0.1)


def test_cells_are_bounded_by_the_multiplier():
    script = Script("\n".join([repl("llm_query('x')")] * 50), "FINAL(done)")
    result = LocalRLMRunner(script, max_iterations=3, env_max_iterations_multiplier=2).run("", "q")
    assert (len(script.subcalls), result.stop_reason, result.iterations) == (6, "forced", 1)


@pytest.mark.parametrize(("where", "reward"), [("model", None), ("subcall", None), ("cell", -0.1)])
def test_a_deadline_interrupts_a_hang(where, reward):
    release = threading.Event()
    code = "FINAL(llm_query('x'))" if where == "subcall" else "while True: pass"
    chat = (
        (lambda messages: release.wait()) if where == "model" else Script(repl(code), subcall=lambda p: release.wait())
    )
    result = LocalRLMRunner(chat).run("", "q", timeout_s=0.5, expected_answer="1")
    release.set()
    assert (result.final_answer, result.stop_reason, result.reward) == (None, "timeout", reward)


def test_an_outage_at_the_root_raises_and_is_never_a_reward():
    def down(messages):
        raise TimeoutError("the provider's own")

    with pytest.raises(TimeoutError, match="provider's own"):
        LocalRLMRunner(down).run("", "q", timeout_s=60, expected_answer="1")


def test_a_small_model_gets_the_compact_prompt():
    class Small(LLMClient):
        async def prepare(self):
            self.small = True

        async def complete(self, prompt, **kwargs):
            return "FINAL(1)"

    assert LocalRLMRunner(Small()).run("", "q").messages[0]["content"] == rlmenv.RLM_SYSTEM_PROMPT_COMPACT
    assert LocalRLMRunner(Small(), system_prompt="Mine").run("", "q").messages[0]["content"] == "Mine"


def test_a_wrong_type_is_refused_with_the_reason_and_retried():
    script = Script(repl("FINAL(['1', 2])"), repl("FINAL({2, 1})"))
    result = LocalRLMRunner(script).run("", "q", output_type=list[int], expected_answer="[1, 2]")
    assert (result.output, result.final_answer, result.reward) == ([1, 2], "[1, 2]", 1.0)
    assert '"type": "integer"' in script.heard(0) and "at 0, Input should be a valid integer" in script.heard(1)


def test_a_refused_answer_dict_does_not_stay_ready():
    class Ship(BaseModel):
        name: str

    script = Script(repl("answer.update(content={}, ready=True)"), repl("print('hm')"), 'FINAL({"name": "Rachel"})')
    assert LocalRLMRunner(script).run("", "q", output_type=Ship).output == Ship(name="Rachel")
    assert "refused" in script.heard(1) and "refused" not in script.heard(2)


def test_tools_appear_in_the_prompt_without_their_secrets():
    def price(item: str, key: str = "sk-0123456789abcdef") -> float:
        """Look up a price."""
        return 2.5

    script = Script(repl("FINAL(price('tea') * 2)"))
    assert LocalRLMRunner(script, tools=[price]).run("", "q").final_answer == "5.0"
    assert "price(item: str, key: str = ...) -> float: Look up a price." in script.turns[0][0]["content"]


def test_the_pieces_for_a_loop_of_ones_own():
    with rlmenv.LocalREPLEnv() as env:
        env.reset(context="abc")
        messages = rlmenv.build_rlm_system_prompt(rlmenv.RLM_SYSTEM_PROMPT_QWEN, rlmenv.QueryMetadata([3], 3, "str"))
        messages.append(rlmenv.build_user_prompt("How long?", 0))
        blocks = rlmenv.extract_code_blocks(repl("len(context)") + "\n" + repl("oops"))
        text = rlmenv.format_observations([env.execute(block).observation for block in blocks], blocks)
    assert [message["role"] for message in messages] == ["system", "user"]
    assert "str of 3 characters" in messages[0]["content"] and "How long?" in messages[1]["content"]
    assert "len(context)\n```\nOutput of block 1:\n3" in text and "NameError" in text


def test_a_callback_that_exits_ends_the_run_and_not_the_engine():
    def leave(prompt):
        raise SystemExit("no key")

    with pytest.raises(SystemExit, match="no key"):
        LocalRLMRunner(Script(repl("llm_query('x')"), subcall=leave)).run("", "q")
    assert LocalRLMRunner(Script("FINAL(1)")).run("", "q").final_answer == "1"


def test_a_cancellation_inside_a_tool_is_the_cells_error():
    async def fetch():
        raise asyncio.CancelledError

    script = Script(repl("fetch()"), "FINAL(1)")
    assert LocalRLMRunner(script, tools=[fetch]).run("", "q").final_answer == "1"
    assert "was cancelled" in script.heard(1)


class Point(BaseModel):
    x: int
    y: int


@pytest.mark.parametrize(
    ("output_type", "expected", "value", "reward"),
    [
        (float, 3, "3", 1.0),
        (float, 3, "3.5", 0.0),
        ({"type": "integer"}, "3", "6 / 2", 1.0),
        ({"type": "array"}, "[1,2]", "[1, 2]", 1.0),
        ({"type": "array"}, [1, 2], "[2, 1]", 0.0),
        (Point, Point(x=1, y=2), "{'y': 2, 'x': 1}", 1.0),
        (dict[str, int], {"a": 1, "b": 2}, "{'b': 2, 'a': 1}", 1.0),
        (str, 7, "'7'", 1.0),
    ],
)
def test_a_typed_answer_is_scored_as_a_value(output_type, expected, value, reward):
    runner = LocalRLMRunner(Script(repl(f"FINAL({value})")))
    assert runner.run("", "q", output_type=output_type, expected_answer=expected).reward == reward


def test_naming_a_variable_that_a_failed_cell_never_set_is_no_answer():
    script = Script(repl("error_count = 1 / 0"), "FINAL(error_count)", "FINAL(4)")
    assert LocalRLMRunner(script).run("", "q").final_answer == "4"
    assert "no variable is called 'error_count'" in script.heard(2)


@pytest.mark.parametrize(("code", "failed"), [("print('Error: a line of the log')", False), ("assert False", True)])
def test_a_small_model_is_asked_the_question_again_only_after_a_failed_cell(code, failed):
    script = Script(repl(code), "FINAL(1)")
    LocalRLMRunner(script, system_prompt=rlmenv.RLM_SYSTEM_PROMPT_COMPACT).run("", "q")
    assert ("Question: q" in script.heard(1)) is failed


def test_the_prompt_gives_the_true_defaults_of_find_passages():
    code = "import inspect\nFINAL([p.default for p in inspect.signature(find_passages).parameters.values()][1:3])"
    top_k, size = LocalRLMRunner(Script(repl(code))).run("", "q", output_type=list[int]).output
    assert f"find_passages(query, top_k={top_k}, size={size})" in rlmenv.RLM_SYSTEM_PROMPT
