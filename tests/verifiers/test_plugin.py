"""The verifiers plugin, under verifiers' own evaluator and server, with the real sandbox and a scripted model.

verifiers cannot share the main environment, so `make test-versions` runs this folder in one of its own.
"""

import asyncio
import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import verifiers.v1 as vf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from verifiers.v1.cli.eval.runner import run_eval
from verifiers.v1.configs.cli.eval import EvalConfig
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.runtimes import subprocess as subprocess_runtime
from verifiers.v1.serve import EnvClient, EnvServer
from verifiers.v1.utils.loaders import resolve_env_config
from verifiers.v1.utils.trace_store import read_episodes

from rlmenv.errors import ConfigError
from rlmenv.eval import evaluate_async
from rlmenv.rlm.prompts import RLM_SYSTEM_PROMPT_BARE
from rlmenv.rubrics.loading import load_rubric
from rlmenv.tasks import load_tasks
from tests.support.command import clean_environment
from tests.support.model_server import ModelServer, Response
from tests.support.scripts import is_subcall, repl, task_of
from tests.test_docs import ROOT, read_blocks

PLUGIN = "rlmenv-verifiers"
ANSWER = "OSLO"
CONTEXT = "filler " * 5000 + "the city is oslo " + "filler " * 5000
FIND = "context.split('the city is ')[1].split()[0].upper()"
TOO_LONG = Response("This model's maximum context length is 4096 tokens.", status=400)
DOWN = Response("The engine is down.", status=503)

# The replies to each task, turn by turn. The last one repeats.
TURNS = {
    "right": [repl(f"FINAL({FIND})")],
    "wrong": [repl("FINAL('Bergen')")],
    "tree": [
        repl("print(llm_query_batched(['one', 'two']), rlm_query('child', context='north'))"),
        repl(f"FINAL({FIND})"),
    ],
    "child": [repl("word = llm_query(context)"), repl("FINAL(word)")],
    "endless": [repl("print(1)")],
    "overflow": [repl("print(1)"), TOO_LONG],
    "long-subcall": [repl("print(llm_query('too long'))"), repl(f"FINAL({FIND})")],
    "root-outage": [repl("print(1)"), DOWN],
    "subcall-outage": [repl(f"llm_query('down')\nFINAL({FIND})")],
    "silent-subcall": [repl(f"assert llm_query('say nothing') == ''\nFINAL({FIND})")],
    "whole-context": [repl(f"llm_query(context)\nFINAL({FIND})")],
}
SUBCALLS = {"too long": TOO_LONG, "down": DOWN, "say nothing": ""}


def reply_to(messages):
    if is_subcall(messages):
        return SUBCALLS.get(messages[0]["content"], f"echo:{messages[0]['content']}")
    turns = TURNS[task_of(messages)]
    return turns[min(sum(message["role"] == "assistant" for message in messages), len(turns) - 1)]


def scripted_server():
    return ModelServer(lambda request: reply_to(request.messages))


def write_tasks(folder, *names):
    rows = [{"id": name, "task_prompt": name, "expected_answer": ANSWER, "context": CONTEXT} for name in names]
    path = folder / "tasks.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def sampled(branch):
    return [node.message.content for node in branch.nodes if node.sampled]


@pytest.fixture(autouse=True)
def _nothing_left_in_home(tmp_path, monkeypatch):
    monkeypatch.setattr(subprocess_runtime, "CACHE_DIR", tmp_path / "cache")


@pytest.fixture
def server():
    with scripted_server() as running:
        yield running


@pytest.fixture
def evaluate(server, tmp_path, monkeypatch):
    """Run verifiers' evaluator in this process on one task, and give its trace."""
    monkeypatch.setenv("VF_RUN_ID", "test")

    async def run(source, taskset=None, **agent):
        config = EvalConfig(
            env={"taskset": {"id": PLUGIN, "source": source, **(taskset or {})}, "agent": agent},
            model="policy",
            client={"type": "eval", "base_url": server.base_url, "api_key_var": "NO_KEY"},
            push=False,
            rich=None,
            output_dir=tmp_path / "outputs",
        )
        [episode] = await run_eval(config)
        [trace] = episode.traces
        return trace

    return run


