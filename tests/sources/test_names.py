"""hf: names against the mock hub, and ollama: names against a store made here."""

import json
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

import ntransformer
from ntransformer.engine.loading import Source
from ntransformer.errors import ModelError, StorageError
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.sources import download, ollama
from ntransformer.sources.hub_names import choose_files
from ntransformer.sources.resolve import DEFAULT_MODEL, resolve
from tests.formats import raw
from tests.models.checkpoints import LLAMA31
from tests.sources.mock_hub import COMMIT
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.usefixtures("hub")

NAME = "hf:Owner/M-GGUF"
WHOLE = raw.build(tensors=[raw.tensor(sizes=(50_000,))], data=bytes(range(250)) * 800)
SHARDS = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]


@pytest.fixture
def get(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "PAUSES", (0, 0))
    hub.repo, hub.files = "Owner/M-GGUF", {"m-Q4_K_M.gguf": WHOLE, "README.md": b""}
    for number, name in enumerate(SHARDS):
        keys = [raw.key("split.count", 2), raw.key("split.no", number)]
        hub.files[name] = raw.build(keys, [raw.tensor(f"w{number}")])
    return lambda name=NAME, progress=lambda *report: None: resolve(name, progress, tmp_path)


def interrupt(stage, done, total):
    if done:
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("quant", "chosen"),
    [
        ("", "m-Q4_K_M"),
        ("q6_k", "m.Q6_K"),
        ("F16", "m-f16"),
        ("Q4_0", "m_q4_0"),
        ("Q2_K_XL", "m-UD-Q2_K_XL"),
        ("UD-Q2_K_XL", "m-UD-Q2_K_XL"),
        ("IQ4_XS", "m-IQ4_XS-imat"),
        ("m-BF16.gguf", "m-BF16"),
    ],
)
def test_the_quantization_picks_its_file(quant, chosen):
    stems = "m-Q4_K_M m.Q6_K m-Q6_K_L m-f16 m-BF16 mmproj-m-f16 m_q4_0 m-Q4_0_4_4 m-UD-Q2_K_XL"
    stems += " m-IQ4_XS-imat ../m-Q4_K_M /m-Q4_K_M"
    assert choose_files("o/r", quant, [f"{s}.gguf" for s in stems.split()]) == [f"{chosen}.gguf"]


@pytest.mark.parametrize(
    ("quant", "files", "message"),
    [
        ("Q5_K_M", ["m-Q4_K_M.gguf", *SHARDS], "no Q5_K_M.*Q4_K_M, Q8_0"),
        ("Q8_0", ["a-Q8_0.gguf", "b-Q8_0.gguf"], "several.*a-Q8_0, b-Q8_0"),
        ("Q8_0", SHARDS[:1], "only 1 of the 2 shards"),
        ("Q8_0", ["eagle3-m-Q8_0.gguf"], "beside a model.*colon: eagle3-m-Q8_0.gguf"),
    ],
)
def test_a_choice_that_cannot_be_made_lists_what_there_is(quant, files, message):
    with pytest.raises(ModelError, match=message):
        choose_files("o/r", quant, files)


@pytest.mark.parametrize(
    "side",
    [
        "mtp-m",
        "MTP/mtp-m",
        "MTP/m",
        "x/mtp/m",
        "m-eagle3-x",
        "dflash-m",
        "dspark-m",
        "m.mmproj",
        "MMProj-m",
        "imatrix_unsloth",
    ],
)
def test_a_side_file_is_chosen_only_by_its_name(side):
    files = [f"{side}-Q8_0.gguf", "mtp-files/m-MTP-Q8_0.gguf", "imatrix.gguf"]
    for quant in ("", "Q8_0"):
        assert choose_files("o/r", quant, files) == [files[1]]
    for quant in (files[0], f"{side.rpartition('/')[2]}-q8_0"):
        assert choose_files("o/r", quant, files) == [files[0]]
    assert choose_files("o/r", "", [files[0], "model.safetensors"]) == []


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        ("", ["m-Q8_0", "mtp-m-Q4_0"]),
        ("", ["m-IQ4_XS", "m-mtp-Q8_0"]),
        ("", ["m-Q8_0", "MTP/m-Q4_0-MTP"]),
        ("Q8_0", ["m-Q8_0", "mtp-m-Q8_0"]),
        ("Q8_0", ["m-Q8_0", "MTP/m-Q8_0-MTP"]),
        ("Q8_0", ["m-Q8_0", "MTP/Q8_0"]),
        ("Q8_0", ["m-Q8_0", "m-mtp-Q8_0"]),
        ("Q8_0", ["m-MTP-Q8_0", "m-Q4_0"]),
        ("Q8_0", ["m-mtp-Q8_0", "m-Q4_0"]),
        ("Q8_0", ["smtp-Q8_0", "m-Q4_0"]),
        ("", ["m-Q8_0-MTP"]),
        ("MTP/m-Q8_0-MTP.gguf", ["MTP/m-Q8_0-MTP", "m-Q8_0"]),
        ("m-Q8_0-MTP", ["MTP/m-Q8_0-MTP", "m-Q8_0"]),
    ],
)
def test_the_first_of_these_is_the_one_fetched(hub, get, quant, files):
    hub.files = {f"{stem}.gguf": raw.build() for stem in files}
    assert str(get(f"{NAME}:{quant}".rstrip(":"))).endswith(f"m-gguf/{files[0]}.gguf")


