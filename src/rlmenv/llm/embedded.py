"""This module chooses the embedded model, which runs when the user names none, to fit the free memory."""

from dataclasses import dataclass

from rlmenv.llm.quantized import QUANTIZING_PACKAGES
from rlmenv.llm.weights import is_downloaded, missing_packages
from rlmenv.memory import available_memory


@dataclass(frozen=True, slots=True)
class _Candidate:
    spec: str
    download_gb: float
    memory_gb: float
    packages: tuple[str, ...] = ()


# The best comes first. The second serves a `local` extra that was installed before it had ONNX Runtime.
_CANDIDATES = (
    _Candidate("quantized:HuggingFaceTB/SmolLM3-3B", 6.2, 4, QUANTIZING_PACKAGES),
    _Candidate("local:HuggingFaceTB/SmolLM2-1.7B-Instruct", 3.4, 10),
    _Candidate("local:HuggingFaceTB/SmolLM2-360M-Instruct", 0.7, 0),
)


@dataclass(frozen=True, slots=True)
class EmbeddedChoice:
    """A choice holds the embedded model's string, and a notice that tells the user about it."""

    spec: str
    notice: str


def embedded_model() -> EmbeddedChoice:
    """Choose the embedded model. Nothing is downloaded or loaded."""
    memory = available_memory()
    fitting = (each for each in _CANDIDATES if memory >= each.memory_gb * 10**9)
    chosen = next((each for each in fitting if not missing_packages(*each.packages)), _CANDIDATES[-1])
    model, size = chosen.spec.partition(":")[2], f"{chosen.download_gb} GB"
    download = f"{size}, already downloaded" if is_downloaded(model) else f"a one-time download of {size}"
    notice = (
        f"No model was chosen, so {model} runs on this machine ({download}). It is a small model and is often wrong. "
        "For a strong one, pass --model openai:NAME or --model anthropic:NAME, or set RLMENV_MODEL."
    )
    return EmbeddedChoice(chosen.spec, notice)
