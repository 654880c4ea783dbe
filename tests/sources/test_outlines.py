"""`plan` and `tokenize` against the mock hub. The rates are made up, but for the disk's."""

import json
import math
import os
import shutil
import signal
import threading
import time
from dataclasses import replace

import pytest
from huggingface_hub import constants

from ntransformer.engine import outline_plan
from ntransformer.engine.loadable import why_not
from ntransformer.engine.recommendation import Runnable, recommend
from ntransformer.formats import quant
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.hardware.machine import Machine
from ntransformer.hardware.other_work import OtherWork
from ntransformer.planning.rates import Rates
from ntransformer.sources.hub_headers import headers_folder
from ntransformer.sources.outlines import Outlines
from ntransformer.sources.resolve import resolve
from ntransformer.sources.store import DEFAULT_MODEL, models_folder
from tests.formats import raw
from tests.models.checkpoints import LLAMA31
from tests.models.seeded import recipes, write_checkpoint
from tests.sources.mock_hub import COMMIT
from tests.sources.sparse import write_sparse
from tests.support.tiny import write_tiny

NAME = "hf:Owner/M-GGUF"
DESKTOP = ("--vram", "23GiB", "--ram", "42GiB", "--link", "25GB/s", "--disk", "3GB/s")
SMALL = ("--device", "cpu", "--ram", "1GiB")
TYPES = {"Q4_K_M": quant.Q4_K, "Q6_K": quant.Q6_K, "Q8_0": quant.Q8_0}
RATES = Rates(ram=5e10, cpu=4e10, cpu_many=8e9)


@pytest.fixture(autouse=True)
def made_up_machine(monkeypatch, hub):
    def rates(self, placement, file, given, **_):
        assert "disk" in given or not placement.uses_disk
        return replace(RATES, **given)

    monkeypatch.setattr(Machine, "rates", rates)
    monkeypatch.setattr("ntransformer.engine.wiring._open_gpu", lambda *_, **__: None)
    hub.repo = NAME.removeprefix("hf:")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("large"), {"README.md": b"# M"}
    for type, shards in {"IQ2_XXS": 1, "Q2_K": 1, "Q3_K_M": 1, "Q4_K_M": 1, "Q6_K": 2}.items():
        files |= write_sparse(folder, f"M-{type}", "llama-70b", type, shards)
    files |= write_sparse(folder, "Q8_0/M-Q8_0", "llama-70b", "Q8_0", 3)
    sides = ("mmproj-M-F16.gguf", "mtp-M-Q8_0.gguf", "MTP/M-Q4_0.gguf", "imatrix.gguf")
    return files | dict.fromkeys(sides, raw.build())


@pytest.fixture(scope="module")
def tiny_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return {
        f"m-{name}.gguf": write_tiny(folder / f"m-{name}.gguf", type=type, layers=8)
        for name, type in TYPES.items()
    }


@pytest.fixture
def tiny(hub, tiny_files):
    hub.files = {name: path.read_bytes() for name, path in tiny_files.items()}
    return tiny_files


def planned(command, model, *flags, status=0):
    return json.loads(command("plan", "-m", model, *flags, "--json", status=status).out)


def rows_of(comparison):
    return {row["quant"]: row for row in comparison["quantizations"]}


def weights_fetched():
    return [path for path in models_folder().rglob("*.*") if path.stat().st_size > 1000]


