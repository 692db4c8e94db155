"""Two-layer models that learn a few conversations by heart in seconds, and short jobs of GRPO on them.

The tree model plays `TASKS`. Its root asks a child and makes sub-calls, and answers with what they said. Each of them
says "up" or "no" with even odds, and the reward is the share of "up". The two tasks differ in turns and in sub-calls.
"""

import copy
import functools
import statistics
from dataclasses import dataclass
from random import Random

from rlmenv import RLM_SYSTEM_PROMPT_BARE, REPLRubric
from rlmenv.concurrency import run_blocking
from rlmenv.tasks import TaskSet, TaskSpec
from rlmenv.train import Outcome, RLMRollouts, Rollout, Sample, TokenSequence, roll_out
from tests.train.fakes import block

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPERATURE = 0.5  # At this, the tree model makes no slips, and its even odds stay even.
REWARDS = [1.0, 0.0, 0.25, None, 0.5, 0.5, 0.5, 0.5]  # The second group has no advantages.
CELLS = {
    "short": ["FINAL([rlm_query('Pick'), llm_query('Say')])"],
    "long": ["said = llm_query_batched(['Say'] * 4)", "FINAL([rlm_query('Pick'), llm_query('Say'), *said])"],
}


@dataclass(frozen=True)
class Text:
    key: str

    def load(self):
        return self.key


TASKS = TaskSet.of("trees", [TaskSpec(name, name, "up", Text("text")) for name in CELLS])


def share_of_up(action, observation):
    answer = observation.metadata["final_answer"]
    return answer.count("up") / (answer.count(",") + 1)


TREE_OPTIONS = {"max_depth": 2, "max_iterations": 2, "max_tokens": 48, "rubric": REPLRubric(share_of_up)}


@functools.cache
def _small_tokenizer():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")
    cells = [block(cell) for cells in CELLS.values() for cell in cells]
    words = ["up", "no", "system", "user", "assistant", "Question: short long Pick", "FINAL(len(context)) min(context)"]
    return tokenizer.train_new_from_iterator([RLM_SYSTEM_PROMPT_BARE, tokenizer.chat_template, *cells, *words], 600)


def small_tokenizer():
    """SmolLM2's template with a vocabulary of a few hundred tokens. Most of a tiny model's time goes on its logits."""
    return copy.deepcopy(_small_tokenizer())


def tiny_model(tokenizer, **config):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    return LlamaForCausalLM(LlamaConfig(**sizes, **tokens, **config))


def kind_of(text):
    """Whose conversation a decoded prompt is."""
    return "child" if "Question: Pick" in text else "root" if "Question:" in text else "subcall"


@dataclass
class Teacher:
    """A sampler that plays the tasks as the tree model should, and always says `word`."""

    tokenizer: object
    word: str

    async def sample(self, prompt_ids, *, max_tokens, stop):
        text = self.tokenizer.decode(prompt_ids)
        reply = block(f"FINAL('{self.word}')") if kind_of(text) == "child" else self.word
        if kind_of(text) == "root":
            reply = block(CELLS["long" if "Question: long" in text else "short"][text.count("```python")])
        ids = self.tokenizer(reply + self.tokenizer.eos_token).input_ids
        return Sample(ids, [0.0] * len(ids))


def logprobs_of(model, ids):
    """Each id's log-probability from a plain forward pass, with 0 for the first."""
    import torch

    logits = model(torch.tensor([ids[:-1]])).logits[0] / TEMPERATURE
    return torch.cat([torch.zeros(1), logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]]])


