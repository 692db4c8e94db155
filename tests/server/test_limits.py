"""What a client may ask for, and whose key pays."""

import json

import pytest

from rlmenv import ConfigError, REPLEnv, load_model
from tests.server.support import agent_at, http
from tests.support.model_server import ModelServer
from tests.support.scripts import repl


@pytest.fixture
def models(monkeypatch):
    """One loopback endpoint stands for every provider. Its replies say which model and key were used."""

    def reply(request):
        used = f"{request.model} {request.headers['authorization'].split()[-1]}"
        return repl("FINAL('child: ' + llm_query('x', model=context or None))") if request.messages[1:] else used

    with ModelServer(reply) as server:
        for name in ("RLMENV_HF_BASE_URL", "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"):
            monkeypatch.setenv(name, server.base_url)
        for name in ("HF_TOKEN", "OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
            monkeypatch.setenv(name, "operators-key")
        monkeypatch.delenv("LLM_MODEL", raising=False)
        yield server


def printed(env, expression):
    return env.execute(f"print({expression})").observation.result.stdout.strip()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rlm_max_depth": 2}, "limit of 1.*REPL_RLM_MAX_DEPTH"),
        ({"max_iterations": 6}, "limit of 5.*--max-iterations"),
        ({"rlm_max_iterations": 6}, "limit of 5"),
        *(({name: 10**6}, f"no argument '{name}'") for name in ("max_llm_calls", "step_timeout_s", "memory_limit_mb")),
        *(({name: "x"}, f"no argument '{name}'") for name in ("base_url", "isolation", "client_limits", "rubric")),
        ({"expected_anwser": "1"}, "Did you mean 'expected_answer'"),
        ({"output_type": {"type": "string", "pattern": "(a+)+$"}}, "cannot use the JSON Schema keyword 'pattern'"),
        ({"output_type": {"$ref": "other.json"}}, "cannot use"),
    ],
    ids=str,
)
def test_a_reset_cannot_raise_a_limit(serve, arguments, message):
    with REPLEnv(serve(max_iterations=5)).sync() as env:
        env.reset("kept", max_iterations=5, rlm_max_depth=1)
        with pytest.raises(ConfigError, match=message):
            env.reset(**arguments)
        assert printed(env, "context") == "kept"


def test_steps_are_the_clients_choice_unless_the_operator_set_them(repl_url):
    with REPLEnv(repl_url).sync() as env:
        assert env.reset(max_iterations=50).observation.max_iterations == 50


def test_a_steps_timeout_is_capped(serve):
    with REPLEnv(serve(step_timeout_s=0.2)).sync() as env:
        env.reset()
        assert "0.2 s" in env.execute("while True: pass", timeout_s=1000).observation.result.exception


def test_the_operators_key_buys_only_the_models_on_offer(serve, models):
    url = serve(sub_model=load_model("openai:chosen"), allowed_models=["also"], rlm_max_depth=2)
    with REPLEnv(url).sync() as env:
        for name in ("dear", "openai:dear", "anthropic:dear", "hf:org/dear", "local:/tmp"):
            for token in (None, " "):
                with pytest.raises(ConfigError, match="does not offer"):
                    env.reset(llm_model=name, hf_token=token)
        env.reset()
        assert printed(env, "llm_query('x'), llm_query('x', 'also')") == "chosen operators-key also operators-key"
        for call in ("llm_query('x', 'dear')", "llm_batch(['x'], 'dear')[0]", "rlm_query('x', 'dear')"):
            assert "does not offer the model 'dear'" in printed(env, call)
        assert printed(env, "rlm_query('x', 'also', context='dear')").startswith("child: Error: This server does not")
        env.reset(llm_model="also")
        assert printed(env, "llm_query('x')") == "also operators-key"
    assert {request.model for request in models.requests} == {"chosen", "also"}


def test_an_agents_cell_is_held_to_the_same_models(serve, models):
    run = agent_at(serve(sub_model=load_model("openai:chosen")))
    reply = run("print(llm_query('x'), llm_query('x', 'dear'))")
    assert "chosen operators-key Error: This server does not offer" in reply


def test_a_server_with_no_model_never_spends_a_key_from_its_environment(serve, models):
    with REPLEnv(serve()).sync() as env, pytest.raises(ConfigError, match="your own hf_token"):
        env.reset(llm_model="org/model")
    assert models.requests == []


def test_a_clients_token_is_kept_while_depth_and_model_change(serve, models, monkeypatch):
    monkeypatch.setenv("LLM_MODEL", "openai:chosen")
    with REPLEnv(serve(sub_model=load_model("openai:chosen"), rlm_max_depth=2)).sync() as env:
        env.reset(hf_token="clients-key", rlm_max_depth=1)
        assert printed(env, "rlm_query('x')") == "Qwen/Qwen3.5-9B clients-key"
        env.reset(llm_model="org/other")
        assert printed(env, "rlm_query('x', context='')") == "child: org/other clients-key"
        assert printed(env, "llm_query('x', 'openai:any')") == "openai:any clients-key"
        for name in ("openai:dear", "local:/tmp", "hf:local:/tmp", " anthropic:dear"):
            with pytest.raises(ConfigError, match="on Inference Providers"):
                env.reset(llm_model=name)
        assert "clients-key" not in repr(env.state())
    assert not any("operators-key" in json.dumps(request.headers) for request in models.requests + models.listings)


@pytest.mark.parametrize("token", ["hf_secret\x00", ["hf_secret"]])
def test_a_bad_token_is_not_echoed(repl_url, models, caplog, token):
    response = http("POST", f"{repl_url}/reset", json={"hf_token": token})
    assert (response.status_code, "hf_secret" in response.text + caplog.text) == (422, False)
