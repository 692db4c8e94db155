"""`RLMTrainer` in real jobs. Those that check the loss replay made-up episodes, and the others play real ones."""

import copy
from collections import Counter
from random import Random

import pytest

from rlmenv import ConfigError
from tests.train.tiny_models import (
    REWARDS,
    TASKS,
    Recorded,
    Replayed,
    assert_same_change,
    change_from,
    expected_change,
    kind_of,
    logprobs_of,
    made_up_episode,
    small_tokenizer,
    tiny_model,
    trainer_for,
    tree_model,
    trees,
)

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(600), pytest.mark.usefixtures("quiet_trl")]


@pytest.fixture
def model(tmp_path):
    """An untrained model that is also on disk, from where TRL loads its reference."""
    from transformers import AutoModelForCausalLM

    tiny_model(small_tokenizer(), rlmenv_briefing="bare").save_pretrained(tmp_path / "base")
    return AutoModelForCausalLM.from_pretrained(tmp_path / "base")


def roots():
    random = Random(0)
    return [made_up_episode(random, reward, [random.randrange(10, 60)]) for reward in REWARDS]


def watch_passes(model):
    """Give a list that gets the ids of each training pass, and the gradient at each of their positions."""
    passes = []

    def watch(module, args, kwargs, output):
        if (states := output.last_hidden_state).requires_grad:
            states.register_hook(lambda gradient: passes.append((kwargs["input_ids"], gradient.abs().sum(-1))))

    model.model.register_forward_hook(watch, with_kwargs=True)
    return passes


def texts_with_a_gradient(passes):
    """For each kind of conversation, the text of the tokens whose predictions got a gradient in each row."""
    tokenizer, found = small_tokenizer(), {}
    for ids, gradients in passes:
        for row, gradient in zip(ids, gradients, strict=True):
            if learnt := tokenizer.decode(row[1:][gradient[:-1] > 0], skip_special_tokens=True):
                found.setdefault(kind_of(tokenizer.decode(row)), set()).add(learnt)
    return found


def test_tokens_of_a_child_and_of_a_sub_call_receive_a_gradient(tmp_path):
    model, rollouts = tree_model(), Recorded()
    passes = watch_passes(model)
    trainer = trainer_for(tmp_path, model, rollouts)
    trainer.train()
    learnt = texts_with_a_gradient(passes)
    assert learnt["subcall"] == {"up", "no"}
    assert learnt["child"] == {f"```python\nFINAL('{word}')\n```" for word in ("up", "no")}
    assert all(text.startswith("```python") and "Output" not in text for text in learnt["root"])
    log = trainer.state.log_history[0]
    assert log["sampled_tokens/subcall"] == 2 * (1 + 5) / 2 and log["sampled_tokens/child"] > 0


@pytest.mark.parametrize("train_on", [("root",), ("subcall",)])
def test_only_the_chosen_kinds_receive_a_gradient(tmp_path, train_on):
    model, rollouts = tree_model(), Recorded(train_on=train_on)
    passes = watch_passes(model)
    trainer_for(tmp_path, model, rollouts).train()
    assert {each.kind for each in rollouts.played[0].sequences} == {"root", "child", "subcall"}
    assert tuple(texts_with_a_gradient(passes)) == train_on


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "pad_to_multiple_of": 16},
        {"beta": 0.5, "num_iterations": 2, "max_steps": 2, "epsilon": 0.01, "temperature": 0.7},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "num_iterations": 2, "max_steps": 2},
        {"off_policy_mask_threshold": 0.0, "scale_rewards": "batch"},
        *({"loss_type": name} for name in ("bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo")),
    ],
    ids=str,
)
def test_on_roots_alone_the_update_and_the_evaluation_are_those_of_a_plain_trainer(tmp_path, model, config):
    from trl import GRPOTrainer

    rollouts, config = Replayed(roots()), config | {"per_device_eval_batch_size": 8}
    plain = trainer_for(tmp_path, copy.deepcopy(model), rollouts, config=config, trainer_class=GRPOTrainer)
    expected = change_from(plain), plain.evaluate(rollouts.dataset())["eval_loss"]
    ours = trainer_for(tmp_path, model, rollouts, config=config, chunk_tokens=100)
    assert_same_change(change_from(ours), expected[0])
    assert ours.evaluate(rollouts.dataset())["eval_loss"] == pytest.approx(expected[1], rel=1e-3, abs=1e-6)


