from tests.verifiers.test_plugin import TOO_LONG, _nothing_left_in_home, evaluate, server, write_tasks  # noqa: F401


async def test_a_first_prompt_that_is_too_long_is_an_error_with_no_reward(evaluate, server, tmp_path):  # noqa: F811
    server.replies = TOO_LONG
    trace = await evaluate(write_tasks(tmp_path, "right"))
    assert not trace.ok and trace.rewards == {}
