"""This module finds, downloads and loads a local model, for use and for training. Importing it loads no torch."""

import contextlib
import importlib.util
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlmenv.errors import ConfigError, ModelAccessError, install_command

BRIEFING_KEY = "rlmenv_briefing"  # The entry of config.json that names the prompt which a model was trained on.

_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
_GENERATION_CONFIG = "generation_config.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def missing_packages(*names: str) -> list[str]:
    """List those of these packages that are not installed."""
    return [name for name in names if importlib.util.find_spec(name) is None]


def require_local_extra(*others: str) -> None:
    """Raise `ConfigError` unless torch, transformers and the `others` are installed."""
    if missing := missing_packages("torch", "transformers", *others):
        raise ConfigError(
            f"A local model needs {' and '.join(missing)}: run {install_command('local')}, or choose a hosted model."
        )


def resolve_source(model: str) -> str:
    """Return a model folder's path or a hub id. What is written as a path is never looked up on the hub."""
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


def _local_path(source: str, name: str) -> Path | None:
    """Where one of a model's files is on this machine: in the model's folder, or in Hugging Face's cache."""
    if os.path.isdir(source):
        return Path(source, name)
    if missing_packages("huggingface_hub"):
        return None
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(source, name)
    return Path(path) if isinstance(path, str) else None


def declared_briefing(source: str) -> str | None:
    """Return the form of prompt that the model's config.json names, if that file is on this machine."""
    try:
        path = _local_path(source, "config.json")
        declared = json.loads(path.read_bytes()).get(BRIEFING_KEY) if path else None
    except (OSError, ValueError, AttributeError, ImportError):
        return None  # Loading the model will say what is wrong.
    return None if declared is None else str(declared)


def is_downloaded(source: str) -> bool:
    """Return whether the weights and the tokenizer are on this machine already."""
    if os.path.isdir(source):
        return True
    if not any(_local_path(source, name) for name in _TOKENIZER_FILES):
        return False
    index = _local_path(source, _WEIGHTS_INDEX)
    return all(_local_path(source, name) for name in (_shards(index) if index else [_WEIGHTS]))


def weight_files(source: str) -> list[Path]:
    """List the safetensors files of a model that is on this machine."""
    folder = Path(str(_local_path(source, "config.json"))).parent
    index = folder / _WEIGHTS_INDEX
    return [folder / name for name in (_shards(index) if index.exists() else [_WEIGHTS])]


def load_config(source: str) -> Any:
    """Import transformers, and return the model's configuration, which is downloaded if it is missing."""
    with _quietly():
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(source, local_files_only=is_downloaded(source), trust_remote_code=False)


def download_model(source: str) -> Any:
    """Import transformers, download whatever is missing, and return the tokenizer."""
    load_config(source)
    with _quietly():
        from transformers import AutoTokenizer

        downloaded = is_downloaded(source)
        tokenizer = AutoTokenizer.from_pretrained(source, local_files_only=downloaded, trust_remote_code=False)
    if not downloaded:
        download_weights(source)
    return tokenizer


def download_weights(source: str) -> None:
    """Fetch the weights on this thread. transformers would use a pool, which Ctrl-C has to wait for."""
    from huggingface_hub import hf_hub_download

    _download_if_there(source, _GENERATION_CONFIG)  # Many models name the token that ends a turn only here.
    if _download_if_there(source, _WEIGHTS):
        return
    if not (index := _download_if_there(source, _WEIGHTS_INDEX)):
        raise FileNotFoundError("it has no safetensors weights")
    for shard in _shards(index):
        hf_hub_download(source, shard)


def _download_if_there(source: str, name: str) -> str | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    try:
        return hf_hub_download(source, name)
    except EntryNotFoundError as error:
        # A mirror's 404 lacks the hub's own header, so the library reports it as the cause of a lost connection.
        if any(
            isinstance(each, HfHubHTTPError) and each.response.status_code == 404 for each in (error, error.__cause__)
        ):
            return None
        raise


def _shards(index: str | Path) -> list[str]:
    return sorted(set(json.loads(Path(index).read_text(encoding="utf-8"))["weight_map"].values()))


def load_weights(source: str, device: str, **options: Any) -> Any:
    """Load a downloaded model onto `device`, in evaluation mode. `options` go to `from_pretrained`."""
    from transformers import AutoModelForCausalLM

    with _quietly():
        model: Any = AutoModelForCausalLM.from_pretrained(
            source, local_files_only=True, trust_remote_code=False, **options
        )
    return model.to(device).eval()


def load_with_tokenizer(model: str, **options: Any) -> tuple[Any, Any]:
    """Download and load a model onto the best device, all on this thread, and return it with its tokenizer."""
    source = resolve_source(model)
    with loading_errors(model):
        tokenizer = download_model(source)
        return load_weights(source, best_device(), **options), tokenizer


@contextlib.contextmanager
def loading_errors(model: str) -> Iterator[None]:
    """Turn whatever downloading or loading `model` raises into a one-line error that names the fix."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        cause = first_line.partition(". ")[0].rstrip(".")[:300] or type(error).__name__
        if isinstance(error, ImportError):
            raise ConfigError(f"Cannot load {model} ({cause}). Run {install_command('local')}.") from error
        raise ModelAccessError(
            f"Cannot load the local model {model} ({cause}). Check the id or folder and the network; "
            "a gated model needs HF_TOKEN."
        ) from error


def best_device() -> str:
    """Return the fastest device that torch can use here."""
    import torch

    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def best_dtype(device: str) -> str:
    """Choose a precision. bfloat16 halves memory and time per token, but only where the hardware computes in it."""
    import torch

    if device.startswith("cuda"):
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    if device == "cpu":
        has_bfloat16 = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
        return "bfloat16" if has_bfloat16 else "float32"
    return "float16"


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence transformers while it loads, then give the host program its settings back."""
    from transformers.utils import logging as transformers_logging

    logging: Any = transformers_logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