@pytest.mark.parametrize("ranges", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_six_quantizations_of_a_70b_are_judged_from_their_headers(command, hub, large, ranges):
    hub.files, hub.ranges = large, ranges
    found = planned(command, NAME, *DESKTOP)
    rows = rows_of(found)
    assert list(rows) == ["IQ2_XXS", "Q2_K", "Q3_K_M", "Q4_K_M", "Q6_K", "Q8_0"]
    for type, row in rows.items():
        files = [path for name, path in large.items() if f"M-{type}" in name and name[:3] != "mtp"]
        assert row["bytes"] == row["download_bytes"] == sum(f.stat().st_size for f in files) > 18e9
        assert 7.5e6 < sum(hub.sent[file.name] for file in files) < 20e6
    assert not any(hub.sent[name.rpartition("/")[2]] for name in found["side_files"])
    assert len(found["side_files"]) == 4 and not weights_fetched()
    speeds = [row["predicted_decode_tok_s"] for row in rows.values()]
    assert speeds == sorted(speeds, reverse=True)
    assert (rows["Q8_0"]["bottleneck"], rows["Q2_K"]["disk_bytes"]) == ("disk", 0)

    local = planned(command, large["M-Q4_K_M.gguf"], *DESKTOP)
    assert found["model"] == f"{NAME}:Q4_K_M" and found.items() >= local.items()
    assert rows["Q4_K_M"].items() >= {k: local[k] for k in local.keys() & rows["Q4_K_M"]}.items()
    assert rows["Q4_K_M"]["projected_draft_tok_s"] == local["suggested_draft"]["projected_tok_s"]
    assert found["recommended"] == f"{NAME}:Q2_K"
    assert "times as fast as Q4_K_M" in found["recommended_because"]


@pytest.mark.slow
def test_one_quantization_in_shards_has_the_plan_of_its_files(command, hub, large):
    hub.files = large
    local = command("plan", "-m", large["Q8_0/M-Q8_0-00002-of-00003.gguf"], *DESKTOP)
    assert command("plan", "-m", f"{NAME}:q8_0", *DESKTOP) == local
    assert hub.sent.total() < 20e6 and not weights_fetched()


def test_the_table_says_why_a_quantization_does_not_run(command, hub, tiny, tmp_path):
    hostile = write_tiny(tmp_path / "m", metadata={"general.architecture": "x\x1b[2J"})
    hub.files |= {
        "m-TQ1_0.gguf": raw.build(tensors=[raw.tensor(code=34)]),
        "m-Q5_K_M.gguf": hub.files["m-Q6_K.gguf"][:-5000],
        "m-Q5_0.gguf": b"<html>Sign in</html>",
        "m-Q5_1-00001-of-00002.gguf": raw.build(),
        "m-Q2_K.gguf": hostile.read_bytes(),
        "m-F16.gguf.part1of2": b"ab",
        "m-F16.gguf.part2of2": b"c",
        "\x1b[2J\nm.gguf": raw.build(),
        "mtp-m-Q8_0.gguf": raw.build(),
    }
    text = command("plan", "-m", NAME, *SMALL).out
    for words in (
        *("tensors of type TQ1_0", "cut short", "HTML", "only 1 of the 2 shards", "pieces"),
        *("the architecture 'x", r"\x1b[2J\nm.gguf", f"--draft-model {NAME}:mtp-m-Q8_0"),
        *("Recommended: Q8_0. It has the most bits", f"ntransformer models pull {NAME}:Q8_0"),
    ):
        assert words in text
    assert text.count("does not run") == 7 and text.count("tok/s   ") == 2 and "\x1b" not in text


def test_a_tokenizer_that_would_stop_the_load_is_told_of(command, hub, tmp_path):
    model = write_tiny(tmp_path / "m", metadata={"tokenizer.ggml.model": "t5"})
    hub.files = dict.fromkeys(("m-Q4_0.gguf", "m-Q8_0.gguf"), model)
    assert command("plan", "-m", NAME, *SMALL).err.count("it has the tokenizer 't5'") == 1
    assert "'t5'" in command("models", "pull", NAME, status=1).err


def test_a_budget_that_holds_only_some(command, hub, tiny):
    def least(type):
        refusal = command("plan", "-m", f"{NAME}:{type}", *SMALL, "--ram", "1KiB", status=1).err
        return "--ram", refusal.partition("--ram ")[2].partition(".")[0]

    hub.files["m-F32.gguf"] = write_tiny(
        tiny["m-Q8_0.gguf"].with_name("f"), type=quant.F32, ffn=4096
    )
    found = planned(command, NAME, *SMALL, *least("Q8_0"), "--disk", "1GB/s")
    assert [type for type, row in rows_of(found).items() if row["why_not"]] == ["F32"]
    assert "--ram" in rows_of(found)["F32"]["why_not"]
    found = planned(command, NAME, *SMALL, "--ram", "1KiB", status=1)
    assert found["recommended"] is None and all(row["why_not"] for row in rows_of(found).values())


def test_the_disk_that_would_hold_it_is_timed_once(command, tiny, monkeypatch):
    tight = (*SMALL, "--ram", "4MiB", "-c", 16)
    monkeypatch.setattr(OtherWork, "is_busy", lambda *_: False)
    assert "disk" not in planned(command, f"{NAME}:Q8_0", *SMALL)["ceilings"]
    found = planned(command, f"{NAME}:Q8_0", *tight)
    assert found["disk_bytes"] and not found["assumed"] and found["ceilings"]["disk"] < math.inf
    monkeypatch.setattr(outline_plan, "_time_scratch_file", lambda *_: pytest.fail("timed again"))
    assert planned(command, f"{NAME}:Q8_0", *tight) == found
    assert not list(models_folder().iterdir())


def test_a_disk_that_was_timed_beside_other_work_is_timed_again(command, tiny, monkeypatch):
    for is_busy, rate in (True, 1e6), (False, 9e6):
        monkeypatch.setattr(OtherWork, "is_busy", lambda *_, is_busy=is_busy: is_busy)
        monkeypatch.setattr(outline_plan, "_time_scratch_file", lambda *_, rate=rate: rate)
        found = planned(command, f"{NAME}:Q8_0", *SMALL, "--ram", "4MiB", "-c", 16)
        assert found["ceilings"]["disk"] == rate


def test_a_cache_that_cannot_be_written_does_not_stop_a_plan(command, tiny, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tiny["m-Q8_0.gguf"]))
    found = planned(command, NAME, *SMALL, "--ram", "3MiB", "-c", 16)
    assert found["disk_bytes"] and found["assumed"] == ["disk"]


