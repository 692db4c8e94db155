"""Start llama.cpp's real server on loopback, on a GGUF file that is made here from a model on the hub."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

INSTALLED = Path(sys.prefix) / "llama-cpp"
"""Where `scripts/ensure_llama_cpp.py` installs it, which is inside the virtual environment."""

FULL_PRECISION = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
"""Flags that keep attention in float32, as it is in `forward_pass`."""

_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def find_llama_server():
    """A `llama-server` on PATH, else the one that we installed, else `None`."""
    return shutil.which("llama-server") or shutil.which(INSTALLED / "bin" / "llama-server")


@contextlib.contextmanager
def llama_server(gguf_file, *flags):
    """Serve a model on one thread, and give the base URL. The log is kept beside the model."""
    if (program := find_llama_server()) is None:
        raise FileNotFoundError("llama-server was not found. Run scripts/ensure_llama_cpp.py, or put one on PATH.")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", gguf_file.with_name(f"llama-server-{port}.log")
    command = [program, "--model", gguf_file, "--host", "127.0.0.1", "--port", port, "--threads", 1, *flags]
    with log.open("wb") as output, subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as server:
        try:
            while not _is_ready(url):
                assert server.poll() is None, log.read_text(errors="replace")
                time.sleep(0.1)
            yield url
        finally:
            server.kill()


def _is_ready(url):
    try:
        _NO_PROXY.open(f"{url}/health", timeout=5).close()
    except OSError:
        return False
    return True


def forward_pass(model, ids, temperature=1.0):
    """The log-probability of each id but the first, by a transformers model."""
    import torch

    logits = model(torch.tensor([ids])).logits[0, :-1]
    return (logits / temperature).log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist()


def write_gguf(model, tokenizer, path):
    """Save a transformers Llama that has SmolLM's tokenizer, with its weights as float32."""
    import gguf

    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    special = tokenizer.added_tokens_decoder
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if i in special else "NORMAL"] for i in range(len(tokens))])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():  # This leaves out an output layer that shares the embeddings.
        weights = parameter.detach().float()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weights = weights[_rows_in_pairs(len(weights), config.head_dim)]
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights.numpy())

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _rows_in_pairs(rows, head_size):
    """transformers rotates row i of a head together with row i + half, and llama.cpp rotates neighbouring rows."""
    half = head_size // 2
    return [head + i + offset for head in range(0, rows, head_size) for i in range(half) for offset in (0, half)]