@pytest.fixture(scope="module")
def command_run(tmp_path_factory):
    """The traces that one `vf-eval` command stored, by task, and the requests that the model got."""
    folder = tmp_path_factory.mktemp("command")
    names = ["right", "wrong", "tree", "endless", "overflow", "long-subcall", "root-outage", "subcall-outage"]
    source = write_tasks(folder, *names)
    with scripted_server() as server:
        command = [Path(sys.executable).with_name("vf-eval"), PLUGIN, "--no-push", "--no-rich", "--run.name", "run"]
        command += ["--model", "policy", "--client.base-url", server.base_url, "--client.api-key-var", "NO_KEY"]
        command += ["--env.taskset.source", source, "--env.agent.harness.max-iterations", "3"]
        command += ["--env.agent.harness.options", '{"result_truncation_limit": 500}']
        command += ["--sampling.max-tokens", "300", "--sampling.temperature", "0.7"]
        environment = clean_environment(HOME=str(folder))
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    episodes = read_episodes(folder / "outputs" / "run", vf.WireTrace)
    return {episode.task.data.id: episode.traces[0] for episode in episodes}, server.requests


@pytest.mark.parametrize(
    ("task", "reward", "stop_reason"),
    [
        ("right", 1.0, "final"),
        ("wrong", 0.0, "final"),
        ("long-subcall", 1.0, "final"),
        ("endless", -0.1, "max_iterations"),
        ("overflow", -0.1, "context_window"),
    ],
)
async def test_what_the_policy_does_is_scored_as_rlmenv_scores_it(
    command_run, server, tmp_path, task, reward, stop_reason
):
    trace = command_run[0][task]
    assert trace.ok and not trace.errors
    assert (trace.reward, trace.info["rlmenv"]["stop_reason"]) == (reward, stop_reason)

    out = tmp_path / "out"
    await evaluate_async(write_tasks(tmp_path, task), "policy", base_url=server.base_url, max_iterations=3, out=out)
    ours = json.loads((out / "results.jsonl").read_text())
    assert (trace.reward, trace.metrics) == (ours["reward"], ours["scores"])


@pytest.mark.parametrize("task", ["root-outage", "subcall-outage"])
def test_an_outage_is_an_error_with_no_reward(command_run, task):
    trace = command_run[0][task]
    assert not trace.ok and trace.rewards == {}
    assert (trace.last_error.type, trace.last_error.status_code) == ("ProviderError", 503)


def test_the_root_the_child_and_each_subcall_are_branches(command_run):
    trace = command_run[0]["tree"]
    expected = [TURNS["tree"], TURNS["child"], ["echo:one"], ["echo:two"], ["echo:north"]]
    assert sorted(map(sampled, trace.branches)) == sorted(expected)
    assert (trace.reward, trace.last_reply) == (1.0, ANSWER)


def test_neither_the_answer_nor_the_context_travels(command_run):
    traces, requests = command_run
    for text in (traces["wrong"].model_dump_json(), *(json.dumps(request.body) for request in requests)):
        assert ANSWER not in text and "the city is oslo" not in text


def test_verifiers_sampling_settings_reach_every_call(command_run):
    settings = {(request.model, request.body["max_tokens"], request.body["temperature"]) for request in command_run[1]}
    assert settings == {("policy", 300, 0.7)}


def test_the_command_line_takes_further_options_as_json(command_run):
    assert command_run[0]["right"].agent.config.harness.options == {"result_truncation_limit": 500}


async def test_a_family_with_settings(evaluate, server):
    source = "needle?split=train&size=20KB&count=1"
    [task] = load_tasks(source)
    server.replies = repl(f"FINAL({task.expected_answer!r} if {task.expected_answer!r} in context else 'missing')")
    trace = await evaluate(source)
    assert (trace.task.data.id, trace.task.data.prompt, trace.reward) == (task.id, task.task_prompt, 1.0)


