"""This module writes a model's safetensors as an ONNX graph with 4-bit weights, holding one tensor at a time.

ONNX Runtime's own builder holds the whole model in float32, which a laptop cannot. The operators of the domain
`com.microsoft` are those of ONNX Runtime's docs/ContribOperators.md.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from safetensors import safe_open

from rlmenv.run_folder import replace_file

_MICROSOFT = "com.microsoft"
_BLOCK = 32  # This many neighbouring weights share a scale and a zero.
_ROWS_AT_ONCE = 64  # They fit a processor's cache.
_COMPUTE_IN_INT8 = 4
_PAGE_BYTES = 4096
_EMBEDDINGS = "model.embed_tokens.weight"


def unsupported_part(config: Any) -> str | None:
    """Name what the graph cannot express of a transformers configuration, if there is anything."""
    if config.model_type not in ("llama", "smollm3"):
        return f"the architecture {config.model_type!r}"
    problems = {
        "weights that are quantized already": getattr(config, "quantization_config", None),
        "scaled positions": config.rope_parameters["rope_type"] != "default",
        "heads or layers of an odd width": head_size(config) % 16
        or (config.hidden_size | config.intermediate_size) % _BLOCK,
        "biases": config.attention_bias or config.mlp_bias,
        "a sliding window": "sliding_attention" in (getattr(config, "layer_types", None) or ()),
        f"the activation {config.hidden_act!r}": config.hidden_act != "silu",
    }
    return next((name for name, is_there in problems.items() if is_there), None)


def head_size(config: Any) -> int:
    """Give the width of one attention head."""
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def export(config: Any, weights: Sequence[Path], window: int, target: Path) -> None:
    """Write the graph to `target`, and its weights beside it. `target` appears only when both are whole.

    The graph takes `ids`, the `length` of the text with them, and `past.N` for each layer's keys and values. It gives
    the last token's `logits`, and `present.N`.
    """
    with target.with_suffix(".data").open("wb") as data:
        graph = _Graph(config, weights, data)
        model = graph.build(window)
    replace_file(target, [model.SerializeToString()])


def quantize(matrix: Any, bits: int) -> tuple[Any, Any, Any]:
    """Give a matrix as levels, scales and zeros, in blocks along its rows. A weight is `(level - zero) * scale`."""
    blocks, top = matrix.astype(np.float32).reshape(len(matrix), -1, _BLOCK), 2**bits - 1
    low, high = blocks.min(-1, keepdims=True, initial=0), blocks.max(-1, keepdims=True, initial=0)
    step = np.maximum(high - low, 1e-12) / top
    zeros = np.rint(-low / step)
    steps = np.rint(blocks / step).clip(-zeros, top - zeros)
    # Once the levels are chosen, least squares gives a closer scale than the block's range did.
    scales = np.einsum("rbk,rbk->rb", blocks, steps) / np.einsum("rbk,rbk->rb", steps, steps).clip(min=1)
    return (steps + zeros).astype(np.uint8), scales, zeros[..., 0].astype(np.uint8)


def _pack(levels: Any, bits: int) -> Any:
    """Put two 4-bit levels in each byte, the first in its lower half."""
    if bits == 8:
        return levels
    if levels.shape[-1] % 2:
        levels = np.pad(levels, [(0, 0), (0, 1)])
    return levels[..., ::2] | levels[..., 1::2] << 4


def _open(file: Path) -> Any:
    return safe_open(file, "numpy")  # Importing onnx has taught NumPy bfloat16.


class _Graph:
    """The nodes of a decoder. Each method adds some, and gives the name of their result."""

    def __init__(self, config: Any, weights: Sequence[Path], data: BinaryIO) -> None:
        self._config = config
        self._files = {name: file for file in weights for name in _open(file).keys()}  # noqa: SIM118
        self._data = data
        self._nodes: list[Any] = []
        self._tensors: list[Any] = []

    def build(self, window: int) -> Any:
        config, size = self._config, head_size(self._config)
        angles = np.outer(np.arange(window), config.rope_parameters["rope_theta"] ** (-np.arange(0, size, 2) / size))
        rotation = [self._store(wave(angles).astype(np.float32)) for wave in (np.cos, np.sin)]
        lengths = [self._node("Sub", "length", self._constant([1], np.int32)), "length"]

        rows = self._node("Gather", self._store(self._read(_EMBEDDINGS).astype(np.float16)), "ids")
        hidden = self._node("Cast", rows, to=TensorProto.FLOAT)
        for layer in range(config.num_hidden_layers):
            hidden = self._node("Add", hidden, self._attention(hidden, layer, [*lengths, *rotation]))
            hidden = self._node("Add", hidden, self._feed_forward(hidden, layer))
        last = self._norm(self._node("Gather", hidden, self._constant(-1, np.int64), axis=1), "model.norm")
        head = "model.embed_tokens" if config.tie_word_embeddings else "lm_head"
        self._nodes.append(helper.make_node("Identity", [self._linear(last, head, bits=8)], ["logits"]))

        value, states = helper.make_tensor_value_info, range(2 * config.num_hidden_layers)
        shape = [1, config.num_key_value_heads, "room", size]
        inputs = [value("ids", TensorProto.INT64, [1, "new"]), value("length", TensorProto.INT32, [1])]
        inputs += [value(f"past.{number}", TensorProto.FLOAT, shape) for number in states]
        outputs = [value("logits", TensorProto.FLOAT, [1, config.vocab_size])]
        outputs += [value(f"present.{number}", TensorProto.FLOAT, shape) for number in states]
        graph = helper.make_graph(self._nodes, "decoder", inputs, outputs, self._tensors)
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid(_MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)

    def _attention(self, hidden: str, layer: int, positions: list[str]) -> str:
        config, name, states = self._config, f"model.layers.{layer}", (2 * layer, 2 * layer + 1)
        normed = self._norm(hidden, f"{name}.input_layernorm")
        # Keys and values are a fortieth of the weights, and suffer most from rounding.
        bits = {"q": 4, "k": 8, "v": 8}
        projected = [self._linear(normed, f"{name}.self_attn.{part}_proj", bits[part]) for part in "qkv"]
        self._nodes.append(
            helper.make_node(
                "GroupQueryAttention",
                [*projected, *(f"past.{number}" for number in states), *positions],
                [name, *(f"present.{number}" for number in states)],
                domain=_MICROSOFT,
                num_heads=config.num_attention_heads,
                kv_num_heads=config.num_key_value_heads,
                # Despite its name, this list has a 1 for each layer that does rotate.
                do_rotary=int(config.no_rope_layers[layer]) if config.model_type == "smollm3" else 1,
            )
        )
        return self._linear(name, f"{name}.self_attn.o_proj")

    def _feed_forward(self, hidden: str, layer: int) -> str:
        name = f"model.layers.{layer}"
        normed = self._norm(hidden, f"{name}.post_attention_layernorm")
        gate, up = (self._linear(normed, f"{name}.mlp.{part}_proj") for part in ("gate", "up"))
        opened = self._node("Mul", gate, self._node("Sigmoid", gate))
        return self._linear(self._node("Mul", opened, up), f"{name}.mlp.down_proj")

    def _norm(self, hidden: str, name: str) -> str:
        scale = self._store(self._read(f"{name}.weight").astype(np.float32))
        return self._node("RMSNormalization", hidden, scale, epsilon=self._config.rms_norm_eps)

    def _linear(self, hidden: str, name: str, bits: int = 4) -> str:
        matrix = self._read(f"{name}.weight")
        parts = [quantize(matrix[row : row + _ROWS_AT_ONCE], bits) for row in range(0, len(matrix), _ROWS_AT_ONCE)]
        levels, scales, zeros = map(np.concatenate, zip(*parts, strict=True))
        stored = [self._store(array) for array in (_pack(levels, bits), scales, _pack(zeros, bits))]
        sizes = {"N": matrix.shape[0], "K": matrix.shape[1], "bits": bits, "block_size": _BLOCK}
        return self._node("MatMulNBits", hidden, *stored, domain=_MICROSOFT, accuracy_level=_COMPUTE_IN_INT8, **sizes)

    def _read(self, name: str) -> Any:
        with _open(self._files[name]) as file:
            return file.get_tensor(name)

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        result = f"value.{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [result], **attributes))
        return result

    def _constant(self, value: Any, dtype: Any) -> str:
        return self._node("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def _store(self, array: Any) -> str:
        """Append an array to the weights' file, at the start of a page so that it can be mapped."""
        self._data.write(bytes(-self._data.tell() % _PAGE_BYTES))
        place = {"location": Path(self._data.name).name, "offset": self._data.tell(), "length": array.nbytes}
        self._data.write(np.ascontiguousarray(array).data)
        tensor = TensorProto(name=f"weight.{len(self._tensors)}", dims=array.shape, data_location=TensorProto.EXTERNAL)
        tensor.data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._tensors.append(tensor)
        return str(tensor.name)
