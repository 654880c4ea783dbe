"""Downloads go to a mock hub on loopback."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from ntransformer.errors import ModelError, StorageError
from ntransformer.formats.convert import convert
from ntransformer.formats.gguf import open_model
from ntransformer.formats.sources import CACHE_FOLDER, DEFAULT_MODEL, resolve
from tests.models.checkpoints import LLAMA31, copy_checkpoint, edit_json

COMMIT = "1" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, path = self.server, urlsplit(self.path).path
        status, code = hub.refusal or (200, "")
        if path == f"/api/models/{DEFAULT_MODEL}":
            siblings = [{"rfilename": name} for name in hub.files]
            body = json.dumps({"id": DEFAULT_MODEL, "sha": COMMIT, "siblings": siblings}).encode()
        elif path.startswith(f"/{DEFAULT_MODEL}/resolve/{COMMIT}/"):
            body = hub.files[path.rpartition("/")[2]]
        else:
            status, code, body = 404, "RepoNotFound", b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.server.fetched.append(self.path.rpartition("/")[2])
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


def point_at(port, monkeypatch):
    """The client derives both of these from HF_ENDPOINT when it is imported."""
    endpoint = f"http://127.0.0.1:{port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {file.name: file.read_bytes() for file in LLAMA31.iterdir()}
    server.fetched, server.refusal = [], None
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    point_at(server.server_port, monkeypatch)
    look_up, strays = socket.getaddrinfo, []

    def loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            strays.append(host)
            raise OSError(f"{host} is not the mock hub")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    assert not strays


def stored(cache):
    return sorted(path.name for path in (cache / CACHE_FOLDER).glob("[!.]*"))


def test_the_default_model_is_fetched_converted_and_kept(hub, tmp_path, capfd):
    reports = []
    path = resolve(None, lambda *report: reports.append(report), tmp_path)
    assert open_model(path).tensors["blk.0.attn_q.weight"].type.name == "Q8_0"
    assert stored(tmp_path) == [path.name]
    size = len(hub.files["model.safetensors"])
    assert reports[0] == ("download", 0, size)
    assert [stage for stage, done, total in reports if done == total] == ["download", "convert"]
    assert capfd.readouterr() == ("", "")


def test_a_download_reports_as_it_goes(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 50_000)
    reports = []
    resolve(None, lambda *report: reports.append(report), tmp_path)
    amounts = [done for stage, done, _ in reports if stage == "download"]
    assert amounts == sorted(amounts)
    assert len(set(amounts)) > 4


def test_a_warm_cache_needs_no_network_and_no_heavy_import(hub, tmp_path):
    path = resolve(None, cache=tmp_path / "ntransformer")
    script = (
        "import sys; from ntransformer.formats.sources import resolve; print(resolve(None));"
        "print(sorted({'huggingface_hub', 'gguf', 'tokenizers'} & set(sys.modules)))"
    )
    settings = {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    settings |= {"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": constants.ENDPOINT}
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | settings)
    assert output.decode().splitlines() == [str(path), "[]"]


def test_first_runs_at_once_share_one_download(hub, tmp_path):
    with ThreadPoolExecutor(3) as runs:
        (path,) = set(runs.map(lambda run: resolve(None, cache=tmp_path), range(3)))
    assert hub.fetched.count("model.safetensors") == 1
    assert open_model(path).tensors


def test_an_interrupted_conversion_resumes_without_a_download(hub, tmp_path):
    def interrupt(stage, done, total):
        if stage == "convert" and done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resolve(None, interrupt, tmp_path)
    assert not list(tmp_path.rglob("*.gguf*"))
    assert open_model(resolve(None, cache=tmp_path)).tensors
    assert hub.fetched.count("model.safetensors") == 1


def test_a_damaged_cache_and_the_leavings_of_a_killed_run_are_replaced(hub, tmp_path):
    path = resolve(None, cache=tmp_path)
    os.truncate(path, 50_000)
    path.with_name(path.name + ".0123abcd.partial").touch()
    assert open_model(resolve(None, cache=tmp_path)).tensors
    assert stored(tmp_path) == [path.name]


def test_a_bad_download_is_not_kept(hub, tmp_path):
    sound = hub.files["model.safetensors"]
    hub.files["model.safetensors"] = b"<html>Sign in to this network</html>"
    with pytest.raises(ModelError, match="HTML"):
        resolve(None, cache=tmp_path)
    hub.files["model.safetensors"] = sound
    assert open_model(resolve(None, cache=tmp_path)).tensors


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((403, ""), r"refused \(HTTP 403\)"),
        ((403, "GatedRepo"), "gated.*hf auth login"),
        ((404, "RepoNotFound"), "no such repository"),
        ((503, ""), "HTTP 503. Try again later"),
    ],
)
def test_refusals(hub, tmp_path, refusal, message):
    hub.refusal = refusal
    with pytest.raises(ModelError, match=f"Cannot download {DEFAULT_MODEL}: .*{message}"):
        resolve(None, cache=tmp_path)


def test_no_connection(hub, tmp_path, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(deaf.getsockname()[1], monkeypatch)
        with pytest.raises(ModelError, match=r"connection failed.*Check the network"):
            resolve(None, cache=tmp_path)


def test_offline_mode(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        resolve(None, cache=tmp_path)


def test_a_full_disk_is_noticed_before_the_weights_are_fetched(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(StorageError, match="Free some space"):
        resolve(None, cache=tmp_path)
    assert "model.safetensors" not in hub.fetched


def test_a_cache_that_cannot_be_written(hub, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match=r"Cannot write the cache.*XDG_CACHE_HOME"):
        resolve(None, cache=tmp_path / "file")


def test_convert_takes_a_repository(hub, tmp_path):
    model = open_model(convert(DEFAULT_MODEL, tmp_path / "m.gguf"))
    assert model.metadata["general.name"] == "SmolLM2-360M-Instruct"


def test_an_unsupported_repository_is_refused_before_its_weights(hub, tmp_path):
    hub.files["config.json"] = b'{"model_type": "gpt2"}'
    with pytest.raises(ModelError, match="model_type is 'gpt2'"):
        convert(DEFAULT_MODEL, tmp_path / "m.gguf")
    assert "model.safetensors" not in hub.fetched


def test_a_folder_is_converted_again_only_when_it_changes(tmp_path):
    folder = copy_checkpoint(tmp_path / "my model")
    first = resolve(folder, cache=tmp_path)
    assert resolve(str(folder), lambda *report: pytest.fail("converted twice"), tmp_path) == first
    edit_json(folder / "config.json", max_position_embeddings=512)
    second = resolve(folder, cache=tmp_path)
    assert open_model(second).metadata["llama.context_length"] == 512
    assert stored(tmp_path) == [second.name]


def test_a_path_is_only_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert resolve("~/a b.gguf") == tmp_path / "a b.gguf"


@pytest.mark.parametrize("name", ["hf:owner/repo:Q4_K_M", "ollama:llama3", ""])
def test_other_names_are_refused(name):
    with pytest.raises(ModelError, match=r"Pass .*GGUF"):
        resolve(name)
