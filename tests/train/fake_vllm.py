"""Stand-ins for vLLM, which has no CPU build. They follow its 0.36 source, and sample from a transformers model.

`FakeLLM` is the engine in a trainer's process, and `server_app` puts it behind the routes that TRL calls. Under
`standing_in`, TRL's own code drives both, but weights reach the server over HTTP and not through NCCL.
"""

import contextlib
import os
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

from fastapi import Body, FastAPI, HTTPException, Request

WINDOW = 256


@dataclass
class SamplingParams:
    """The fields of vLLM's that anything here sends. Any other is refused."""

    max_tokens: int = 16
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    n: int = 1
    seed: int | None = None
    stop: list | None = None
    stop_token_ids: list | None = None
    logprobs: int | None = None
    skip_special_tokens: bool = True


class FakeLLM:
    """`calls` has the settings of each reply. Of the settings, it applies the temperature, `top_k` and the limits."""

    def __init__(self, model, **_):
        import torch
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.model, self.tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
        self.model_config, self.asleep, self.calls = SimpleNamespace(max_model_len=WINDOW), set(), []
        runner = SimpleNamespace(model_runner=SimpleNamespace(model=self))
        self.llm_engine = SimpleNamespace(model_executor=SimpleNamespace(driver_worker=runner))
        self._random = torch.Generator().manual_seed(0)

    def load_weights(self, weights):
        assert "weights" not in self.asleep
        for name, weight in weights:
            self.model.get_parameter(name).data.copy_(weight)

    def sleep(self, level):
        assert level == 2  # This level discards the weights.
        self.asleep = {"weights", "kv_cache"}
        for weight in self.model.parameters():
            weight.data.zero_()

    def wake_up(self, tags):
        self.asleep -= set(tags)

    def reset_prefix_cache(self):
        """It keeps none."""

    def generate(self, prompts, sampling_params, use_tqdm):
        pairs = zip(prompts, sampling_params, strict=True)
        return [SimpleNamespace(outputs=[self.reply(prompt["prompt_token_ids"], each)]) for prompt, each in pairs]

    def reply(self, prompt, settings, model=None):
        import torch

        assert not self.asleep and len(prompt) + settings.max_tokens <= WINDOW
        self.calls.append(settings)
        reply = SimpleNamespace(token_ids=[], logprobs=[], candidates=[], finish_reason="length")
        while len(reply.token_ids) < settings.max_tokens and reply.finish_reason == "length":
            with torch.no_grad():
                logits = (model or self.model)(torch.tensor([prompt + reply.token_ids])).logits[0, -1]
            kept, tokens = (logits / settings.temperature).topk(settings.top_k or len(logits))
            logprobs = kept.log_softmax(-1)  # As under `processed_logprobs`.
            rank = int(torch.multinomial(logprobs.exp(), 1, generator=self._random))
            ranks = [rank, *range(min(settings.logprobs, len(tokens)))]
            reply.token_ids.append(int(tokens[rank]))
            reply.logprobs.append({int(tokens[each]): SimpleNamespace(logprob=float(logprobs[each])) for each in ranks})
            reply.candidates.append(tokens.tolist())
            text = self.tokenizer.decode(reply.token_ids)
            if reply.token_ids[-1] in settings.stop_token_ids or any(each in text for each in settings.stop):
                reply.finish_reason = "stop"
        return reply


def server_app(llm):
    """`app.state.adapters` has each LoRA adapter that was loaded, and `app.state.asked` the model of each request."""
    app = FastAPI()
    adapters, asked = app.state.adapters, app.state.asked = {}, []
    base = llm.model.name_or_path
    config = {
        "model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True, "dtype": "torch.float32"},
        "lora_config": {"max_lora_rank": 16, "max_loras": 8},
        "parallel_config": {"data_parallel_size": 1},
    }
    listing = {"data": [{"id": base, "owned_by": "vllm", "max_model_len": WINDOW, "parent": None}]}
    fixed = {"version": {"version": "0.36.0"}, "server_info": {"vllm_config": config}, "v1/models": listing}
    fixed |= {path: {} for path in ("health", "metrics", "reset_prefix_cache", "pause", "resume")}

    def reply(model, prompt, settings):
        asked.append(model)
        if model != base and model not in adapters:
            raise HTTPException(404, f"The model `{model}` does not exist.")
        return llm.reply(prompt, SamplingParams(**settings), adapters.get(model))

    @app.post("/v1/completions")
    async def completions(body: dict):
        assert body.pop("return_token_ids")
        settings = {
            name: body[name] for name in body.keys() - {"model", "prompt", "return_tokens_as_token_ids", "cache_salt"}
        }
        made = reply(body["model"], body["prompt"], settings)
        logprobs = {
            "token_logprobs": [top[token].logprob for token, top in zip(made.token_ids, made.logprobs, strict=True)],
            "top_logprobs": [{f"token_id:{id}": each.logprob for id, each in top.items()} for top in made.logprobs],
        }
        return {"choices": [{"token_ids": made.token_ids, "logprobs": logprobs, "finish_reason": made.finish_reason}]}

    @app.post("/inference/v1/generate")
    async def generate(body: dict):
        made = reply(body["model"], body["token_ids"], body["sampling_params"])
        tops = [[{"token_id": id, "logprob": each.logprob} for id, each in top.items()] for top in made.logprobs]
        logprobs = {"content": [top[0] | {"top_logprobs": top} for top in tops]}
        return {"choices": [{"token_ids": made.token_ids, "logprobs": logprobs, "sampling_mask": made.candidates}]}

    @app.post("/v1/load_lora_adapter")
    async def load_adapter(lora_name: str = Body(), lora_path: str = Body()):
        from peft import PeftModel

        adapters[lora_name] = PeftModel.from_pretrained(type(llm.model).from_pretrained(base), lora_path)

    @app.post("/update_weights")
    async def update_weights(request: Request):
        from safetensors.torch import load

        llm.load_weights(load(await request.body()).items())

    @app.api_route("/{path:path}", methods=["GET", "POST"], include_in_schema=False)
    async def answer(path: str):
        return fixed[path]

    return app


@contextlib.contextmanager
def standing_in():
    """Have TRL find these stand-ins where it looks for vLLM."""
    from safetensors.torch import save
    from trl.generation import vllm_client, vllm_generation

    def send_weights(client, metadata, named_weights):
        client._post(f"{client.base_url}/update_weights", data=save(dict(named_weights)))

    def is_available(min_version=None):
        return True

    with (
        mock.patch.dict(os.environ),  # TRL sets the variables of a process group for a colocated engine.
        mock.patch.multiple(vllm_generation, create=True, LLM=FakeLLM, is_vllm_available=is_available),
        mock.patch.object(vllm_client, "is_vllm_available", is_available),
        mock.patch.multiple(vllm_client.VLLMClient, init_communicator=mock.Mock(), update_named_params=send_weights),
    ):
        sys.modules["vllm"] = SimpleNamespace(SamplingParams=SamplingParams, __spec__=None)
        try:
            yield
        finally:
            del sys.modules["vllm"]