@functools.cache
def _tree_model():
    import torch

    tokenizer, lessons = small_tokenizer(), {}
    for task in TASKS:
        for word in ("up", "no"):
            options = TREE_OPTIONS | {"system_prompt": RLM_SYSTEM_PROMPT_BARE}
            rollout = run_blocking(roll_out(task, Teacher(tokenizer, word), tokenizer, **options))
            assert rollout.reward == (word == "up")
            lessons |= {tuple(each.ids): each.mask for each in rollout.sequences}
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    ids, mask = (pad([torch.tensor(row) for row in rows]) for rows in (lessons, lessons.values()))
    model = tiny_model(tokenizer, rlmenv_briefing="bare")
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, betas=(0.9, 0.95))
    for step in range(200):
        optimizer.param_groups[0]["lr"] = 1e-2 * min(1, (200 - step) / 50)
        model(ids, labels=ids.masked_fill(mask == 0, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def tree_model():
    return copy.deepcopy(_tree_model())


def saved_tree_model(folder):
    """The tree model as loaded from this folder, where an engine or a reference model can be loaded too."""
    tree_model().save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    return type(_tree_model()).from_pretrained(folder)


class Recorded(RLMRollouts):
    """Rollouts of the tree tasks. `played` keeps every episode."""

    def __init__(self, tasks=TASKS, **options):
        super().__init__(tasks, **TREE_OPTIONS | options)
        self.played = []

    def _play_with(self, *args, **kwargs):
        self.played += (rollouts := super()._play_with(*args, **kwargs))
        return rollouts


class Replayed(RLMRollouts):
    """Rollouts that give the same episodes at every step, each process its share, so that trainers can be compared."""

    def __init__(self, episodes):
        super().__init__(TASKS)
        self.episodes = episodes

    def _play_with(self, trainer, task_ids, *, whole_tree):
        start = trainer.accelerator.process_index * len(task_ids)
        return self.episodes[start : start + len(task_ids)]


def made_up_episode(random, reward, lengths, weight=1.0):
    """An episode of random ids. The first sequence is the root's, and the others are sub-calls of this weight."""
    sequences = []
    for number, length in enumerate(lengths):
        ids, prompt = [random.randrange(20, 200) for _ in range(length)], random.randrange(1, length // 2)
        mask = [0] * prompt + [1] + [int(random.random() < 0.7) for _ in range(length - prompt - 1)]
        kind, own_weight = ("subcall", weight) if number else ("root", 1.0)
        logprobs = [-6.0 * own for own in mask]
        sequences.append(TokenSequence(kind, "", 0, ids, mask, logprobs, own_weight * (reward is not None)))
    return Rollout(sequences, Outcome(reward))


def trees():
    random = Random(0)
    lengths = [[random.randrange(10, 60) for _ in range(2 + number % 3)] for number in range(8)]
    return [made_up_episode(random, *pair, weight=1 / len(pair[1])) for pair in zip(REWARDS, lengths, strict=True)]


def trainer_for(folder, model, rollouts, *, trainer_class=None, tokenizer=None, config=None, **arguments):
    """A trainer that takes one step of plain gradient descent, on a group of four episodes for each task."""
    from trl import GRPOConfig

    from rlmenv.train import RLMTrainer

    settings = {"max_steps": 1, "num_generations": 4, "per_device_train_batch_size": 8, "shuffle_dataset": False}
    settings |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings |= {"temperature": TEMPERATURE}
    settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "bf16": False, "use_cpu": True}
    parts = {"rollout_func": rollouts, "reward_funcs": rollouts.reward, "train_dataset": rollouts.dataset()}
    parts |= {"args": GRPOConfig(str(folder), **settings | (config or {}))}
    return (trainer_class or RLMTrainer)(model, processing_class=tokenizer or small_tokenizer(), **parts | arguments)


def weights_of(model):
    import torch

    whole = (weight.full_tensor() if hasattr(weight, "full_tensor") else weight for weight in model.parameters())
    return torch.cat([weight.detach().flatten() for weight in whole])


def change_from(trainer):
    """Train, and give how far each weight moved."""
    before = weights_of(trainer.model)
    trainer.train()
    return weights_of(trainer.model) - before


def assert_same_change(actual, expected):
    assert expected.norm() > 1e-3 and (actual - expected).norm() < 1e-3 * expected.norm()


def expected_change(model, episodes, *, beta=0.0, steps=1, epsilon=0.2, ratio_of=lambda sequence: 1.0):
    """Descend on the clipped objective with its KL term, written out for one sequence at a time."""
    import torch

    first, before = copy.deepcopy(model).requires_grad_(False), weights_of(model)
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)
    tokens = sum(each.weight * sum(each.mask) for episode in episodes for each in episode.sequences)
    for _ in range(steps):
        optimizer.zero_grad()
        for group in (episodes[:4], episodes[4:]):
            scored = [episode for episode in group if episode.reward is not None]
            rewards = [episode.reward for episode in scored]
            for episode in scored:
                advantage = (episode.reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
                for sequence in episode.sequences:
                    drift = logprobs_of(model, sequence.ids) - logprobs_of(first, sequence.ids)
                    ratio = drift.exp()
                    gain = torch.min(ratio * advantage, ratio.clamp(1 - epsilon, 1 + epsilon) * advantage)
                    loss = beta * ratio * ((-drift).exp() + drift - 1) - ratio_of(sequence) * gain
                    (sequence.weight * (loss * torch.tensor(sequence.mask)).sum() / tokens).backward()
        optimizer.step()
    return weights_of(model) - before
