"""Load a model for training or for testing, on the best device that there is."""

import contextlib
import ctypes
from typing import Any

from rlmenv.llm.local import load_error
from rlmenv.llm.local_files import resolve_source
from rlmenv.llm.local_model import best_device, best_dtype, fetch

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def load_for_testing(model: str) -> tuple[Any, Any]:
    """The model and its tokenizer, in the precision in which `rlmenv ask` runs it."""
    from rlmenv.train.attention import GROUPED

    loaded, tokenizer = _load(model, dtype=best_dtype(best_device()))
    if best_device() == "cpu" and loaded.config._attn_implementation == "sdpa":
        loaded.set_attn_implementation(GROUPED)
    return loaded, tokenizer


def load_for_training(model: str) -> tuple[Any, Any]:
    """The model in full precision, and its tokenizer. The embeddings stay fixed: a short run meets few of them."""
    # On a CPU the fused attention kernel's backward pass is several times slower than the plain one's.
    loaded, tokenizer = _load(model, dtype="float32", attn_implementation="eager" if best_device() == "cpu" else None)
    loaded.get_input_embeddings().requires_grad_(False)
    return loaded, tokenizer


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks in this process. Mapping each tensor afresh takes a third of a CPU's step."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        for option, value in ((_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1), (_M_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)


def _load(model: str, **options: Any) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM

    source = resolve_source(model)
    try:
        tokenizer = fetch(source)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source, local_files_only=True, trust_remote_code=False, **options
        )
    except Exception as error:
        raise load_error(model, error) from error
    return loaded.to(best_device()).eval(), tokenizer