@pytest.mark.parametrize("flag", ["--self-spec", "--requant-q4k", "--early-exit=0.99"])
def test_modes_are_planned_as_from_the_file(command, tiny, flag):
    flags = (*SMALL, "--ram", "5MiB", "-c", 16, "--disk", "1GB/s", flag)
    assert planned(command, f"{NAME}:Q8_0", *flags) == planned(command, tiny["m-Q8_0.gguf"], *flags)
    assert not weights_fetched()


def test_calibration_says_that_it_needs_the_weights(command, tiny):
    streams = command("plan", "-m", NAME, *SMALL, "--skip-threshold", 0.9, "-c", 64)
    assert "fetched first" in streams.err and "m-Q4_K_M.gguf" in streams.out


@pytest.mark.parametrize("kind", ["model", "head"])
def test_a_draft_is_not_downloaded_either(command, hub, tmp_path, kind):
    how = {"family": "qwen35", "layers": 4}
    model = write_tiny(tmp_path / "m-Q8_0.gguf", head="absent", **how)
    draft = write_tiny(tmp_path / "mtp-m.gguf", **how | {"head": kind == "head" and "side"})
    hub.files = {path.name: path for path in (model, draft)}
    flags = (*SMALL, "--draft-nodes", 4, "--draft-model")
    found = command("plan", "-m", NAME, *flags, f"{NAME}:mtp-m")
    assert "with mtp-m.gguf" in found.out and found == command("plan", "-m", model, *flags, draft)
    assert not weights_fetched()