async def test_the_users_rubric_gives_the_reward_and_the_metrics(evaluate, server, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "from rlmenv.rubrics import CustomMetricRubric, REPLRubric\n"
        "rubric = REPLRubric(outcome=CustomMetricRubric(lambda expected, given: len(expected) / 16))\n"
    )
    source, spec = write_tasks(tmp_path, "wrong"), f"{tmp_path / 'rewards.py'}:rubric"
    trace = await evaluate(source, harness={"rubric": spec})
    await evaluate_async(source, "policy", base_url=server.base_url, rubric=load_rubric(spec), out=tmp_path / "out")
    ours = json.loads((tmp_path / "out" / "results.jsonl").read_text())
    assert trace.reward == trace.metrics["outcome"] == ours["reward"] == 0.25


async def test_a_broken_rubric_is_an_error(evaluate, tmp_path):
    (tmp_path / "broken.py").write_text("def reward(action, observation):\n    raise OSError('No disk.')\n")
    trace = await evaluate(write_tasks(tmp_path, "right"), harness={"rubric": f"{tmp_path / 'broken.py'}:reward"})
    assert not trace.ok and trace.rewards == {}
    assert trace.last_error.type == "HarnessError" and "No disk." in trace.last_error.message


async def test_max_depth_turns_a_child_into_a_plain_call(evaluate, tmp_path):
    trace = await evaluate(write_tasks(tmp_path, "tree"), harness={"max_depth": 1})
    assert sorted(len(sampled(branch)) for branch in trace.branches) == [1, 1, 1, 2]


async def test_max_llm_calls_bounds_the_tree(evaluate, server, tmp_path):
    trace = await evaluate(write_tasks(tmp_path, "endless"), harness={"max_llm_calls": 2})
    assert (trace.ok, trace.info["rlmenv"]["stop_reason"], len(server.requests)) == (True, "budget", 2)


async def test_context_window_keeps_a_long_subcall_from_being_sent(evaluate, server, tmp_path):
    server.replies = repl("FINAL(llm_query(context))")
    trace = await evaluate(write_tasks(tmp_path, "right"), harness={"context_window": 8000, "max_iterations": 1})
    assert trace.ok and not any(is_subcall(request.messages) for request in server.requests)


async def test_the_briefing_and_the_system_prompt(evaluate, server, tmp_path):
    source, prompt = write_tasks(tmp_path, "right"), tmp_path / "prompt.txt"
    prompt.write_text("Answer with code.")
    server.replies = TURNS["right"]
    await evaluate(source, harness={"briefing": "bare"})
    await evaluate(source, {"system_prompt": prompt})
    prompts = [request.messages[0]["content"] for request in server.requests]
    assert prompts == [RLM_SYSTEM_PROMPT_BARE, "Answer with code."]


async def test_verifiers_own_limit_on_turns_is_scored(evaluate, tmp_path):
    trace = await evaluate(write_tasks(tmp_path, "endless"), max_turns=2)
    assert (trace.ok, trace.stop_condition, trace.reward) == (True, "max_turns", -0.1)


async def test_a_model_that_stalls_until_timeout_s_is_an_error(evaluate, server, tmp_path):
    server.delay_s = 100
    trace = await evaluate(write_tasks(tmp_path, "right"), harness={"timeout_s": 0.5})
    assert not trace.ok and trace.rewards == {}
    assert "timeout after 0.5 s" in trace.last_error.message


async def test_verifiers_own_deadline_is_an_error_and_not_a_zero(evaluate, server, tmp_path):
    server.delay_s = 100
    trace = await evaluate(write_tasks(tmp_path, "right"), timeout={"rollout": 0.5})
    assert not trace.ok and not any(trace.rewards.values())
    assert "timeout_s" in trace.last_error.message


async def test_a_task_file_that_cells_could_read_is_refused(evaluate, server, tmp_path):
    trace = await evaluate(write_tasks(tmp_path, "right"), harness={"options": {"readable_paths": [str(tmp_path)]}})
    assert not trace.ok and "would let cells read the answers" in trace.last_error.message
    assert not server.requests


