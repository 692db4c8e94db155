"""Find a local model's files, in a folder or the Hugging Face cache, without importing torch."""

import contextlib
import importlib.util
import json
import os
from pathlib import Path

from rlmenv.errors import ConfigError

BRIEFING_KEY = "rlmenv_briefing"

_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_GENERATION_CONFIG = "generation_config.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def require_local_extra() -> None:
    missing = [name for name in ("torch", "transformers") if importlib.util.find_spec(name) is None]
    if missing:
        raise ConfigError(
            f'A local model needs {" and ".join(missing)}: run `pip install ".[local]"` in the rlmenv folder, '
            "or choose a hosted model."
        )


def resolve_source(model: str) -> str:
    """A model folder's path or a hub id. What is written as a path is never looked up on the hub."""
    folder = os.path.expanduser(model)
    if os.path.isdir(folder):
        if not os.path.isfile(os.path.join(folder, "config.json")):
            raise ConfigError(f"The folder {model!r} has no config.json. Give one written by `save_pretrained`.")
        return folder
    if model.endswith(".gguf"):
        raise ConfigError(f"{model!r} is a GGUF file. Serve it with llama-server and give that server's base URL.")
    if not model or model.startswith((".", "~", "/")) or model.count("/") > 1 or os.path.exists(folder):
        raise ConfigError(f"{model!r} is neither a model folder nor a Hugging Face id such as OWNER/NAME.")
    return model


def declared_briefing(source: str) -> str | None:
    """What the model's config.json, if it is on this machine, says of the prompts that it was trained on."""
    path: object = os.path.join(source, "config.json")
    try:
        if not os.path.isdir(source):
            from huggingface_hub import try_to_load_from_cache

            path = try_to_load_from_cache(source, "config.json")
        declared = json.loads(Path(path).read_bytes()).get(BRIEFING_KEY) if isinstance(path, str) else None
    except (OSError, ValueError, AttributeError, ImportError):
        return None  # Loading the model will say what is wrong.
    return None if declared is None else str(declared)


def is_downloaded(source: str) -> bool:
    """Whether the weights and the tokenizer are on this machine already."""
    if os.path.isdir(source):
        return True
    if importlib.util.find_spec("huggingface_hub") is None:
        return False
    from huggingface_hub import try_to_load_from_cache

    def cached(name: str) -> str | None:
        path = try_to_load_from_cache(source, name)
        return path if isinstance(path, str) else None

    if not any(map(cached, _TOKENIZER_FILES)):
        return False
    if index := cached(_WEIGHTS_INDEX):
        return all(cached(shard) for shard in _shards(index))
    return cached(_WEIGHTS) is not None


def download_weights(source: str) -> None:
    """Fetch the weights on this thread. transformers would use a pool, which Ctrl-C has to wait for."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    with contextlib.suppress(RemoteEntryNotFoundError):
        hf_hub_download(source, _GENERATION_CONFIG)  # Many models name the token that ends a turn only here.
    with contextlib.suppress(RemoteEntryNotFoundError):
        hf_hub_download(source, _WEIGHTS)
        return
    try:
        index = hf_hub_download(source, _WEIGHTS_INDEX)
    except RemoteEntryNotFoundError:
        raise FileNotFoundError("it has no safetensors weights") from None
    for shard in _shards(index):
        hf_hub_download(source, shard)


def _shards(index: str) -> list[str]:
    return sorted(set(json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"].values()))
