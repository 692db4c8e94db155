"""How far a server's log-probabilities are from those of a float32 forward pass in transformers.

    python benchmarks/samplers.py
    python benchmarks/samplers.py --url http://localhost:8000 --model NAME

Without `--url` it starts llama.cpp on the model, which must then be a SmolLM2. The replies are sampled, so the figures
vary a little. Exits with 1 if a mean gap is over the limit, as it is for a server that ignores the temperature.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from rlmenv.train import ServerSampler
from tests.support.llama_cpp import FULL_PRECISION, forward_pass, llama_server, write_gguf

LIMIT = 0.05
TEMPERATURES = (0.7, 1.0, 1.3)
MAX_TOKENS = 32
QUESTIONS = (
    "What is the capital of France?",
    "Write Python that counts the lines of a file.",
    "Tell me a story.",
    "Repeat this: 你好，世界 🦄🎉",
)
STOP = [". It", "):\n"]


async def measure(title, url, model, tokenizer):
    """Print a row for each temperature, and say whether all are within the limit."""
    means = []
    for temperature in TEMPERATURES:
        sampler, gaps = ServerSampler(url, temperature=temperature), []
        for question in QUESTIONS * 2:
            chat = [{"role": "user", "content": question}]
            text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            prompt = tokenizer.encode(text, add_special_tokens=False)
            sample = await sampler.sample(prompt, max_tokens=MAX_TOKENS, stop=STOP)
            expected = forward_pass(model, prompt + sample.ids, temperature)[len(prompt) - 1 :]
            gaps += [abs(ours - theirs) for ours, theirs in zip(sample.logprobs, expected, strict=True)]
        means.append(statistics.mean(gaps))
        print(f"{title}, temperature {temperature}: {len(gaps)} tokens, mean {means[-1]:.2g}, largest {max(gaps):.2g}")
    return max(means) <= LIMIT


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--url", help="a running server")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the weights that it serves")
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32").requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    if arguments.url:
        return await measure(arguments.url, arguments.url, model, tokenizer)
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        file = write_gguf(model, tokenizer, Path(folder, "model.gguf"))
        for title, flags in {"llama.cpp, float32 cache": FULL_PRECISION, "llama.cpp, default cache": []}.items():
            with llama_server(file, "--ctx-size", 512, *flags) as url:
                passed &= await measure(title, url, model, tokenizer)
    return passed


if __name__ == "__main__":
    sys.exit(0 if asyncio.run(main()) else 1)
