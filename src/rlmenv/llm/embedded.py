"""This module chooses the embedded model, which runs when the user names none, to fit the free memory."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from rlmenv.llm.quantized import QUANTIZING_PACKAGES
from rlmenv.llm.weights import is_downloaded, missing_packages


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
    fitting = (each for each in _CANDIDATES if memory is None or memory >= each.memory_gb * 10**9)
    chosen = next((each for each in fitting if not missing_packages(*each.packages)), _CANDIDATES[-1])
    model, size = chosen.spec.partition(":")[2], f"{chosen.download_gb} GB"
    download = f"{size}, already downloaded" if is_downloaded(model) else f"a one-time download of {size}"
    notice = (
        f"No model was chosen, so {model} runs on this machine ({download}). It is a small model and is often wrong. "
        "For a strong one, pass --model openai:NAME or --model anthropic:NAME, or set RLMENV_MODEL."
    )
    return EmbeddedChoice(chosen.spec, notice)


def available_memory(root: Path = Path("/")) -> int | None:
    """Return the bytes that this process could still use, under the machine's limit and its cgroups'."""
    return min([*_machine_room(root), *_cgroup_room(root)], default=None)


def _machine_room(root: Path) -> list[int]:
    with contextlib.suppress(OSError, KeyError, ValueError):
        return [_counters(root / "proc/meminfo")["MemAvailable:"] * 1024]
    with contextlib.suppress(OSError, ValueError):
        return [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    return []


def _cgroup_room(root: Path) -> list[int]:
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return []
    room = []
    for _, controllers, group in memberships:
        if not controllers:
            mount, limit, used, prefix = "sys/fs/cgroup", "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, limit, used, prefix = (
                "sys/fs/cgroup/memory",
                "memory.limit_in_bytes",
                "memory.usage_in_bytes",
                "total_",
            )
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (root / mount / level for level in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # No such group here, or a limit of "max".
                free = int((folder / limit).read_text()) - int((folder / used).read_text())
                stat = _counters(folder / "memory.stat") if (folder / "memory.stat").exists() else {}
                # Cached files count as used, but give way on demand.
                room.append(free + stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0))
    return room


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
