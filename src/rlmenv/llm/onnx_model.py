"""This module runs an exported graph under ONNX Runtime, with as much of a transformers model as `Sampler` uses."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from rlmenv.llm.onnx_export import head_size

_GROWTH_TOKENS = 256


class KeysAndValues:
    """The attention state of one text. The graph writes into these arrays, which have room beyond `length`."""

    def __init__(self, config: Any) -> None:
        empty = np.zeros((1, config.num_key_value_heads, 0, head_size(config)), np.float32)
        self.arrays = [empty] * (2 * config.num_hidden_layers)
        self.length = 0

    def extend(self, count: int) -> None:
        """Make room for `count` more tokens."""
        self.length += count
        if (missing := self.length - self.arrays[0].shape[2]) > 0:
            for number, array in enumerate(self.arrays):
                self.arrays[number] = np.pad(array, [(0, 0), (0, 0), (0, missing + _GROWTH_TOKENS), (0, 0)])

    def crop(self, change: int) -> None:
        """Forget the last `-change` tokens."""
        self.length += change


class OnnxModel:
    """A model that reads one text at a time, on the CPU. `config` is the one that the graph was exported with."""

    device = torch.device("cpu")

    def __init__(self, source: str, config: Any, graph: Path) -> None:
        # ONNX Runtime reports its use to Microsoft unless this is set before it starts.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime  # type: ignore[import-untyped]

        self.name_or_path = source
        self.config = config
        try:
            self.generation_config = GenerationConfig.from_pretrained(source, local_files_only=True)
        except OSError:
            self.generation_config = GenerationConfig.from_model_config(config)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])

    def __call__(self, *, use_cache: bool, **inputs: Any) -> Any:
        return self.forward(**inputs)

    def num_parameters(self) -> int:
        """Count the weights of the matrices, which are nearly all."""
        config = self.config
        heads = (config.num_attention_heads + config.num_key_value_heads) * head_size(config)
        layers = config.num_hidden_layers * (2 * heads + 3 * config.intermediate_size)
        return int(config.hidden_size * (layers + config.vocab_size * (1 if config.tie_word_embeddings else 2)))

    def forward(self, input_ids: Any, past_key_values: KeysAndValues | None) -> Any:
        """Add one row of tokens to a state, and give the logits of the next token."""
        state: Any = past_key_values or KeysAndValues(self.config)
        state.extend(input_ids.shape[1])
        length = np.array([state.length], np.int32)
        binding = self._session.io_binding()
        binding.bind_cpu_input("ids", input_ids.numpy())
        binding.bind_cpu_input("length", length)
        binding.bind_output("logits")
        for number, array in enumerate(state.arrays):
            place = ("cpu", 0, array.dtype, array.shape, array.ctypes.data)
            binding.bind_input(f"past.{number}", *place)
            binding.bind_output(f"present.{number}", *place)
        self._session.run_with_iobinding(binding)
        return {"logits": torch.tensor(binding.get_outputs()[0].numpy())[:, None], "past_key_values": state}
