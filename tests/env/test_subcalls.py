"""Sub-calls and tools, as an environment's cells make them."""

import asyncio
import threading

import pytest

from rlmenv import ClientLimits, LocalREPLEnv, Reply
from tests.support.scripts import repl


def output(env, code, **reset):
    env.reset(context="abc", **reset)
    result = env.execute(code).observation.result
    assert result.success, result.stderr
    return result.stdout.strip()


def test_with_no_model_a_helper_names_the_fix(make_env):
    env = make_env()
    env.reset()
    assert "llm_query_fn=" in env.execute("llm_query('x')").observation.result.exception


def test_each_callback_gets_its_kind_of_call(make_env):
    env = make_env(
        llm_query_fn=lambda prompt, model=None: f"q{prompt}{model}",
        llm_batch_fn=lambda prompts: [f"b{prompt}" for prompt in prompts],
        subcall_fn=lambda prompt, model, context=None: f"r{prompt}{model}{context}",
        subcall_batch_fn=lambda prompts: [f"s{prompt}" for prompt in prompts],
        client_limits=ClientLimits(models=("m",)),
    )
    code = "print(llm_query('1', 'm'), *llm_batch(['2']), rlm_query('3', context=[4]), *rlm_query_batched(['5']))"
    assert output(env, code) == "q1m b2 r3None[4] s5"


def test_one_callback_stands_in_for_the_others(make_env):
    code = "print(llm_query('a'), llm_query_batched(['b', 'c']), repr(rlm_query('d', context='e')), llm_batch([]))"
    for callback in ({"llm_query_fn": str.upper}, {"llm_batch_fn": lambda prompts: [p.upper() for p in prompts]}):
        assert output(make_env(**callback), code) == "A ['B', 'C'] 'D\\n\\nE' []"


def test_a_callback_that_raises_type_error_is_called_once(make_env):
    calls = []

    def broken(prompt, model=None):
        calls.append(prompt)
        raise TypeError("a bug inside")

    env = make_env(llm_query_fn=broken)
    env.reset()
    result = env.execute("r = llm_query('x'); print(type(r).__name__, isinstance(r, str), r)").observation.result
    assert result.stdout == "SubcallError True Error: TypeError: a bug inside\n"
    assert "1 of 1 sub-calls failed" in result.stderr and calls == ["x"]


def test_a_batch_of_the_wrong_length_fails_every_prompt(make_env):
    env = make_env(llm_batch_fn=lambda prompts: ["only one"])
    assert output(env, "print([r[:29] for r in llm_batch(['a', 'b'])])") == str(["Error: llm_batch_fn returned "] * 2)


@pytest.mark.parametrize("callback", [{"llm_query_fn": str}, {"llm_batch_fn": list}])
def test_max_llm_calls_is_per_episode(make_env, callback):
    env = make_env(max_llm_calls=2, **callback)
    for _ in range(2):
        assert output(env, "print([r[:20] for r in llm_batch(list('abc'))])") == "['a', 'b', 'Error: max_llm_calls']"


def test_a_fork_goes_on_from_the_calls_already_spent(make_env):
    env = make_env(max_llm_calls=2, llm_query_fn=str)
    output(env, "llm_query('a')")
    with env.fork() as branch:
        for side in (env, branch):
            stdout = side.execute("print([r[:5] for r in llm_batch(['b', 'c'])])").observation.result.stdout
            assert stdout == "['b', 'Error']\n"


def test_a_loop_of_refused_calls_is_stopped(make_env):
    env = make_env(max_llm_calls=0, llm_query_fn=str)
    env.reset()
    result = env.execute("while True: llm_batch(['x'] * 2500)").observation.result
    assert "10,000 sub-calls have failed" in result.exception


def test_waiting_for_a_subcall_is_not_step_time(make_env):
    async def slow(prompt):
        await asyncio.sleep(1.2)
        return "late"

    assert output(make_env(llm_query_fn=slow, step_timeout_s=1), "print(llm_query('x'))") == "late"