@pytest.mark.parametrize("side", ["eagle3-m-Q8_0.gguf", "MTP/m-Q8_0-MTP.gguf"])
def test_a_drafts_quantization_is_not_the_models(hub, get, side):
    hub.files = dict.fromkeys(("m-MXFP4.gguf", side), WHOLE)
    with pytest.raises(ModelError, match=r"no Q8_0.*one of: MXFP4\.$"):
        get(f"{NAME}:Q8_0")


def test_a_draft_that_an_earlier_release_took_for_the_model_is_not_kept_so(hub, get, monkeypatch):
    hub.files = dict.fromkeys(("m-Q8_0.gguf", "mtp-m-Q4_0.gguf"), WHOLE)
    with monkeypatch.context() as earlier:
        earlier.setattr("ntransformer.sources.hub_names.is_passed_over", lambda *names: False)
        draft = get()
    assert (draft.name, get().name, draft.exists()) == ("mtp-m-Q4_0.gguf", "m-Q8_0.gguf", True)


def test_a_draft_is_fetched_beside_its_model(hub, get):
    hub.files["mtp-m-Q4_K_M.gguf"] = raw.build()
    assert (get().name, get(f"{NAME}:mtp-m-Q4_K_M").name) == ("m-Q4_K_M.gguf", "mtp-m-Q4_K_M.gguf")


def test_a_model_is_fetched_once_and_then_needs_no_hub(hub, get, monkeypatch, capfd):
    reports = []
    path = get(progress=lambda *report: reports.append(report))
    assert (path.name, path.read_bytes()) == ("m-Q4_K_M.gguf", WHOLE)
    assert [reports[0], reports[-1]] == [("download", n, len(WHOLE)) for n in (0, len(WHOLE))]
    hub.fetched.clear()
    assert (get(), hub.fetched, capfd.readouterr()) == (path, [], ("", ""))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert get(f"{NAME}:q4_k_m") == path
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        get(f"{NAME}:Q8_0")


def test_every_shard_is_fetched_and_a_lost_one_again(hub, get):
    model = open_model(get(f"{NAME}:Q8_0"))
    assert list(model.tensors) == ["w0", "w1"]
    model.paths[1].unlink()
    assert open_model(get(f"{NAME}:Q8_0")).paths == model.paths
    assert [hub.fetched.count(path.name) for path in model.paths] == [1, 2]


@pytest.mark.parametrize("ranges", [True, False])
def test_an_interrupted_download_goes_on_where_it_stopped(hub, get, tmp_path, ranges):
    with pytest.raises(KeyboardInterrupt):
        get(progress=interrupt)
    assert not list(tmp_path.rglob("*.gguf"))
    (partial,) = tmp_path.rglob("*.incomplete")
    kept, hub.ranges = partial.stat().st_size, ranges
    assert 0 < kept < len(WHOLE)
    assert get().read_bytes() == WHOLE
    assert hub.starts == ([0, kept] if ranges else [0])


