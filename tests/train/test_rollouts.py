"""`roll_out` and `roll_out_branches`, with a scripted sampler and the real loop and sandbox."""

import asyncio
import itertools

import pytest

from rlmenv import RLM_SYSTEM_PROMPT_BARE, ConfigError, ContextWindowError, ModelAccessError, REPLRubric
from rlmenv.train import Sample, roll_out, roll_out_branches
from tests.sandbox.support import eventually, is_running
from tests.train.fakes import COUNT, END, NEEDLE, SILENT, TOKENIZER, Tokenizer, block, messages_in, solve

BARE = {"system_prompt": RLM_SYSTEM_PROMPT_BARE}


class Sampler:
    """Only what the protocol asks for. Like a server, it ends a reply at the first stop string, even in a thought."""

    def __init__(self, reply):
        self.reply, self.calls = reply, []

    async def sample(self, prompt_ids, *, max_tokens, stop):
        written = TOKENIZER.decode(prompt_ids).rpartition("\1assistant\n")[2].removeprefix("<think>\n")
        text = self.reply(messages_in(prompt_ids)).removeprefix(written) + chr(END)
        text = min([text, *(text.partition(each)[0] + each for each in stop if each in text)], key=len)
        ids = list(map(ord, text))[:max_tokens]
        self.calls.append((prompt_ids, ids))
        return Sample(ids, [-id / 1000 for id in ids], truncated=len(ids) < len(text))


def turns(*cells, subcall="yes", child=()):
    """A policy whose root writes these cells, and whose children write `child`."""

    def reply(messages):
        if messages[0]["role"] == "user":
            return subcall
        own = cells if COUNT.task_prompt in messages[1]["content"] else child
        cell = own[sum(message["role"] == "assistant" for message in messages)]
        return block(cell() if callable(cell) else cell)

    return Sampler(reply)


def sampled(sequence):
    return TOKENIZER.decode(itertools.compress(sequence.ids, sequence.mask)).replace(chr(END), "|")


def check_against(sampler, *rollouts):
    """Each stretch of masked ids is one of the sampler's replies after its very prompt, and every reply is in one."""
    found = []
    for sequence in (sequence for rollout in rollouts for sequence in rollout.sequences):
        assert sequence.logprobs == [-id / 1000 * own for id, own in zip(sequence.ids, sequence.mask, strict=True)]
        for own, run in itertools.groupby(range(len(sequence.ids)), key=sequence.mask.__getitem__):
            if own and (positions := list(run)):
                found.append((sequence.ids[: positions[0]], sequence.ids[positions[0] : positions[-1] + 1]))
    assert sorted(found) == sorted(sampler.calls)


TREE = (
    "print(llm_query_batched(['a', 'b'] * 5))",
    f"rlm_query_batched(['Look.'] * 2, contexts=['x', 'y']); FINAL({COUNT.expected_answer})",
)
CHILD = ("print(llm_query(context))", "FINAL(context)")


async def test_the_root_each_child_and_each_subcall_get_a_sequence():
    sampler = turns(*TREE, child=CHILD)
    rollout = await roll_out(COUNT, sampler, TOKENIZER, **BARE)
    assert rollout.reward == 1.0 and rollout.usage.calls == len(sampler.calls) == 18
    assert [(each.kind, each.run_id, each.depth) for each in rollout.sequences] == [
        ("root", "q1", 0),
        *(("subcall", f"q1.t1.c1.s{number}", 1) for number in range(1, 11)),
        ("child", "q1.t2.c1.s1", 1),
        ("subcall", "q1.t2.c1.s1.t1.c1.s1", 2),
        ("child", "q1.t2.c1.s2", 1),
        ("subcall", "q1.t2.c1.s2.t1.c1.s1", 2),
    ]
    assert sampled(rollout.sequences[0]) == "".join(block(cell) + "|" for cell in TREE)
    check_against(sampler, rollout)


@pytest.mark.parametrize("calls", [1, 200])
async def test_all_that_is_below_the_root_weighs_at_most_as_much_as_the_root(calls):
    sampler = turns(f"llm_query_batched(['a'] * {calls}); FINAL(0)")
    root, *below = (await roll_out(COUNT, sampler, TOKENIZER, **BARE)).sequences
    assert len(below) == calls and root.weight == 1
    assert sum(each.weight * sum(each.mask) for each in below) == pytest.approx(min(4 * calls, sum(root.mask)))


@pytest.mark.parametrize("kinds", [("root",), ("child",), ["root", "subcall"]])
async def test_only_the_chosen_kinds_have_a_weight(kinds):
    rollout = await roll_out(COUNT, turns(*TREE, child=CHILD), TOKENIZER, train_on=kinds, **BARE)
    assert {each.kind for each in rollout.sequences if each.weight} == set(kinds) and len(rollout.sequences) == 15


