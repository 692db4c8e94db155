"""Evaluate a local model as `rlmenv eval` does, but sample many calls in one batch, which a CPU does far faster.

    python -m benchmarks.trained MODEL TASKS --out FOLDER [--method rlm|repl|plain]

It decodes greedily, and writes a folder that `rlmenv compare` reads.
"""

import argparse

from rlmenv.eval import evaluate
from rlmenv.train import TransformersSampler
from rlmenv.train.pipeline import load_for_evaluation
from rlmenv.train.policy import Policy
from rlmenv.train.trainers import keep_freed_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tasks")
    parser.add_argument("--out", required=True)
    parser.add_argument("--method", default="rlm")
    parser.add_argument("--max-iterations", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=200)
    arguments = parser.parse_args()

    keep_freed_memory()
    model, tokenizer = load_for_evaluation(arguments.model)
    width = 1 if arguments.method == "plain" else 32  # A plain prompt may fill the window.
    with TransformersSampler(model, tokenizer, temperature=0.0, batch_size=width) as sampler:
        policy = Policy(sampler, tokenizer, max_tokens=arguments.max_tokens)
        options = {"methods": arguments.method, "max_iterations": arguments.max_iterations, "out": arguments.out}
        summary = evaluate(arguments.tasks, policy, concurrency=width, max_batch_workers=width, **options)
    print(f"{summary.tasks} tasks: reward {summary.mean_reward:.3f}, interval {summary.interval}")


if __name__ == "__main__":
    main()
