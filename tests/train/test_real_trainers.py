"""Real TRL jobs. Most use a two-layer model with SmolLM2's tokenizer, which learns a reply by heart in seconds."""

import copy
import json
from random import Random

import pytest

from rlmenv import RLM_SYSTEM_PROMPT_BARE, ConfigError, REPLRubric, create_repl_app
from rlmenv.llm.generation import Draw, Sampler
from rlmenv.tasks import load_tasks
from rlmenv.train import REPLToolsFactory, RLMRollouts, train
from rlmenv.train.environments import SYSTEM_PROMPT
from rlmenv.train.pipeline import load_for_evaluation
from rlmenv.train.trainers import load_for_training
from tests.support.serving import serving
from tests.train.tiny_models import SMOLLM, small_tokenizer, tiny_model

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(900), pytest.mark.usefixtures("quiet_trl")]

QUESTION = "How long is it?"
RIGHT, WRONG = "FINAL(len(context))", "FINAL(min(context))"  # Only code that ran can give the length.


@pytest.fixture
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")


@pytest.fixture
def tasks(tmp_path):
    row = {"id": "length", "task_prompt": QUESTION, "expected_answer": "4321", "context": "x" * 4321}
    (tmp_path / "tasks.jsonl").write_text(json.dumps(row))
    return load_tasks(tmp_path / "tasks.jsonl")


def taught(model, tokenizer, messages, replies, **template):
    """The model, once it gives each of two equally long replies about half of the time."""
    import torch

    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **template)["input_ids"]
    ids = torch.tensor([prompt + tokenizer(reply + tokenizer.eos_token).input_ids for reply in replies])
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(80):
        logits = model(ids[:, :-1], logits_to_keep=ids.shape[1] - len(prompt)).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, len(prompt) :].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def one_step(folder, model, tokenizer, *, trainer_class=None, group=8, config=None, **adapter):
    from trl import GRPOConfig, GRPOTrainer

    settings = {"max_steps": 1, "logging_steps": 1, "save_strategy": "no", "report_to": "none", "bf16": False}
    settings |= {"num_generations": group, "per_device_train_batch_size": group, "max_completion_length": 64}
    arguments = GRPOConfig(str(folder), use_cpu=True, **settings | (config or {}))
    trainer = (trainer_class or GRPOTrainer)(model, args=arguments, processing_class=tokenizer, **adapter)
    trainer.train()
    return trainer.state.log_history[0]


def through(rollouts):
    return {"rollout_func": rollouts, "reward_funcs": rollouts.reward, "train_dataset": rollouts.dataset()}


def recording(answers):
    """An exact match that is worth 3, so that no other reward could be taken for it."""

    def outcome(action, observation):
        answers.append(observation.metadata["final_answer"])
        return 3.0 * (answers[-1] == "4321")

    return REPLRubric(outcome, failure_reward=0.0)


def check_step(log, answers):
    assert {"4321", "x"} <= set(answers)
    assert log["reward"] == pytest.approx(3 * answers.count("4321") / 8)
    assert log["rubric/outcome"] == pytest.approx(3 * answers.count("4321") / len(answers))
    assert log["grad_norm"] > 0 and log["episodes/unscored"] == 0


def test_grpo_through_rollout_func_and_the_tree_trainer_has_the_same_gradient(tmp_path, tasks):
    from rlmenv.train import RLMTrainer

    tokenizer = small_tokenizer()
    messages = [
        {"role": "system", "content": RLM_SYSTEM_PROMPT_BARE},
        {"role": "user", "content": f"Question: {QUESTION}"},
    ]
    replies = [f"```python\n{code}\n```" for code in (RIGHT, WRONG)]
    model = taught(tiny_model(tokenizer, rlmenv_briefing="bare"), tokenizer, messages, replies)
    answers = []
    rollouts = RLMRollouts(tasks, rubric=recording(answers), max_iterations=1, max_tokens=20)
    check_step(one_step(tmp_path, copy.deepcopy(model), tokenizer, **through(rollouts)), answers)

    # Episodes with one prompt race for its replies, so each group has its own prompt, and no reward goes by position.
    def only_one_group_varies(prompts, completion_ids, **_):
        texts = tokenizer.batch_decode(completion_ids)
        return [float(task == "length" and RIGHT in text) for task, text in zip(prompts, texts, strict=True)]

    other = {"id": "other", "task_prompt": "How wide is it?", "expected_answer": "1", "context": "x"}
    with (tmp_path / "tasks.jsonl").open("a") as file:
        file.write("\n" + json.dumps(other))
    rollouts = RLMRollouts(tmp_path / "tasks.jsonl", max_iterations=1, max_tokens=20)
    adapter = through(rollouts) | {"reward_funcs": only_one_group_varies}
    config = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 16, "max_completion_length": None}
    plain, skipping = (
        one_step(tmp_path, copy.deepcopy(model), tokenizer, trainer_class=kind, config=config, **adapter)["grad_norm"]
        for kind in (None, RLMTrainer)
    )
    assert plain > 0 and skipping == pytest.approx(plain, rel=1e-3)


@pytest.mark.parametrize("config", [{"generation_kwargs": {"top_k": 5}}, {"mask_truncated_completions": True}])
def test_a_setting_that_rollouts_cannot_follow_is_refused(tmp_path, tokenizer, tasks, config):
    with pytest.raises(ConfigError, match=next(iter(config))):
        one_step(tmp_path, tiny_model(tokenizer), tokenizer, config=config, **through(RLMRollouts(tasks)))


