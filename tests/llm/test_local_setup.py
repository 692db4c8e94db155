"""What a local model needs before it loads. None of this imports torch."""

import functools
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from rlmenv import ConfigError, load_model
from rlmenv.llm import embedded
from rlmenv.llm.embedded import embedded_model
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


@pytest.fixture(params=[{"X-Error-Code": "EntryNotFound"}, {}], ids=["hub", "mirror"])
def hub(request, monkeypatch, tmp_path):
    """The files that a hub on loopback offers, each as its text or as a status. Downloads land under `tmp_path`."""
    offered = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            file = offered.get(name, 404)
            status, body = (200, file.encode()) if isinstance(file, str) else (file, b"")
            headers = request.param if status == 404 else {"ETag": sha1(body).hexdigest(), "X-Repo-Commit": "a" * 40}
            self.send_response(status)
            for header in {**headers, "Content-Length": len(body)}.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=url, token=False)
        monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        yield offered
        server.shutdown()


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": "0", "generation_config.json": "{}"},
        {"model.safetensors.index.json": '{"weight_map": {"a": "first", "b": "second"}}', "first": "1", "second": "2"},
    ],
)
def test_a_download_is_whole_with_weights_end_tokens_and_tokenizer(hub, tmp_path, files):
    hub.update(files)
    download_weights("owner/name")
    (folder,) = tmp_path.glob("*/snapshots/*")
    assert {path.name: path.read_text() for path in folder.iterdir()} == files
    assert not is_downloaded("owner/name")
    (folder / "tokenizer.json").touch()
    assert is_downloaded("owner/name")


def test_a_model_without_safetensors_says_so(hub):
    hub["pytorch_model.bin"] = "0"
    with pytest.raises(FileNotFoundError, match="no safetensors"):
        download_weights("owner/name")


def test_a_file_that_the_hub_refuses_is_not_taken_for_missing(hub):
    hub.update({"model.safetensors": "0", "generation_config.json": 403})
    with pytest.raises(LocalEntryNotFoundError):
        download_weights("owner/name")


@pytest.mark.parametrize(
    ("memory", "missing", "downloaded", "spec", "phrase"),
    [
        (5 * GB, [], False, "quantized:HuggingFaceTB/SmolLM3-3B", "download of 6.2 GB"),
        (5 * GB, [], True, "quantized:HuggingFaceTB/SmolLM3-3B", "already downloaded"),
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
