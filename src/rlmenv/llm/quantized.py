"""This module holds the client of a local model at 4 bits, and keeps the converted weights between runs."""

import logging
import shutil
from pathlib import Path
from typing import Any

from rlmenv.context import digest
from rlmenv.errors import ConfigError
from rlmenv.llm.generation import Sampler
from rlmenv.llm.local import LocalClient
from rlmenv.llm.weights import download_model, load_config, require_local_extra, weight_files

logger = logging.getLogger("rlmenv.llm")

QUANTIZING_PACKAGES = ("onnx", "onnxruntime")

_LONGEST_WINDOW = 8192  # For SmolLM3-3B that is 1.2 GB of attention state, and minutes of reading on a CPU.
_EXPORT_VERSION = 1  # Raise it when `export` changes, so that stored graphs are made again.


class QuantizedClient(LocalClient):
    """This client runs a Llama or SmolLM3 model at 4 bits on the CPU, under ONNX Runtime.

    It converts the published weights on first use, and keeps the result in Hugging Face's cache. It takes the options
    of `LocalClient` but for `device` and `dtype`. The model does not think unless `thinking` says so.
    """

    def __init__(self, model: str, **options: Any) -> None:
        if options.get("device") or options.get("dtype"):
            raise ConfigError("A quantized model runs on the CPU at 4 bits. Leave out device and dtype, or use local:.")
        require_local_extra(*QUANTIZING_PACKAGES)
        super().__init__(model, **options)
        self.endpoint = "quantized"

    def _fetch(self) -> Any:
        from rlmenv.llm.onnx_export import unsupported_part

        config = load_config(self._source)
        if part := unsupported_part(config):
            raise ConfigError(
                f"{self.model} cannot be quantized here, because it has {part}. Use local:{self.model}, or serve it "
                "with llama.cpp or Ollama and give that server's base URL."
            )
        tokenizer = download_model(self._source)
        config.max_position_embeddings = min(config.max_position_embeddings, _LONGEST_WINDOW)
        try:
            self._config, self._graph = config, _converted(self.model, config, weight_files(self._source))
        except OSError as error:
            raise ConfigError(
                f"Cannot convert {self.model} to 4 bits ({error}). That needs its safetensors files, and half their "
                "size again in a folder that can be written to. HF_ASSETS_CACHE names another folder."
            ) from error
        return tokenizer

    def _make_sampler(self, tokenizer: Any) -> Sampler:
        from rlmenv.llm.onnx_model import OnnxModel

        model = OnnxModel(self._source, self._config, self._graph)
        return Sampler(model, tokenizer, variables={"enable_thinking": False, **self._options.variables})


def _converted(model: str, config: Any, weights: list[Path]) -> Path:
    """Give the graph for these weights. It is made unless it is stored, and then replaces the model's older ones."""
    from filelock import FileLock
    from huggingface_hub import cached_assets_path

    from rlmenv.llm.onnx_export import export

    home = weights[0].parent.resolve()
    files = [(file.stat().st_size, file.stat().st_mtime_ns) for file in (*weights, home / "config.json")]
    name = f"{home.name}-{digest(home)}" if home == Path(model).expanduser().resolve() else model
    folder = cached_assets_path("rlmenv", "quantized", name)
    graph = folder / digest([_EXPORT_VERSION, home, files]) / "model.onnx"
    with FileLock(folder / "lock"):
        if not graph.exists():
            logger.warning("Converting %s to 4 bits in %s. That is done once, and may take minutes.", model, folder)
            for older in folder.glob("*/"):
                shutil.rmtree(older)
            graph.parent.mkdir()
            export(config, weights, config.max_position_embeddings, graph)
    return graph