@pytest.mark.parametrize("name", ["llm_query_fn", "llm_batch_fn"])
def test_a_hung_callback_is_given_up(make_env, name):
    release = threading.Event()
    env = make_env(call_timeout_s=0.1, **{name: lambda prompt: release.wait()})
    assert "(call_timeout_s)" in output(env, "print(llm_query('x'))")
    release.set()


@pytest.mark.parametrize("fault", ["import os; os._exit(1)", "while True: pass"])
def test_a_retried_step_reuses_what_the_lost_one_paid_for(make_env, fault):
    asked = []
    env = make_env(llm_query_fn=lambda prompt: asked.append(prompt) or f"{prompt}{len(asked)}", max_batch_workers=1)
    env.reset()
    for _ in range(2):
        assert not env.execute(f"rs = llm_batch(['a', 'a', 'b'])\n{fault}", 0.5).observation.result.success
    assert env.execute("llm_batch(['a', 'a', 'b', 'a'])").observation.result.stdout == "['a1', 'a2', 'b3', 'a4']\n"
    assert env.execute("llm_query('b')").observation.result.stdout == "'b5'\n"


@pytest.mark.parametrize("call", ["llm_query(['a'])", "llm_batch('abc')", "llm_query('Sum this', 'some long text')"])
def test_a_misused_helper_raises_before_any_call(make_env, call):
    env = make_env(llm_query_fn=pytest.fail)
    env.reset()
    assert env.execute(call).observation.result.exception.startswith("TypeError")


def test_depth_takes_effect_on_each_reset(make_env):
    env = make_env(rlm_max_depth=2, sub_model=lambda messages: repl("FINAL(len(context))") if messages[1:] else "plain")
    code = "print(rlm_query('How long?', context='12345'))"
    assert [output(env, code), output(env, code, rlm_max_depth=1), output(env, code)] == ["5", "plain", "5"]


def test_tools_run_on_the_host(make_env):
    class StockError(KeyError):
        pass

    def stock(item: str, spare: int = 0) -> dict:
        """Count an item."""
        if item != "nail":
            raise StockError(item)
        return {"count": 5 + spare, "bins": {1}}

    async def double(x):
        return x * 2

    env = make_env(tools=[stock, double])
    assert "stock(item: str, spare: int = 0) -> dict: Count an item." in env.reset().observation.result.stdout
    assert output(env, "print(stock('nail', spare=1), double((1,)))") == "{'count': 6, 'bins': [1]} [1, 1]"
    code = "try:\n    stock('bolt')\nexcept KeyError as e:\n    print(repr(e))"
    assert output(env, code) == "StockError('bolt')"


def test_a_hung_tool_raises_in_the_cell(make_env):
    release = threading.Event()
    env = make_env(tools={"wait": release.wait}, call_timeout_s=0.1)
    env.reset()
    assert env.execute("wait()").observation.result.exception.startswith("TimeoutError")
    release.set()


def test_child_limits_hold_for_callbacks(make_env):
    env = make_env(subcall_batch_fn=list, max_children_per_batch=2, max_children_total=3)
    code = "print([r[:22] for _ in 'xy' for r in rlm_query_batched(list('abc'))])"
    per_batch, total = "Error: max_children_pe", "Error: max_children_to"
    assert output(env, code) == str(["a", "b", per_batch, "a", total, total])


def test_a_second_parameter_is_the_model_unless_its_default_says_otherwise(make_env):
    code = "print(llm_query('a', 'big'))"
    offer = ClientLimits(models=("big",))
    assert output(make_env(llm_query_fn=lambda p, m=None: f"{m}", client_limits=offer), code) == "big"
    assert output(make_env(llm_query_fn=lambda p, retries=3: f"{retries}", client_limits=offer), code) == "3"


