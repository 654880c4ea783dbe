"""Downloads go to a mock hub on loopback."""

import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from ntransformer.errors import InputError, ModelError, StorageError
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.sources import download
from ntransformer.sources.checkpoints import convert_checkpoint
from ntransformer.sources.resolve import DEFAULT_MODEL, resolve
from ntransformer.sources.store import CACHE_FOLDER
from tests.models.checkpoints import LLAMA31, copy_checkpoint, edit_json
from tests.sources.mock_hub import COMMIT, point_at

pytestmark = pytest.mark.usefixtures("hub")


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
    hub.hang_up_after = 40_000
    monkeypatch.setattr(download, "PAUSES", (0,))
    reports = []
    resolve(None, lambda *report: reports.append(report), tmp_path)
    amounts = [done for stage, done, _ in reports if stage == "download"]
    assert amounts == sorted(amounts)
    assert len(set(amounts)) > 4


def test_a_warm_cache_needs_no_network_and_no_heavy_import(hub, tmp_path):
    path = resolve(None, cache=tmp_path / "ntransformer")
    script = (
        "import sys; from ntransformer.sources.resolve import resolve; print(resolve(None));"
        "print(sorted({'huggingface_hub', 'gguf', 'tokenizers', 'filelock'} & set(sys.modules)))"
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


def test_an_interrupted_download_of_weights_goes_on_where_it_stopped(hub, tmp_path):
    def interrupt(stage, done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        resolve(None, interrupt, tmp_path)
    (partial,) = tmp_path.rglob("*.incomplete")
    kept = partial.stat().st_size
    hub.starts.clear()
    assert open_model(resolve(None, cache=tmp_path)).tensors
    assert kept and hub.starts == [kept]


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


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda source, type="q8_0": convert_checkpoint(str(source), tmp_path / type, type)


def test_convert_fetches_a_repository_once_for_all_types(hub, convert):
    for source, type in (DEFAULT_MODEL, "q8_0"), (f"hf:{DEFAULT_MODEL}", "f16"):
        assert open_model(convert(source, type)).metadata["general.name"] == "SmolLM2-360M-Instruct"
    assert hub.fetched.count("model.safetensors") == 1


def test_convert_uses_what_hugging_faces_own_cache_holds(hub, convert, tmp_path):
    repository = tmp_path / "hub" / f"models--{DEFAULT_MODEL.replace('/', '--')}"
    shutil.copytree(LLAMA31, repository / "snapshots" / COMMIT)
    assert open_model(convert(DEFAULT_MODEL)).tensors
    assert not set(hub.fetched) & set(hub.files)


def test_convert_refuses_what_it_can_before_the_weights_are_fetched(hub, convert, tmp_path):
    with pytest.raises(InputError, match="Cannot convert to"):
        convert(DEFAULT_MODEL, "q4_k_m")
    with pytest.raises(ModelError, match="does not exist"):
        convert(tmp_path / "absent")
    with pytest.raises(ModelError, match="is a file"):
        convert(LLAMA31 / "config.json")
    assert not hub.fetched
    hub.files["config.json"] = b'{"model_type": "gpt2"}'
    with pytest.raises(ModelError, match="model_type is 'gpt2'"):
        convert(DEFAULT_MODEL)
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


@pytest.mark.parametrize("name", ["hf:repo", "hf:../x", "hf:a/b:", "ollama:", "hf.co/a/b", ""])
def test_a_malformed_name_is_refused(name, tmp_path):
    with pytest.raises(ModelError, match=r"Write |Pass "):
        resolve(name, cache=tmp_path)
