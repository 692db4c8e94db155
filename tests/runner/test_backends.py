import time

import pytest

import rlmenv
from rlmenv import BackendLimits, LocalChildRLMBackend, LocalRLMRunner
from tests.support.scripts import by_task, is_subcall, repl


def test_a_backend_factory_answers_subcalls_inside_the_runs_budget():
    passed = {}

    def factory(llm_chat_fn, **kwargs):
        passed.update(kwargs)
        return LocalRLMRunner(llm_chat_fn).backend_factory(llm_chat_fn, **kwargs | {"system_prompt": "Child prompt"})

    def chat(messages):
        if is_subcall(messages):
            return "plain"
        return (
            "FINAL(child)"
            if messages[0]["content"] == "Child prompt"
            else repl("FINAL(rlm_query('a') + llm_query('b'))")
        )

    result = LocalRLMRunner(chat, backend_factory=factory, max_iterations=4).run("", "q")
    assert (result.final_answer, result.usage.calls, len(result.child_traces)) == ("childplain", 3, 1)
    assert (passed["max_iterations"], passed["max_depth"], passed["depth"]) == (4, 2, 0)


def test_backends_and_the_controller_stand_alone():
    chat = by_task(kid="FINAL(child)")
    assert rlmenv.DirectLMBackend(chat).recursive_query_batched(["a", "b"]) == ["echo:a", "echo:b"]
    backend = LocalChildRLMBackend(chat, limits=BackendLimits(max_depth=2, max_children_total=1))
    assert [backend.recursive_query("kid")[:25] for _ in "ab"] == ["child", "Error: max_children_total"]
    assert len(backend.child_traces) == 1 and isinstance(backend, rlmenv.RecursiveBackend)

    flat = rlmenv.create_server_recursive_controller(chat, max_depth=1, max_iterations=3)
    assert (flat.llm_query_fn("a"), flat.rlm_query_fn, flat.rlm_batch_fn) == ("echo:a", None, None)
    deep = rlmenv.create_server_recursive_controller(chat, max_depth=2, max_iterations=3)
    with rlmenv.LocalREPLEnv(llm_query_fn=deep.llm_query_fn, subcall_fn=deep.rlm_query_fn) as env:
        env.reset()
        assert env.execute("rlm_query('kid'), llm_query('a')").observation.result.stdout == "('child', 'echo:a')\n"
    deep.close()


def behind_a_controller(chat, **options):
    controller = rlmenv.create_server_recursive_controller(chat, max_depth=2, max_iterations=3)
    return rlmenv.LocalREPLEnv(subcall_fn=lambda prompt: controller.rlm_query_fn(prompt), **options)


def test_an_outage_inside_a_controllers_child_reaches_only_its_own_episode():
    child = by_task(asks=repl("llm_query('a'); FINAL('guess')"), knows="FINAL(fact)")
    with behind_a_controller(lambda messages: None if is_subcall(messages) else child(messages)) as env:
        for task, answer, kind in [("asks", "guess", "no_reply"), ("knows", "fact", None)]:
            env.reset()
            observation = env.execute(f"print(rlm_query({task!r}))").observation
            assert (observation.result.stdout.strip(), observation.metadata.get("outage_kind")) == (answer, kind)


@pytest.mark.slow
@pytest.mark.parametrize(("model_s", "kind"), [(0, None), (9, "model_unavailable")])
def test_time_that_a_controllers_child_sleeps_away_is_the_policys(model_s, kind):
    def chat(messages):
        time.sleep(model_s)
        return repl("import time; time.sleep(9)")

    with behind_a_controller(chat, call_timeout_s=3) as env:
        env.reset()
        observation = env.execute("print(rlm_query('kid'))").observation
    assert "call_timeout_s" in observation.result.stdout and observation.metadata.get("outage_kind") == kind