@pytest.mark.parametrize("kinds", ["root", (), ("children",)])
async def test_a_wrong_choice_of_kinds_is_refused(kinds):
    with pytest.raises(ConfigError, match="train_on must list one or more of root, child, subcall"):
        await roll_out(COUNT, turns(), TOKENIZER, train_on=kinds)


async def test_what_another_model_answered_is_not_trained_on():
    sampler = turns("FINAL(llm_query('a') + rlm_query('b'))")
    rollout = await roll_out(COUNT, sampler, TOKENIZER, sub_model=lambda messages: "FINAL(1)", **BARE)
    assert [each.kind for each in rollout.sequences] == ["root"] and rollout.usage.calls == 3


async def test_a_typed_subcall_that_is_asked_again_is_one_sequence():
    sampler = turns("FINAL(llm_query('a', output_type=int))", subcall="no")
    rollout = await roll_out(COUNT, sampler, TOKENIZER, max_iterations=1, **BARE)
    assert [sampled(each) for each in rollout.sequences[1:]] == ["no|no|no|"]
    check_against(sampler, rollout)


async def test_ids_that_encoding_would_not_give_back_stay_in_the_sequence():
    sampler = Sampler(lambda messages: chr(SILENT) + solve(messages))
    rollout = await roll_out(NEEDLE, sampler, TOKENIZER, **BARE)
    [root] = rollout.sequences
    assert rollout.reward == 1.0 and root.ids.count(SILENT) == 2
    check_against(sampler, rollout)


@pytest.mark.parametrize(
    ("opening", "thought"), [("", "<think>Hm.</think>"), ("<think>\n", "Hm.</think>"), ("<think>\n", "</think>")]
)
async def test_a_dropped_thought_starts_a_new_sequence(opening, thought):
    sampler = Sampler(lambda messages: thought + solve(messages))
    rollout = await roll_out(NEEDLE, sampler, Tokenizer(opening), **BARE)
    first, second = rollout.sequences
    assert rollout.reward == 1.0 and (first.run_id, first.kind) == (second.run_id, second.kind)
    assert TOKENIZER.decode(second.ids).count("</think>") == 1
    check_against(sampler, rollout)


async def test_a_code_block_inside_a_thought_does_not_end_the_reply():
    reply = f"<think>\t{block('FINAL(-1)')}\nNo.</think>{block(f'FINAL({COUNT.expected_answer})')}\n"
    sampler = Sampler(lambda messages: reply + "More.")
    rollout = await roll_out(COUNT, sampler, TOKENIZER, **BARE)
    assert rollout.reward == 1.0 and len(sampler.calls) == 2 and list(map(sampled, rollout.sequences)) == [reply]


async def test_compaction_starts_a_new_sequence_and_none_passes_the_window():
    sampler = Sampler(lambda messages: block("print('x' * 300)") if "notes" not in messages[-1]["content"] else "Ok.")
    rollout = await roll_out(COUNT, sampler, TOKENIZER, context_window=1200, max_iterations=6, max_tokens=40, **BARE)
    assert len(rollout.sequences) > 1 and {each.run_id for each in rollout.sequences} == {"q1"}
    assert max(len(each.ids) for each in rollout.sequences) <= 1200 and rollout.reward == -0.1

    sampler.calls.clear()
    sampler.window = 2000
    rollout = await roll_out(COUNT, sampler, TOKENIZER, max_iterations=8, max_tokens=40, **BARE)
    assert len(rollout.sequences) > 1 and rollout.outcome.turns == 8
    check_against(sampler, rollout)


def failing(error, *cells):
    def reply(messages):
        if messages[0]["role"] == "user":
            raise error
        return block(cells[sum(message["role"] == "assistant" for message in messages)])

    return Sampler(reply)


async def test_a_prompt_that_is_too_long_is_scored_and_an_outage_is_not():
    cell = f"llm_query('a'); FINAL({COUNT.expected_answer})"
    assert (await roll_out(COUNT, failing(ContextWindowError("Too long."), cell), TOKENIZER, **BARE)).reward == 1.0
    rollout = await roll_out(COUNT, failing(ConnectionError("It is down."), cell), TOKENIZER, **BARE)
    assert rollout.reward is None and "down" in str(rollout.error)
    assert [each.weight for each in rollout.sequences] == [0]
    with pytest.raises(ModelAccessError):
        await roll_out(COUNT, failing(ModelAccessError("The key is wrong."), cell), TOKENIZER, **BARE)


async def test_a_first_prompt_that_does_not_fit_has_no_reward():
    rollout = await roll_out(COUNT, turns(), TOKENIZER, context_window=100, **BARE)
    assert rollout.reward is None and isinstance(rollout.error, ContextWindowError)