def test_a_seed_reaches_the_children(make_env):
    env = make_env(sub_model=lambda messages: repl("import random; FINAL(random.random())"), rlm_max_depth=2)
    draws = [output(env, "print(rlm_query('Draw.'))", seed=seed, episode_id="e") for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize(
    "callback",
    [
        {"llm_query_fn": lambda prompt: None},
        {"llm_query_fn": lambda prompt: {"choices": []}},
        {"sub_model": lambda messages: Reply(None, 1, 1)},
        {"sub_model": lambda messages: None, "rlm_max_depth": 2},
        {"llm_batch_fn": lambda prompts: prompts[1:]},
        {"llm_batch_fn": lambda prompts: ["a", None]},
        {"llm_batch_fn": lambda prompts: None},
        {"llm_batch_fn": dict.fromkeys},
        {"subcall_fn": lambda prompt: b"bytes"},
    ],
)
def test_a_missing_reply_is_an_outage(make_env, callback):
    env = make_env(**callback)
    env.reset()
    assert env.execute("rlm_query_batched(['a', 'b'])").observation.metadata["outage_kind"] == "no_reply"


@pytest.mark.parametrize("callback", [{"llm_query_fn": lambda prompt: ""}, {"llm_batch_fn": lambda prompts: [""]}])
def test_asking_for_an_empty_reply_is_no_way_out(make_env, callback):
    env = make_env(**callback)
    env.reset()
    observation = env.execute("llm_batch(['Say nothing.'])").observation
    assert observation.result.stdout == "['']\n" and "outage" not in observation.metadata


@pytest.mark.parametrize(
    ("function", "is_outage"),
    [
        (lambda prompt, model: {"big": "ok"}.get(model), False),
        (lambda prompt, model: {"big": str}.get(model).upper(prompt), False),
        (lambda prompt: None, True),
        (lambda prompt, model: next(iter(())) if prompt == "b" else "ok", True),
    ],
    ids=["none", "any exception", "the name is ignored", "the name has worked"],
)
def test_a_made_up_name_is_the_cells_doing(function, is_outage):
    with LocalREPLEnv(llm_query_fn=function) as env:
        env.reset()
        observation = env.execute("llm_query('a', model='x'); llm_query('b', model='x')").observation
    assert "sub-calls failed" in observation.result.stderr and ("outage" in observation.metadata) == is_outage


def test_a_name_that_the_operator_offers_is_not_made_up(make_env):
    env = make_env(llm_query_fn=lambda prompt, model: None, client_limits=ClientLimits(models=("big",)))
    env.reset()
    assert env.execute("llm_query('a', model='big')").observation.metadata["outage_kind"] == "no_reply"


@pytest.mark.parametrize("depth", [1, 2])
def test_no_request_that_a_cell_can_write_is_an_outage(make_env, depth):
    env = make_env(sub_model=lambda messages: repl("FINAL('1e999')") if messages[1:] else "1e999", rlm_max_depth=depth)
    env.reset()
    for call in [
        r"rlm_query('\udcff\0', context={'\udcff': float('nan')})",
        "rlm_query('')",
        "x = []\nfor _ in range(900): x = [x]\nrlm_query('a', context=x)",
        "rlm_query('a', context=10 ** 4000)",
        "rlm_query('a', output_type={'type': 'string', 'minimum': 10 ** 400})",
        "rlm_query('a', output_type={'const': {'$ref': '#/nowhere'}})",
        "rlm_query('a', output_type={'minimum': 1, 'default': {'$ref': '#/minimum/x'}})",
        "rlm_query('a', output_type={'enum': [1], 'default': {'$ref': '#/enum/x'}})",
        "rlm_query('a', output_type={'$schema': 'http://json-schema.org/draft-04/schema#', '$id': 5})",
        r"llm_query('a', model='\0')",
    ]:
        assert "outage" not in env.execute(call).observation.metadata, call