def test_rollouts_refuse_the_trainers_own_tools(tmp_path, tokenizer, tasks):
    from trl.chat_template_utils import qwen2_5_chat_template

    tokenizer.chat_template = qwen2_5_chat_template
    adapter = through(RLMRollouts(tasks)) | {"tools": [REPLToolsFactory()().run_python]}
    with pytest.raises(ConfigError, match="REPL's output"):
        one_step(tmp_path, tiny_model(tokenizer), tokenizer, **adapter)


def test_a_tracker_that_transformers_does_not_know_is_refused_first(tmp_path):
    with pytest.raises(ConfigError, match="'json' is not an installed tracker"):
        train(tmp_path / "model", report_to=("json",))
    assert not list(tmp_path.iterdir())


def other_reward(completion_ids, **_):
    return [0.0] * len(completion_ids)


@pytest.mark.parametrize("adapter", ["rollouts", "factory"])
@pytest.mark.parametrize("others", [[], [other_reward]])
def test_an_outage_is_not_learnt_from(tmp_path, tokenizer, tasks, adapter, others):
    """Of a group of two, one earns 1. The other would have a negative advantage if its outage were taken for a 0."""
    from trl import GRPOTrainer
    from trl.chat_template_utils import qwen2_5_chat_template

    endings, advantages = [], []

    def judge(action, observation):
        if observation.done:
            endings.append(observation)
            if len(endings) == 1:
                raise ConnectionError("The judge is down.")
        return 1.0

    class Watched(GRPOTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            learnt = (inputs["completion_mask"] * inputs["tool_mask"]).any(1)
            advantages.extend((inputs["advantages"] * learnt).tolist())
            return super().compute_loss(model, inputs, *args, **kwargs)

    tokenizer.chat_template = qwen2_5_chat_template
    model, config = tiny_model(tokenizer, rlmenv_briefing="bare"), {}
    if adapter == "rollouts":
        rollouts = RLMRollouts(tasks, rubric=judge, max_iterations=1, max_tokens=4)
        parts = through(rollouts) | {"reward_funcs": [rollouts.reward, *others]}
    else:
        factory = REPLToolsFactory(tasks, rubric=judge, max_iterations=1)
        parts = {"environment_factory": factory, "reward_funcs": [factory.log_scores, *others]}
        parts["train_dataset"] = factory.dataset()
        config = {"multi_objective_aggregation": "normalize_then_sum"} if others else {}
    log = one_step(tmp_path, model, tokenizer, trainer_class=Watched, group=2, config=config, **parts)
    assert log["episodes/unscored"] == 0.5 and min(advantages) == 0


def test_grpo_through_environment_factory_here_and_on_a_server(tmp_path, tokenizer, tasks):
    from trl.chat_template_utils import qwen2_5_chat_template

    tokenizer.chat_template = qwen2_5_chat_template
    with REPLToolsFactory(tasks) as factory:
        tools = factory()
        opening = tools.reset(task_id="length")
    messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": opening}]
    calls = [json.dumps({"name": "run_python", "arguments": {"code": code}}) for code in (RIGHT, WRONG)]
    replies = [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
    model = taught(tiny_model(tokenizer), tokenizer, messages, replies, tools=[tools.final_answer, tools.run_python])

    def check(factory):
        answers.clear()
        adapter = {"environment_factory": factory, "reward_funcs": factory.log_scores}
        with factory:
            log = one_step(tmp_path, copy.deepcopy(model), tokenizer, train_dataset=factory.dataset(), **adapter)
        check_step(log, answers)

    answers = []
    check(REPLToolsFactory(tasks, rubric=recording(answers)))
    with serving(create_repl_app(rubric=recording(answers), max_sessions=8)) as url:
        check(REPLToolsFactory(tasks, base_url=url))


def test_an_untrained_model_makes_no_tool_calls_and_gets_the_failure_reward(tmp_path, tokenizer, tasks):
    from trl.chat_template_utils import qwen2_5_chat_template

    tokenizer.chat_template = qwen2_5_chat_template
    with REPLToolsFactory(tasks) as factory:
        adapter = {"environment_factory": factory, "reward_funcs": factory.log_scores}
        log = one_step(tmp_path, tiny_model(tokenizer), tokenizer, group=2, train_dataset=factory.dataset(), **adapter)
    assert (log["tools/call_frequency"], log["episodes/answered"], log["reward"]) == (0, 0, pytest.approx(-0.1))


@pytest.mark.parametrize("load", [load_for_training, load_for_evaluation])
def test_a_batch_gives_each_prompt_the_reply_and_log_probabilities_that_it_would_get_alone(load):
    import torch

    model, tokenizer = load(SMOLLM)
    sampler = Sampler(model.float(), tokenizer, temperature=0.7)
    questions = ["Name a colour.", "Count from one to twenty, in words, with commas between them.", "Name a colour."]
    prompts = [sampler.encoder.encode([{"role": "user", "content": question}]) for question in questions]
    draws = [Draw(prompt, 3 + 2 * n, (), Random(n)) for n, prompt in enumerate(prompts)]
    sampler.sample(draws)
    for draw in draws:
        with torch.no_grad():
            logits = model(torch.tensor([draw.prompt + draw.ids[:-1]]), logits_to_keep=len(draw.ids)).logits[0]
        expected = (logits / 0.7).log_softmax(-1)[range(len(draw.ids)), draw.ids]
        assert draw.logprobs == pytest.approx(expected.tolist(), abs=1e-2)
    sampler.sample([alone := Draw(prompts[2], 7, (), Random(2))])
    assert alone.ids == draws[2].ids