def other_reward(completion_ids, **_):
    return [0.0] * len(completion_ids)


@pytest.mark.parametrize(("beta", "lora"), [(0.0, False), (5.0, False), (5.0, True)])
def test_every_sequence_has_its_weight_its_old_policy_and_its_reference(tmp_path, model, beta, lora):
    """The unscored episode is left out of its group, although a second function gives it a number."""
    from peft import LoraConfig, get_peft_model
    from transformers import set_seed

    rollouts, untouched = Replayed(trees()), copy.deepcopy(model)
    arguments = {"reward_funcs": [rollouts.reward, other_reward], "chunk_tokens": 150}
    if lora:
        set_seed(42)  # The trainer's, from which it makes its adapter.
        arguments["peft_config"] = LoraConfig(target_modules="all-linear", lora_alpha=64)
        untouched = get_peft_model(untouched, copy.deepcopy(arguments["peft_config"]))
    config = {"beta": beta, "num_iterations": 3, "max_steps": 3, "epsilon": 0.02}
    expected = expected_change(untouched, rollouts.episodes, beta=beta, steps=3, epsilon=0.02)
    trainer = trainer_for(tmp_path, model, rollouts, config=config, **arguments)
    assert_same_change(change_from(trainer), expected)
    assert trainer.state.log_history[2]["clip_ratio/region_mean"] > 0


def test_passes_are_bounded_and_spent_only_on_what_has_a_gradient(tmp_path, model):
    random = Random(0)
    episodes = [made_up_episode(random, reward, [400, *random.choices(range(8, 40), k=100)], 0.1) for reward in REWARDS]
    shapes = []
    model.model.embed_tokens.register_forward_hook(lambda module, args, output: shapes.append(output.shape[:2]))
    config = {"num_iterations": 2}  # The old policy's log-probabilities take a second pass over each sequence.
    trainer_for(tmp_path, model, Replayed(episodes), config=config, chunk_tokens=300).train()
    assert [shape for shape in shapes if shape.numel() > 300] == [(1, 400)] * 6
    needed = 2 * sum(len(each.ids) for episode in episodes[:3] for each in episode.sequences)
    assert needed <= sum(shape.numel() for shape in shapes) < 1.05 * needed


def test_a_step_with_no_advantage_changes_nothing(tmp_path, model):
    trainer = trainer_for(tmp_path, model, Replayed(trees()[4:] * 2))
    assert not change_from(trainer).any() and trainer.state.log_history[0]["grad_norm"] == 0


def test_a_group_branches_at_a_turn_and_evaluation_does_not(tmp_path):
    model, rollouts = tree_model(), Recorded(TASKS[1:], branch_at=2)
    passes, config = watch_passes(model), {"num_generations": 8, "num_generations_eval": 2}
    trainer = trainer_for(tmp_path, model, rollouts, config=config)
    trainer.evaluate(rollouts.dataset())
    trainer.train()
    subcalls = [Counter(each.kind for each in rollout.sequences)["subcall"] for rollout in rollouts.played]
    assert subcalls == [5] * 2 + [1] * 8
    learnt = texts_with_a_gradient(passes)
    assert learnt.keys() == {"root", "child", "subcall"} and not any("batched" in text for text in learnt["root"])