def test_two_revisions_are_not_spliced(hub, get, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        get(progress=interrupt)
    hub.files["m-Q4_K_M.gguf"] = newer = WHOLE.replace(b"\x63", b"\x64")
    assert get().read_bytes() == newer
    assert not list(tmp_path.rglob("*.incomplete"))


def test_a_connection_that_keeps_dropping(hub, get):
    hub.hang_up_after = 0
    with pytest.raises(ModelError, match="connection failed"):
        get()
    hub.hang_up_after = 40_000
    assert get().read_bytes() == WHOLE


def test_a_damaged_download_is_not_kept(hub, get):
    hub.spoil = lambda data: data[:-1] + b"?"
    with pytest.raises(ModelError, match="checksum"):
        get()
    hub.spoil = bytes
    assert get().read_bytes() == WHOLE


def test_a_gated_repository_takes_the_users_token(hub, get, monkeypatch):
    hub.token = "made-up"
    with pytest.raises(ModelError, match=r"gated.*hf auth login"):
        get()
    monkeypatch.setenv("HF_TOKEN", hub.token)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    assert get().read_bytes() == WHOLE


def test_a_full_disk_is_noticed_first(hub, get, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(StorageError, match="Free some space"):
        get()
    assert not hub.starts


def test_a_file_in_hugging_faces_own_cache_is_not_fetched_again(hub, get, tmp_path):
    snapshot = tmp_path / "hub/models--Owner--M-GGUF/snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    (snapshot / "m-Q4_K_M.gguf").write_bytes(WHOLE)
    assert get().samefile(snapshot / "m-Q4_K_M.gguf")


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_hugging_faces_own_cache_serves_offline(get, tmp_path, monkeypatch, kind):
    repository = tmp_path / "hub/models--Owner--M-GGUF"
    snapshot = shutil.copytree(LLAMA31, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    if kind == "gguf":
        (snapshot / "m-Q4_K_M.gguf").write_bytes(WHOLE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ("w" if kind == "gguf" else "token_embd.weight") in open_model(get()).tensors
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        get(f"{NAME}:Q6_K")


def test_a_repository_of_safetensors_is_converted(tmp_path):
    model = open_model(resolve(f"hf:{DEFAULT_MODEL}:F16", cache=tmp_path))
    assert model.tensors["blk.0.attn_q.weight"].type.name == "F16"
    with pytest.raises(ModelError, match=r"holds no GGUF.*-GGUF"):
        resolve(f"hf:{DEFAULT_MODEL}:Q4_K_M", cache=tmp_path)


@pytest.fixture
def pull(tmp_path, monkeypatch):
    monkeypatch.setattr(ollama, "STORES", (str(tmp_path / "absent"), str(tmp_path)))
    (tmp_path / "blobs").mkdir()

    def pull(key, kinds=("template", "model")):
        manifest = tmp_path / "manifests" / key
        manifest.parent.mkdir(parents=True, exist_ok=True)
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{str(n) * 64}"}
            for n, kind in enumerate(kinds)
        ]
        manifest.write_text(json.dumps({"layers": layers}))
        return tmp_path / "blobs" / f"sha256-{'1' * 64}"

    return pull


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("llama3.1", "registry.ollama.ai/library/llama3.1/latest"),
        ("llama3:8b-q4_k_m", "registry.ollama.ai/library/llama3/8b-q4_K_M"),
        ("me/mine:v2", "registry.ollama.ai/me/mine/v2"),
        ("hf.co/Owner/M-GGUF:Q8_0", "hf.co/Owner/M-GGUF/Q8_0"),
    ],
)
def test_ollamas_names(pull, name, key):
    blob = write_tiny(pull(key), layers=1)
    source = Source(f"ollama:{name}")
    assert (source.file.paths, source.name) == ((blob,), name)


def test_ollamas_variable_names_the_store(pull, cli, tmp_path, monkeypatch):
    write_tiny(pull("registry.ollama.ai/library/m/latest"), layers=1)
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(ollama, "STORES", (str(tmp_path / "absent"),))
    with pytest.raises(ModelError, match="No Ollama models"):
        resolve("ollama:m")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    assert cli("tokenize", "-m", "ollama:m", "-p", "?")[0] == "[63]\n"
    with ntransformer.load("ollama:m", device="cpu") as model:
        assert model.tokenize("?") == [63]


@pytest.mark.parametrize(
    ("name", "kinds", "message"),
    [
        ("m", ("template", "model"), "ollama pull m.*choose from: m:8b"),
        ("m:8b", ("template", "model"), "weights of m:8b are missing"),
        ("m:8b", ("adapter", "model"), "LoRA"),
        ("m:8b", (), "no GGUF"),
    ],
)
def test_what_ollama_lacks_is_named(pull, name, kinds, message):
    pull("registry.ollama.ai/library/m/8b", kinds)
    with pytest.raises(ModelError, match=message):
        resolve(f"ollama:{name}")
