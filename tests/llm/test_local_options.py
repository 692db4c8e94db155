"""The options of a request, as a local model takes them. None of this imports torch."""

import pickle
from types import SimpleNamespace

import pytest

from rlmenv import ConfigError, Price, load_model
from rlmenv.llm import local
from rlmenv.llm.generation import Cutoffs
from rlmenv.llm.local_options import LocalOptions
from rlmenv.llm.request_options import RequestOptions


@pytest.fixture(autouse=True)
def without_torch(monkeypatch):
    monkeypatch.setattr(local, "require_local_extra", lambda: None)


def test_options_reach_the_template_and_the_sampler_and_survive_pickling():
    body = {"top_k": 7, "min_p": 0.1, "seed": 3, "chat_template_kwargs": {"reasoning_effort": "high", "tone": "dry"}}
    options = {"reasoning_effort": "low", "thinking": False, "top_p": 0.9, "extra_body": body}
    client = load_model("local:owner/name", temperature=1, timeout_s=5, max_retries=2, price=(1, 2), **options)
    copy = pickle.loads(pickle.dumps(client))
    assert (copy.request_options, copy.timeout_s, copy.price) == (RequestOptions(**options), 5, Price(1, 2))
    variables = {"enable_thinking": False, "reasoning_effort": "high", "tone": "dry"}
    assert LocalOptions.of(copy.request_options, 1) == LocalOptions(variables, Cutoffs(7, 0.9, 0.1), 3)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"headers": {"X-A": "b"}}, "no headers"),
        ({"extra_body": {"logit_bias": {}}}, "'logit_bias'.*vLLM"),
        ({"extra_body": {"top_k": "7"}}, "top_k in extra_body"),
        ({"extra_body": {"chat_template_kwargs": []}}, "must be an object"),
        ({"extra_body": {"chat_template_kwargs": {"tokenize": True}}}, "'tokenize'"),
        ({"timeout_s": 0}, "timeout_s"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, problem):
    with pytest.raises(ConfigError, match=problem):
        load_model("local:owner/name", **options)


def test_an_option_with_no_effect_is_logged(caplog):
    options = LocalOptions.of(RequestOptions("low", False, 0.9), temperature=0)
    options.check_template(
        "m", SimpleNamespace(chat_template="{{ enable_thinking }}", apply_chat_template=lambda *_, **__: "")
    )
    greedy, unread = caplog.messages
    assert "temperature 0" in greedy and "does not read reasoning_effort" in unread


def test_a_value_that_the_template_refuses_is_a_config_error():
    def refuse(*_, reasoning_effort, **__):
        raise ValueError(f"{reasoning_effort} is no level")

    tokenizer = SimpleNamespace(chat_template="{{ reasoning_effort }}", apply_chat_template=refuse)
    with pytest.raises(ConfigError, match="huge is no level"):
        LocalOptions.of(RequestOptions("huge"), 0).check_template("m", tokenizer)