def test_lora_trains_only_its_adapter_and_samples_with_it(tmp_path):
    from peft import LoraConfig

    rollouts, adapter = Recorded(), LoraConfig(target_modules="all-linear")
    trainer = trainer_for(
        tmp_path, tree_model(), rollouts, peft_config=adapter, config={"per_device_eval_batch_size": 4}
    )
    before = {name: weight.clone() for name, weight in trainer.model.named_parameters()}
    trainer.train()
    changed = [name for name, weight in trainer.model.named_parameters() if not weight.equal(before[name])]
    assert changed and all("lora_" in name for name in changed)

    trainer.evaluate(rollouts.dataset().take(1))
    subcall = rollouts.played[-1].sequences[-1]
    place = subcall.mask.index(1)
    adapted, base = (logprobs_of(model, subcall.ids)[place].item() for model in (trainer.model, tree_model()))
    assert abs(subcall.logprobs[place] - adapted) < 0.1 * abs(base - adapted)


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("setting", [{"top_k": 1}, {"top_p": 1e-4}, {"min_p": 1.0}, {"temperature": 1e-5}], ids=str)
def test_a_setting_that_keeps_one_token_makes_a_group_alike(tmp_path, model, setting, plain):
    """The untrained model gives every token about the same chance."""
    from trl import GRPOTrainer

    rollouts = Recorded(TASKS[:1], max_iterations=1, max_tokens=3)
    config = {"num_generations": 2, "per_device_train_batch_size": 2} | setting
    trainer_for(tmp_path, model, rollouts, config=config, trainer_class=GRPOTrainer if plain else None).train()
    first, second = rollouts.played
    assert first.sequences[0].ids == second.sequences[0].ids


def test_the_repetition_penalty_and_the_templates_variables_reach_the_policy(tmp_path, model):
    tokenizer = small_tokenizer()
    tokenizer.chat_template = "{{ greeting }}" + tokenizer.chat_template
    rollouts = Recorded(TASKS[:1], max_iterations=1, max_tokens=6)
    # A penalty far below 1 makes the policy choose among the tokens that it has seen.
    config = {"repetition_penalty": 1e-4, "chat_template_kwargs": {"greeting": "Hello"}}
    config |= {"num_generations": 2, "per_device_train_batch_size": 2}
    trainer_for(tmp_path, model, rollouts, tokenizer=tokenizer, config=config).train()
    for root in (rollout.sequences[0] for rollout in rollouts.played):
        assert tokenizer.decode(root.ids).startswith("Hello<|im_start|>")
        assert all(root.ids[place] in root.ids[:place] for place, own in enumerate(root.mask) if own)


@pytest.mark.parametrize(
    "config", [{"entropy_coef": 0.1}, {"top_entropy_quantile": 0.2}, {"mask_truncated_completions": True}], ids=str
)
def test_a_setting_that_the_trainer_cannot_apply_is_refused_at_once(tmp_path, model, config):
    with pytest.raises(ConfigError, match=next(iter(config))):
        trainer_for(tmp_path, model, Recorded(), config=config)


def test_a_length_limit_that_has_no_effect_is_warned_of(tmp_path, model):
    with pytest.warns(UserWarning, match="max_tokens"):
        trainer_for(tmp_path, model, Recorded(), config={"max_completion_length": 64})


def test_the_load_balancing_loss_of_a_mixture_of_experts_is_refused(tmp_path):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = MixtralForCausalLM(MixtralConfig(**sizes, num_hidden_layers=1, vocab_size=len(small_tokenizer())))
    with pytest.raises(ConfigError, match="router_aux_loss_coef=0"):
        trainer_for(tmp_path, copy.deepcopy(model), Recorded())
    assert change_from(trainer_for(tmp_path, model, Replayed(trees()), config={"router_aux_loss_coef": 0.0})).any()


@pytest.mark.parametrize("options", [{"train_on": ("root", "child")}, {"branch_at": 2}])
def test_a_plain_trainer_refuses_what_it_would_pass_over(tmp_path, model, options):
    from trl import GRPOTrainer

    with pytest.raises(ConfigError, match="RLMTrainer"):
        trainer_for(tmp_path, model, Recorded(**options), trainer_class=GRPOTrainer).train()
