"""Programs written for a release still run, and what it stored is still used.

The folders in data/ were made by running each release: see scripts/record_release.py.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

import ntransformer
from ntransformer.devices.cuda import compiler
from tests.release import stage

HERE = Path(__file__).parent
LOGIT_TOLERANCE = 0.01
"""Of their spread. Another order of sums can round an activation to the next int8."""


@pytest.fixture(params=sorted(HERE.glob("data/*")), ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def folder(release, tmp_path, monkeypatch):
    """As an upgrade finds it: with another version number in every module that has one."""
    folder = tmp_path.resolve()
    subprocess.run(["tar", "xf", release / "stored.tar.xz", "-C", folder], check=True)
    stage.rewrite_rates(folder, portable=False)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "ntransformer" and "__version__" in vars(module):
            monkeypatch.setattr(module, "__version__", "99.0.0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with stage.staged(folder):
        yield folder


@pytest.fixture
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


class Work:
    """A `Progress` that notes which slow work was done."""

    def __init__(self):
        self.stages = set()

    def __call__(self, stage, done, total):
        self.stages.add(stage)


def assert_logits(model, recorded):
    logits = stage.last_logits(model)
    np.testing.assert_allclose(logits, recorded, rtol=0, atol=LOGIT_TOLERANCE * np.std(recorded))


def test_nothing_public_is_gone_or_changed(release, folder):
    paths = [Path(ntransformer.__file__).parents[1], HERE.parents[1]]
    facts = subprocess.check_output(
        [sys.executable, "-m", "tests.release.surface"],
        stdin=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))},
        text=True,
    ).splitlines()
    recorded = (release / "surface.txt").read_text().splitlines()
    assert sorted(set(recorded) - set(facts)) == []


@pytest.mark.parametrize("case", stage.SAVED)
def test_a_saved_prompt_is_found_and_gives_the_same_text(expected, case):
    result = stage.continue_prompt(case)
    assert result.stats.cached_tokens == expected["cached"][case] >= 32
    assert result.tokens == expected["tokens"][case]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_batch_is_resumed(cli, folder, encoding):
    source, output = folder / f"{encoding}.jsonl", folder / f"{encoding}-results.jsonl"
    before = output.read_bytes()
    with source.open("a", encoding=encoding) as file:
        file.write('\n{"prompt": "One more"}\n')
    flags = ("-m", "converted.gguf", "--device", "cpu", "--threads", 1, "-n", 2, "--json")
    summary = json.loads(cli("batch", source, "-o", output, *flags)[0])
    assert [summary[key] for key in ("rows", "resumed_rows", "failed_rows")] == [4, 3, 1]
    assert json.loads(output.read_bytes().removeprefix(before))["custom_id"] == "row-4"


def test_a_converted_file_gives_the_same_logits(expected):
    with stage.load("converted.gguf") as model:
        assert_logits(model, expected["logits"])


@pytest.mark.parametrize("name", stage.NAMES)
def test_a_model_is_neither_fetched_nor_converted_again(expected, caplog, name):
    with stage.load(name, progress=(work := Work())) as model:
        assert_logits(model, expected["logits"])
    assert not work.stages & {"download", "convert"}
    assert not caplog.text


def test_a_raw_drives_copy_matches_and_is_not_compared_in_full_again(folder):
    drive, copy, work = (folder / "drive").read_bytes(), stage.raw_copy(folder), Work()

    def fetch(block, nbytes):
        return drive[block * 512 :][:nbytes]

    copy.check(fetch, folder / "cache/ntransformer", work)
    assert not work.stages
    copy.forget(folder / "cache/ntransformer")
    copy.check(fetch, folder / "cache/ntransformer", work)
    assert work.stages == {"verify"}


def test_a_kernel_is_used_for_as_long_as_its_source_is_the_same(folder, monkeypatch):
    monkeypatch.setattr(compiler, "compile_kernel", lambda *_: b"compiled anew")
    assert stage.cubin(folder, stage.KERNEL + b"\n") == b"compiled anew"
    assert stage.cubin(folder).startswith(b"\x7fELF")


def test_rates_are_recalled(folder):
    stored = json.loads((folder / stage.RATES).read_text())
    with stage.load_streaming() as model:
        rates = model.plan.rates
    for name in ("cpu", "cpu_many", "ram", "disk"):
        assert getattr(rates, name) in [entry.get(name) for _, entry in stored.values()], name


def test_a_calibration_drops_the_same_layers_without_a_new_pass(expected):
    with stage.load("deep.gguf", skip_threshold=0.5, progress=(work := Work())) as model:
        assert list(model.plan.losses) == expected["losses"]
    assert "calibrate" not in work.stages


def test_a_requantized_copy_is_streamed_as_it_is(folder):
    with stage.load_requantized(progress=(work := Work())) as model:
        assert model.plan.disk_bytes and not work.stages & {"calibrate", "write"}
        logits = stage.last_logits(model)
    shutil.rmtree(folder / "cache/ntransformer/requantized-v1")
    with stage.load_requantized(progress=work) as model:
        assert "write" in work.stages
        np.testing.assert_array_equal(logits, stage.last_logits(model))