async def test_a_bad_option_stops_the_evaluation_before_it_starts(evaluate, tmp_path):
    with pytest.raises(ConfigError, match="max_iterations must be"):
        await evaluate(write_tasks(tmp_path, "right"), harness={"max_iterations": 0})


def test_the_documented_prime_rl_source_is_valid_for_verifiers():
    blocks = read_blocks((ROOT / "docs" / "reference" / "verifiers.md").read_text())
    [config] = [tomllib.loads(block.code) for block in blocks if block.language == "toml"]
    [source] = config["orchestrator"]["train"]["source"]
    env = vf.load_environment(resolve_env_config(source["env"]))
    assert "-train-" in next(iter(env.taskset)).data.id
    assert (env.config.agent.harness.id, env.config.agent.runtime.type) == (PLUGIN, "subprocess")


def byte_tokenizer(folder):
    """Save a tokenizer with one token for each byte, and a ChatML template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|im_end|>")
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.fixture
def tokenizer(tmp_path):
    return byte_tokenizer(tmp_path / "tokenizer")


@pytest.fixture
def train_on(server, tokenizer, tmp_path):
    """Play a task as prime-rl does: send its data to an `EnvServer`, whose client talks to vLLM in token ids."""

    def generate(request):
        turns = re.findall(r"<\|im_start\|>(\w+)\n(.*?)<\|im_end\|>", tokenizer.decode(request.body["token_ids"]), re.S)
        ids = tokenizer.encode(reply_to([{"role": role, "content": text} for role, text in turns]) + "<|im_end|>")
        logprobs = {"content": [{"token": f"token_id:{id}", "logprob": -0.5} for id in ids]}
        return Response(body={"choices": [{"token_ids": ids, "logprobs": logprobs, "finish_reason": "stop"}]})

    server.replies, server.models = generate, [{"id": "policy", "max_model_len": 30_000}]
    engine = TrainClientConfig(
        base_url=server.base_url,
        api_key_var="NO_KEY",
        renderer={"name": "default"},
        renderer_model_name=str(tmp_path / "tokenizer"),
    )

    async def play(name):
        config = resolve_env_config({"taskset": {"id": PLUGIN, "source": write_tasks(tmp_path, name)}})
        [task] = vf.load_taskset(config.taskset)
        worker = EnvServer(config, "tcp://127.0.0.1:0")
        serving, client = asyncio.create_task(worker.run()), EnvClient(worker.address)
        try:
            episode = await client.run(engine, "policy", vf.SamplingConfig(), task.data.model_dump(mode="json"))
        finally:
            await client.close()
            serving.cancel()
            await asyncio.wait([serving])
        [trace] = episode.traces
        return trace

    return play


async def test_a_training_rollout_has_tokens_for_the_whole_tree(train_on, tokenizer):
    trace = await train_on("tree")
    assert (trace.errors, trace.reward) == ([], 1.0)
    trained = [
        tokenizer.decode([id for id, is_sampled in zip(node.token_ids, node.mask, strict=True) if is_sampled])
        for node in trace.nodes
        if node.sampled
    ]
    replies = [*TURNS["tree"], *TURNS["child"], "echo:one", "echo:two", "echo:north"]
    assert sorted(trained) == sorted(f"{reply}<|im_end|>" for reply in replies)
    assert [branch.trainable for branch in trace.branches] == [True] * 5


async def test_a_policy_that_stays_silent_in_a_subcall_is_scored(train_on):
    trace = await train_on("silent-subcall")
    assert (trace.errors, trace.reward) == ([], 1.0)


async def test_a_prompt_that_the_training_client_finds_too_long_is_scored(train_on):
    trace = await train_on("whole-context")
    assert (trace.errors, trace.reward) == ([], 1.0)
    assert [call.error.status_code for call in trace.calls if call.error] == [400]


async def test_a_first_prompt_that_is_too_long_is_an_error_with_no_reward(evaluate, server, tmp_path):
    server.replies = TOO_LONG
    trace = await evaluate(write_tasks(tmp_path, "right"))
    assert not trace.ok and trace.rewards == {}
