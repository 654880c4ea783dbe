"""`models`, `models pull` and `models rm`, in a home that is made here."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

import ntransformer
from ntransformer.engine.loading import Source
from ntransformer.formats.quant import Q4_0
from ntransformer.sources.checkpoints import fetch_checkpoint
from ntransformer.sources.resolve import resolve
from ntransformer.sources.store import DEFAULT_MODEL, DEFAULT_NAME, models_folder
from ntransformer.stored import cache_folder
from tests.formats import raw
from tests.models.checkpoints import LLAMA31, copy_checkpoint
from tests.sources.mock_hub import COMMIT
from tests.sources.sparse import write_sparse
from tests.sources.test_names import interrupt
from tests.support.tiny import write_tiny

NAME = "hf:Owner/M-GGUF"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model") / "m.gguf", layers=1).read_bytes()


@pytest.fixture
def published(command, hub, model):
    hub.repo = NAME.removeprefix("hf:")
    hub.files = dict.fromkeys(("m-Q4_K_M.gguf", "Q8_0/m-Q8_0.gguf"), model)
    return hub


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def in_hub_cache(repo, name, data, commit=COMMIT):
    folder = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    put(folder / "refs/main", COMMIT.encode())
    blob = put(folder / "blobs" / hashlib.sha256(data + name.encode()).hexdigest(), data)
    (link := folder / "snapshots" / commit / name).parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(blob)
    return link


def in_ollama(name, data, store=None, kinds=("model",)):
    store, digest = store or Path.home() / ".ollama/models", hashlib.sha256(data).hexdigest()
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        for kind in kinds
    ]
    manifest = store / "manifests/registry.ollama.ai/library" / name.replace(":", "/")
    put(manifest, json.dumps({"layers": layers}).encode())
    return put(store / f"blobs/sha256-{digest}", data)


def in_lm_studio(name, data):
    return put(Path.home() / ".lmstudio/models/owner/repo" / name, data)


def listed(command):
    return {each["name"]: each for each in json.loads(command("models", "--json").out)["models"]}


def files_under(*folders):
    return {path: path.lstat().st_size for folder in folders for path in folder.rglob("*")}


def left_in_cache():
    return [p.name for p in cache_folder().glob("*/**/*") if not p.is_dir() and p.name != ".lock"]


def test_an_empty_machine(command):
    out, err = command("models")
    assert not out and "models pull" in err and listed(command) == {}


def test_every_listed_name_leads_to_its_file_with_no_network(
    command, published, model, tmp_path, monkeypatch, caplog
):
    command("models", "pull", NAME)
    command("models", "pull", "Owner/M-GGUF:q8_0")
    in_hub_cache(published.repo, "m-Q6_K.gguf", model)
    shadowed = in_hub_cache(published.repo, "m-Q4_K_M.gguf", model)
    for name in ("a-Q8_0", "b-Q8_0", "x/c-Q4_0", "y/c-Q4_0", "c-mtp-Q5_0", "plain"):
        in_hub_cache("Other/Many", f"{name}.gguf", model)
    odd = in_hub_cache("Other/Many", "a b.gguf", model)
    old = in_hub_cache("Other/Many", "old-Q2_K.gguf", model, commit="2" * 40)
    in_ollama("m:8b", model)
    in_ollama("m:latest", model)
    studio = in_lm_studio("モデル Q4.gguf", model)
    moved = put(tmp_path / "moved/owner/repo/m.gguf", model)
    settings = json.dumps({"downloadsFolder": str(tmp_path / "moved")})
    put(Path.home() / ".lmstudio/settings.json", settings.encode())

    published.fetched.clear()
    found = listed(command)
    many = ("a-Q8_0", "b-Q8_0", "x/c-Q4_0", "y/c-Q4_0", "c-mtp-Q5_0", "plain")
    assert {name: each["source"] for name, each in found.items()} == {
        **dict.fromkeys((f"{NAME}:Q4_K_M", f"{NAME}:Q8_0"), "ntransformer"),
        **dict.fromkeys((f"{NAME}:Q6_K", *map(str, (shadowed, odd, old))), "huggingface"),
        **dict.fromkeys((f"hf:Other/Many:{name}" for name in many), "huggingface"),
        **dict.fromkeys(("ollama:m:8b", "ollama:m:latest"), "ollama"),
        **dict.fromkeys(map(str, (studio, moved)), "lmstudio"),
    }
    for name, each in found.items():
        assert (each["bytes"], each["loads"], each["why_not"]) == (len(model), True, None)
        assert Source(name).file.paths == (Path(each["path"]),)
    for name in {each["source"]: name for name, each in found.items()}.values():
        with ntransformer.load(name, device="cpu", ctx_size=16) as loaded:
            assert loaded.tokenize("?") == [63]
    assert not published.fetched and not caplog.records


def test_ollamas_variable_and_a_second_store(command, model, tmp_path, monkeypatch):
    stores = [tmp_path / "one", tmp_path / "two"]
    blobs = [in_ollama("m:8b", model, store) for store in stores]
    monkeypatch.setattr("ntransformer.sources.ollama.STORES", tuple(map(str, stores)))
    assert [resolve(name) for name in listed(command)] == blobs
    monkeypatch.setenv("OLLAMA_MODELS", str(stores[1]))
    assert listed(command)["ollama:m:8b"]["path"] == str(blobs[1])


def test_what_does_not_load_says_why(command, model, tmp_path):
    def tiny(**how):
        return write_tiny(tmp_path / "tiny", layers=2, **how).read_bytes()

    faults = {
        "cut short": model[:-999],
        "empty": b"",
        "vision projector": raw.build([raw.key("general.architecture", "clip")]),
        "architecture 'bert'": tiny(metadata={"general.architecture": "bert"}),
        "tokenizer 't5'": tiny(metadata={"tokenizer.ggml.model": "t5"}),
        "only a draft head": tiny(family="qwen35", head="side"),
    }
    for number, data in enumerate(faults.values()):
        in_lm_studio(f"{number}.gguf", data)
    in_lm_studio("unsure.gguf", tiny(metadata={"tokenizer.ggml.pre": None}))
    os.mkfifo(in_lm_studio("x", b"").with_name("pipe.gguf"))
    in_ollama("lora:1b", model, kinds=("model", "adapter"))
    lora, *others, unsure = listed(command).values()
    assert "LoRA" in lora["why_not"] and unsure["loads"]
    for words, each in zip(faults, others, strict=True):
        assert words in each["why_not"] and not each["loads"]
    out, err = command("models")
    assert "It is empty" in out and not err


def test_shards_are_one_model(command):
    folder = Path.home() / ".cache/lm-studio/models/a/b"
    first, second = write_sparse(folder, "m", "smollm2-135m", "Q8_0", 2).values()
    (each,) = listed(command).values()
    assert (each["path"], each["loads"]) == (str(first), True)
    assert each["bytes"] == first.stat().st_size + second.stat().st_size
    first.unlink()
    assert first.name in listed(command)[str(second)]["why_not"]


def test_checkpoints_are_judged_without_a_conversion(command, hub):
    for file in LLAMA31.iterdir():
        in_hub_cache(DEFAULT_MODEL, file.name, file.read_bytes())
        in_hub_cache("a/bert", file.name, file.read_bytes().replace(b'"llama"', b'"bert"'))
    found = listed(command)
    assert "bert" in found["hf:a/bert"]["why_not"] and found[f"hf:{DEFAULT_MODEL}"]["loads"]
    assert not left_in_cache()
    assert Source(f"hf:{DEFAULT_MODEL}").spec.layers and not set(hub.fetched) & set(hub.files)


def test_names_cannot_steer_a_terminal_or_pass_for_rows(command, model):
    path = in_lm_studio("\x1b[2J\nours\t\udcff.gguf", raw.build([raw.key("\x1b]0;x\a", 1)] * 2))
    assert list(listed(command)) == [str(path)]
    path.rename(path.with_name(path.name.replace("\udcff", "")))
    heading, row, reason = command("models").out.splitlines()
    assert r"\x1b[2J\nours\t" in row and (heading + row + reason).isprintable()


def test_the_doctor_takes_a_listed_name(command, published, model, tmp_path):
    def disk(name):
        findings = json.loads(command("doctor", "-m", name, "--json").out)["findings"]
        return next(each["fact"] for each in findings if each["topic"] == "Disk")

    assert str(tmp_path) in disk(NAME) and not published.fetched
    path, blob = command("models", "pull", NAME).out.strip(), in_ollama("m:8b", model)
    assert path in disk(f"{NAME}:Q4_K_M") and str(blob) in disk("ollama:m:8b")


def test_pull_fetches_once_and_prints_the_path(command, published, model):
    out, err = command("models", "pull", NAME)
    assert Path(out.strip()).read_bytes() == model and f"{NAME}:Q4_K_M is on the disk" in err
    published.fetched.clear()
    again = json.loads(command("models", "pull", f"{NAME}:Q4_K_M", "--json").out)
    assert again == {"name": f"{NAME}:Q4_K_M", "path": out.strip(), "bytes": len(model)}
    assert not published.fetched


def test_pull_refuses_from_the_header_but_takes_a_draft_head(command, published, tmp_path):
    other = write_tiny(tmp_path / "other", metadata={"general.architecture": "bert"})
    head = write_tiny(tmp_path / "head", family="qwen35", head="side")
    published.files = {"m-Q8_0.gguf": other.read_bytes(), "mtp-m.gguf": head.read_bytes()}
    assert "'bert'" in command("models", "pull", NAME, status=1).err
    assert "'bert'" in command("-m", NAME, "-p", "Hi", status=1).err
    assert published.sent["m-Q8_0.gguf"] <= 64 << 10
    command("models", "pull", f"{NAME}:mtp-m")
    assert list(listed(command)) == [f"{NAME}:mtp-m"]


@pytest.mark.parametrize(
    ("name", "message"),
    [("ollama:m:8b", "ollama pull m:8b"), ("m", "hf:OWNER"), ("a/m.gguf", "hf:OWNER")],
)
def test_pull_takes_only_the_hubs_names(command, name, message):
    assert message in command("models", "pull", name, status=1).err


@pytest.mark.parametrize("name", [NAME, f"{NAME}:Q4_K_M", "hf:owner/m-gguf:m-q4_k_m.gguf", "path"])
def test_rm_takes_any_name_of_a_model_and_leaves_the_others(command, published, model, name):
    path = command("models", "pull", NAME).out.strip()
    command("models", "pull", f"{NAME}:Q8_0")
    out = command("models", "rm", path if name == "path" else name, "--json").out
    assert json.loads(out) == {"removed": [{"name": f"{NAME}:Q4_K_M", "freed_bytes": len(model)}]}
    assert list(listed(command)) == [f"{NAME}:Q8_0"]
    assert "frees" in command("models", "rm", NAME).err and not left_in_cache()
    assert "There is no" in command("models", "rm", NAME, status=1).err
    assert resolve(NAME).read_bytes() == model


def test_rm_takes_the_name_that_pull_took_and_flags_may_come_first(command, published):
    bare = f"{NAME}:Q8_0".removeprefix("hf:")
    assert not command("models", "-q", "pull", bare).err
    assert bare in command("models", "list").out == command("models").out
    (removed,) = json.loads(command("models", "--json", "rm", bare).out)["removed"]
    assert removed["name"] == f"{NAME}:Q8_0"


def test_rm_removes_nothing_if_a_name_is_doubtful(command, published):
    for quant in ("Q4_K_M", "Q8_0"):
        command("models", "pull", f"{NAME}:{quant}")
    assert f"{NAME}:Q4_K_M, {NAME}:Q8_0" in command("models", "rm", NAME, status=1).err
    for other in (f"{NAME}:Q6_K", f"{NAME}:Q8_0/../../..", "", models_folder()):
        command("models", "rm", f"{NAME}:Q8_0", other, status=1)
    assert len(listed(command)) == 2


def test_an_unfinished_download_is_listed_and_resumed_or_removed(command, published):
    for quant in ("Q4_K_M", "Q8_0"):
        with pytest.raises(KeyboardInterrupt):
            resolve(f"{NAME}:{quant}", interrupt)
    found = listed(command)
    assert all("did not finish" in each["why_not"] and each["bytes"] for each in found.values())
    command("models", "pull", f"{NAME}:Q8_0")
    command("models", "rm", f"{NAME}:Q4_K_M")
    assert [each["loads"] for each in listed(command).values()] == [True]


def test_rm_takes_along_what_was_derived(command, hub):
    with pytest.raises(KeyboardInterrupt):
        resolve(None, interrupt)
    assert "did not finish" in listed(command)[DEFAULT_NAME]["why_not"]
    default, checkpoint = resolve(None), fetch_checkpoint(DEFAULT_MODEL)
    assert list(listed(command)) == [DEFAULT_NAME, str(checkpoint)]
    assert resolve(DEFAULT_NAME) == default and Source(str(checkpoint)).spec.layers
    converted = resolve(checkpoint)
    command("models", "rm", DEFAULT_NAME)
    assert left_in_cache() == [converted.name]


def test_rm_takes_along_a_lossy_copy_and_the_calibration(command, published, tmp_path):
    published.files = {"m-Q8_0.gguf": write_tiny(tmp_path / "m", layers=8).read_bytes()}
    lossy = {"device": "cpu", "ram": "3MiB", "ctx_size": 16, "requant_q4k": True, "threads": 1}
    ntransformer.load(NAME, **lossy).close()
    assert {".blocks", ".npz"} <= {Path(name).suffix for name in left_in_cache()}
    command("models", "rm", NAME)
    assert not left_in_cache()


def test_rm_of_a_conversion_leaves_its_folder(command, tmp_path):
    folder = copy_checkpoint(tmp_path / "mine")
    converted, before = resolve(folder), files_under(folder)
    assert "your own" in command("models", "rm", folder, status=1).err
    command("models", "rm", *listed(command))
    assert not converted.exists() and files_under(folder) == before


def test_rm_says_whose_a_file_is_and_leaves_it(command, model, tmp_path):
    cached, blob = in_hub_cache("Owner/M-GGUF", "m-Q6_K.gguf", model), in_ollama("m:8b", model)
    studio, own = in_lm_studio("m.gguf", model), put(tmp_path / "own.gguf", model)
    ours = put(models_folder() / "hf/a/b/m-Q4_0.gguf", model)
    (link := tmp_path / "link.gguf").symlink_to(ours)
    before = files_under(tmp_path)
    for names, words in {
        (NAME, f"{NAME}:Q6_K", f"{NAME}:m-Q6_K", cached): "`hf cache rm model/Owner/M-GGUF`",
        ("ollama:m:8b", blob): "`ollama rm m:8b`",
        (studio,): "LM Studio's",
        (own, link, models_folder() / "../../../own.gguf"): "your own",
    }.items():
        for name in names:
            assert words in command("models", "rm", name, status=1).err
    assert files_under(tmp_path) == before


def test_rm_of_a_link_to_the_hubs_cache_leaves_the_file(command, published, model):
    theirs = in_hub_cache(published.repo, "m-Q4_K_M.gguf", model)
    assert resolve(NAME).is_symlink()
    assert [each["source"] for each in listed(command).values()] == ["huggingface"]
    assert "only our link" in command("models", "rm", NAME).err
    assert theirs.read_bytes() == model and not left_in_cache()


@pytest.mark.parametrize("linked", ["hf/a", "hf/a/b", "hf/a/b/Q4_0", "checkpoints/a/b"])
def test_rm_follows_no_link_to_a_folder(command, tmp_path, linked):
    path = models_folder() / "hf/a/b/Q4_0/m-Q4_0.gguf"
    put(path, write_tiny(tmp_path / "m", layers=1, type=Q4_0).read_bytes())
    put(models_folder() / "checkpoints/a/b/0/config.json", b"{}")
    put(models_folder() / "hf/a/b/m-Q8_0.gguf", b"")
    outside = Path(shutil.move(models_folder() / linked, tmp_path / "outside"))
    (models_folder() / linked).symlink_to(outside)
    before = files_under(outside)
    command("models", "rm", "hf:a/b:Q8_0", status=int(linked in ("hf/a", "hf/a/b")))
    command("models", "rm", path, status=int(linked.startswith("hf")))
    assert files_under(outside) == before


def test_a_cache_that_was_moved_behind_a_link_is_still_ours(command, published, tmp_path):
    (tmp_path / "drive").mkdir()
    cache_folder().mkdir(parents=True)
    models_folder().symlink_to(tmp_path / "drive")
    command("models", "pull", NAME)
    command("models", "rm", NAME)
    assert not list((tmp_path / "drive").rglob("*.gguf"))
