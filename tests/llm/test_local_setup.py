"""What a local model needs before it loads. None of this imports torch."""

import sys

import pytest
from huggingface_hub.errors import RemoteEntryNotFoundError

from rlmenv import ConfigError, load_model
from rlmenv.llm import embedded
from rlmenv.llm.embedded import available_memory, embedded_model
from rlmenv.llm.weights import download_weights, is_downloaded

GB = 10**9


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ConfigError, match=r'torch.*pip install "\.\[local\]"'):
        load_model("local:owner/name")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ConfigError, match=r'onnxruntime.*pip install "\.\[local\]"'):
        load_model("quantized:owner/name")


@pytest.mark.parametrize(
    ("name", "problem"), [("", "no config.json"), ("missing", "neither a model folder"), ("m.gguf", "llama-server")]
)
def test_a_bad_path_is_refused_without_asking_the_hub(tmp_path, name, problem):
    with pytest.raises(ConfigError, match=problem):
        load_model(f"local:{tmp_path / name}")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The files that a scripted hub offers. Downloads land in `tmp_path`."""
    offered = {}

    class Missing(RemoteEntryNotFoundError):
        __init__ = Exception.__init__

    def download(_, name):
        if name not in offered:
            raise Missing(name)
        (tmp_path / name).write_text(offered[name])
        return str(tmp_path / name)

    def cached(_, name):
        return str(tmp_path / name) if (tmp_path / name).exists() else None

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", cached)
    return offered


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": "", "generation_config.json": "{}"},
        {"model.safetensors.index.json": '{"weight_map": {"a": "first", "b": "second"}}', "first": "", "second": ""},
    ],
)
def test_a_download_is_whole_with_weights_end_tokens_and_tokenizer(hub, tmp_path, files):
    hub.update(files)
    download_weights("owner/name")
    assert {path.name for path in tmp_path.iterdir()} == set(files)
    assert not is_downloaded("owner/name")
    (tmp_path / "tokenizer.json").touch()
    assert is_downloaded("owner/name")


def test_a_model_without_safetensors_says_so(hub):
    hub["pytorch_model.bin"] = ""
    with pytest.raises(FileNotFoundError, match="no safetensors"):
        download_weights("owner/name")


@pytest.mark.parametrize(
    ("memory", "missing", "downloaded", "spec", "phrase"),
    [
        (5 * GB, [], False, "quantized:HuggingFaceTB/SmolLM3-3B", "download of 6.2 GB"),
        (None, [], True, "quantized:HuggingFaceTB/SmolLM3-3B", "already downloaded"),
        (3 * GB, [], False, "local:HuggingFaceTB/SmolLM2-360M-Instruct", "download of 0.7 GB"),
        (16 * GB, ["onnxruntime"], False, "local:HuggingFaceTB/SmolLM2-1.7B-Instruct", "download of 3.4 GB"),
        (5 * GB, ["onnxruntime"], False, "local:HuggingFaceTB/SmolLM2-360M-Instruct", "download of 0.7 GB"),
    ],
)
def test_the_embedded_model_fits_the_machine_and_explains_itself(
    monkeypatch, memory, missing, downloaded, spec, phrase
):
    monkeypatch.setattr(embedded, "available_memory", lambda: memory)
    monkeypatch.setattr(embedded, "missing_packages", lambda *names: [name for name in names if name in missing])
    monkeypatch.setattr(embedded, "is_downloaded", lambda _: downloaded)
    choice = embedded_model()
    assert choice.spec == spec
    assert all(part in choice.notice for part in (phrase, "small model", "--model"))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 1_024_000),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"}, 1_024_000),
        (
            {
                "proc/self/cgroup": "0::/parent/own",
                "sys/fs/cgroup/parent/own/memory.max": "max",
                "sys/fs/cgroup/parent/memory.max": "5000",
                "sys/fs/cgroup/parent/memory.current": "4000",
                "sys/fs/cgroup/parent/memory.stat": "anon 1500\ninactive_file 2500",
            },
            3500,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/x\n4:memory:/container",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000",
            },
            4000,
        ),
    ],
)
def test_available_memory_obeys_cgroups(tmp_path, files, expected):
    for name, text in {"proc/meminfo": "MemTotal: 2000 kB\nMemAvailable: 1000 kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_memory(tmp_path) == expected