def test_what_is_on_the_disk_is_not_fetched_and_serves_offline(
    command, hub, tiny, tmp_path, monkeypatch
):
    command("models", "pull", f"{NAME}:Q6_K")
    repository = tmp_path / "hub/models--Owner--M-GGUF"
    (snapshot := repository / "snapshots" / COMMIT).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    shutil.copy(tiny["m-Q8_0.gguf"], snapshot)
    hub.fetched.clear()
    rows = rows_of(planned(command, NAME, *SMALL))
    assert [type for type, row in rows.items() if row["download_bytes"]] == ["Q4_K_M"]
    assert set(hub.fetched) & set(tiny) == {"m-Q4_K_M.gguf"}

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    streams = command("plan", "-m", NAME, *SMALL)
    assert "Comparing only what was fetched" in streams.err
    assert streams.out.count("on the disk") == 2 and "Q4_K_M" not in streams.out
    assert not command("plan", "-m", f"{NAME}:Q8_0", *SMALL).err
    assert command("tokenize", "-m", f"{NAME}:Q8_0", "-p", "?") == ("[63]\n", "")
    assert "HF_HUB_OFFLINE" in command("plan", "-m", f"{NAME}:Q4_K_M", status=1).err
    assert "HF_HUB_OFFLINE" in command("plan", "-m", "hf:a/b", status=1).err


def test_headers_are_kept_until_they_change_or_age(command, hub, tiny):
    first = planned(command, NAME, *SMALL)
    hub.fetched.clear()
    assert planned(command, NAME, *SMALL) == first and not set(hub.fetched) & set(tiny)
    for kept in headers_folder(hub.repo).iterdir():
        os.truncate(kept, 100)
    assert planned(command, NAME, *SMALL) == first
    hub.files["m-Q4_K_M.gguf"] = hub.files["m-Q8_0.gguf"]
    assert planned(command, NAME, *SMALL)["ram_bytes"] > first["ram_bytes"]

    old, hub.repo = headers_folder(hub.repo), "a/b"
    os.utime(old, (0, time.time() - 8 * 24 * 3600))
    planned(command, "hf:a/b:Q8_0", *SMALL)
    assert not old.exists()


@pytest.mark.parametrize("name", [NAME, f"{NAME}:Q8_0"])
@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"token": "made-up"}, "gated"),
        ({"repo": "a/b"}, "no such repository"),
        ({"hang_up_after": 0}, "connection failed"),
        ({"files": {"mmproj-F16.gguf": b""}}, "only files that go beside"),
        ({"files": {"README.md": b""}}, "safetensors"),
    ],
)
def test_a_fault_of_the_whole_repository_is_one_line(command, hub, tiny, name, state, message):
    vars(hub).update(state)
    out, err = command("plan", "-m", name, *SMALL, status=1)
    assert not out and message in err and err.count("\n") == 1


def test_a_dropped_connection_is_taken_up_again(command, hub, tiny):
    hub.hang_up_after = 1000
    assert planned(command, f"{NAME}:Q8_0", *SMALL) == planned(command, tiny["m-Q8_0.gguf"], *SMALL)
    assert command("tokenize", "-m", NAME, "-p", "?").out == "[63]\n" and not weights_fetched()


def test_other_models_of_the_repository_are_not_recommended(command, hub, tiny, tmp_path):
    hub.files["other-F16.gguf"] = write_tiny(tmp_path / "other", layers=1, type=quant.F16)
    found = planned(command, NAME, *SMALL)
    assert found["recommended"] == f"{NAME}:Q8_0" and "other models" in found["recommended_because"]


def test_safetensors_are_planned_and_tokenized_as_their_conversion(command, hub):
    hub.repo, name = DEFAULT_MODEL, f"hf:{DEFAULT_MODEL}"
    found, text = planned(command, name, *SMALL), ("-p", "Hello, wörld")
    assert list(rows_of(found)) == ["Q4_0", "Q5_0", "Q8_0", "BF16"]
    assert "converted here" in command("plan", "-m", name, *SMALL).out
    default = json.loads(command("plan", *SMALL, "--json").out)
    folder, ids = planned(command, LLAMA31, *SMALL), command("tokenize", "-m", name, *text).out
    assert hub.sent["model.safetensors"] <= 64 << 10 < len(hub.files["model.safetensors"])
    assert not weights_fetched()

    path = command("models", "pull", name).out.strip()
    local = planned(command, path, *SMALL)
    assert default == local and found.items() >= local.items()
    assert folder["ram_bytes"] == local["ram_bytes"]
    assert ids == command("tokenize", "-m", path, *text).out