@pytest.mark.parametrize("helper", ["llm_query", "rlm_query"])
async def test_naming_another_model_gets_an_error_and_not_a_larger_window(helper):
    sampler = turns(f"assert 'Leave `model` out' in {helper}('x' * 3000, model='big'); FINAL({COUNT.expected_answer})")
    rollout = await roll_out(COUNT, sampler, TOKENIZER, context_window=2000, **BARE)
    assert rollout.reward == 1.0 and len(sampler.calls) == 1


async def test_a_sample_without_its_log_probabilities_is_an_outage():
    class Careless:
        async def sample(self, prompt_ids, *, max_tokens, stop):
            return Sample([97, END], [0.0])

    rollout = await roll_out(COUNT, Careless(), TOKENIZER)
    assert rollout.reward is None and "2 ids and 1 log-probabilities" in str(rollout.error)


SHARED = "found = llm_query_batched(['a'] * 5); open('note', 'w').write('-')"


async def test_branches_pay_for_the_shared_turn_once_and_differ_only_after_it():
    numbers, seen = itertools.count(), []

    def outcome(action, observation):
        seen.append((observation.metadata["final_answer"], observation.metadata["usage"]["calls"]))
        return float(seen[-1][0][-1])

    def own_cell():
        return f"found.append(llm_query('b')); open('note', 'a').write('{next(numbers)}')"

    sampler = turns(SHARED, own_cell, "FINAL(f'{len(found)}' + open('note').read())")
    options = {"rubric": REPLRubric(outcome), **BARE}
    rollouts = await roll_out_branches(COUNT, sampler, TOKENIZER, turn=2, count=3, **options)
    assert sorted(seen) == [("6-0", 9), ("6-1", 9), ("6-2", 9)] and len(sampler.calls) == 6 + 3 * 3
    for rollout in rollouts:
        root, subcall = rollout.sequences
        assert f"write('{rollout.reward:.0f}')" in sampled(root) and subcall.run_id == "q1.t2.c1.s1"
        assert SHARED in TOKENIZER.decode(root.ids) and SHARED not in sampled(root) and rollout.outcome.turns == 3
    del sampler.calls[:6]
    check_against(sampler, *rollouts)


async def test_each_branch_has_what_is_left_of_the_budget_and_the_earlier_step_rewards():
    sampler = turns(f"{SHARED}; 1 / 0", "FINAL(llm_query_batched(['b'] * 5).count('yes'))")
    rubric = REPLRubric(lambda action, observation: float(observation.metadata["final_answer"]))
    options = {"max_llm_calls": 10, "step_rewards": True, "rubric": rubric, **BARE}
    rollouts = await roll_out_branches(COUNT, sampler, TOKENIZER, turn=2, count=2, **options)
    alone = await roll_out(COUNT, sampler, TOKENIZER, **options)
    assert [rollout.reward for rollout in rollouts] == [alone.reward] * 2 == [2 - 0.05] * 2


async def test_an_episode_that_ends_before_its_branching_turn_is_repeated():
    sampler = turns(f"FINAL({COUNT.expected_answer})")
    rollouts = await roll_out_branches(COUNT, sampler, TOKENIZER, turn=3, count=2, **BARE)
    assert [rollout.reward for rollout in rollouts] == [1.0, 1.0] and len(sampler.calls) == 1


@pytest.mark.parametrize(
    "cell", ["open('big', 'wb').write(b'x' * 6_000_000)", "import os\nheld = []\nwhile True: held.append(os.dup(1))"]
)
async def test_a_sandbox_that_the_policy_made_unfit_to_fork_is_still_scored(cell):
    sampler = turns(cell, "FINAL(-1)")
    rollouts = await roll_out_branches(COUNT, sampler, TOKENIZER, turn=2, count=4, disk_limit_mb=20, **BARE)
    assert [rollout.reward for rollout in rollouts] == [0.0] * 4


async def test_an_outage_in_one_branch_leaves_the_others_scored():
    cells = iter(["llm_query('a')", "FINAL(1)", "FINAL(2)"])
    sampler = turns("1", cells.__next__)
    options = {"sub_model": failing(ConnectionError("It is down.")).reply, **BARE}
    rollouts = await roll_out_branches(COUNT, sampler, TOKENIZER, turn=2, count=3, **options)
    assert sorted(rollout.reward is None for rollout in rollouts) == [False, False, True]


async def test_cancelling_ends_every_branch():
    pids, tools = [], {"started": lambda pid: pids.append(pid)}
    sampler = turns("import os, time", "started(os.getpid()); time.sleep(100)")
    playing = asyncio.create_task(roll_out_branches(COUNT, sampler, TOKENIZER, turn=2, count=3, tools=tools, **BARE))
    await eventually(lambda: len(set(pids)) == 3)
    playing.cancel()
    await eventually(lambda: playing.done() and not any(map(is_running, pids)))