@pytest.mark.slow
@pytest.mark.parametrize("family", recipes())
def test_the_outline_of_each_familys_checkpoint_is_its_conversion(command, hub, tmp_path, family):
    folder = write_checkpoint(tmp_path / "M-GGUF", recipes()[family])
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    outline, fault = Outlines().open(folder), why_not(folder)
    converted = open_model(resolve(folder))
    assert (outline.tensors, fault) == (converted.tensors, None)
    if any(".ple." in key for key in converted.metadata):
        assert "n-gram table" in command("plan", "-m", NAME, status=1).err
    else:
        assert Outlines().open(NAME).tensors == converted.tensors


@pytest.mark.slow
def test_tokenize_fetches_only_the_first_header(command, hub, large):
    hub.files, first = large, "M-Q6_K-00001-of-00002.gguf"
    ids = command("tokenize", "-m", f"{NAME}:Q6_K", "-p", "hello").out
    assert ids == command("tokenize", "-m", large[first], "-p", "hello").out
    assert set(hub.sent) & set(large) == {first} and hub.sent.total() < 20e6


def choices(*speeds, streaming=9, on_disk=9, short=9):
    """`streaming`, `on_disk` and `short` give the first that is so."""
    bits = {"IQ2": 2.3, "Q2": 3.0, "Q3": 3.9, "Q4": 4.8, "Q6": 6.6, "Q8": 8.5, "F16": 16}
    return [
        Runnable(name, size, speed, 4096 if n >= short else 32768, n >= streaming, n >= on_disk)
        for n, ((name, size), speed) in enumerate(zip(bits.items(), speeds, strict=False))
        if speed
    ]


@pytest.mark.parametrize(
    ("offered", "best", "reason"),
    [
        (choices(300, 250, 200, 150, 120, 100, 50), "Q8", "more bits add little"),
        (choices(90, 70, 55, 45, 33, 21, 3, streaming=5), "Q6", "stay resident"),
        (choices(90, 70, 55, 45, 33, 25, short=5), "Q6", "stay resident"),
        (choices(60, 50, 45, 40, 30, 22, streaming=0, on_disk=5), "Q6", "need no disk"),
        (choices(9, 8, 7, 6, 4, 3, 2), "Q4", "within 10% of the best speed"),
        (choices(9, 8, 7, 6, 5.5, 3, 2), "Q6", "within 10% of the best speed"),
        (choices(40, 9, 3, 2, 1, streaming=1), "Q2", "4.5 times as fast as Q4"),
        (choices(40, 3, 2.5, 2, 1, streaming=1), "Q4", "within 10%"),
        (choices(9, 7, 5, 1, streaming=0, on_disk=3), "Q3", "would stream from the disk"),
        (choices(9, 7, 5), "Q3", "None with 4 bits"),
        (choices(0, 0, 0, 0, 0, 0, 5), "F16", "the only one"),
    ],
)
def test_the_recommendation(offered, best, reason):
    chosen, why = recommend(offered)
    assert chosen.quant == best and reason in why


@pytest.mark.load
def test_ctrl_c_ends_a_wait_for_the_hub(cli, hub, tiny, tmp_path):
    asked, over = threading.Event(), threading.Event()
    hub.spoil = lambda data: (asked.set(), over.wait(), data)[2]
    settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    with cli.start("plan", "-m", NAME, "-q", env=settings) as process:
        try:
            assert asked.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=20) == (b"", b"") and process.returncode == 130
        finally:
            over.set()
            process.kill()
