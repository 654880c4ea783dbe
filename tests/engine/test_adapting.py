"""A loaded model corrects its rates, and takes back the memory of a draft that does not pay."""

from contextlib import closing
from dataclasses import replace

import pytest

from ntransformer.devices.cpu.device import CpuDevice
from ntransformer.engine import wiring
from ntransformer.engine.loading import Source
from ntransformer.errors import StorageError
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.hardware import probes
from ntransformer.options.loading import Options
from ntransformer.planning import corrections
from ntransformer.planning.drafts import ModelDraft
from ntransformer.planning.plan import make_plan
from ntransformer.runtime.runner import Runner
from ntransformer.speculation import controller
from ntransformer.speculation.controller import Rent
from ntransformer.storage.files import FileReader
from tests.engine.test_drafts import streaming
from tests.runtime.test_drafting import RATES, placed, step
from tests.runtime.test_exactness import CPU, TOKENS, assert_same_bits, cuda_targets, open_device
from tests.runtime.test_streaming import interrupt_at
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.usefixtures("cache_home")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapting")
    kinds = {
        "deep": {"layers": 12},
        "dense": {"layers": 3},
        "moe": {"family": "qwen3moe", "layers": 2, "experts": 16, "used": 2, "expert_ffn": 64},
        "draft": {"layers": 1, "tied": True, "seed": 5},
    }
    return {k: open_model(write_tiny(folder / f"{k}.gguf", **how)) for k, how in kinds.items()}


def test_a_rate_from_a_busy_moment_is_corrected_and_remembered(files, monkeypatch):
    options, busy = Options(device="cpu", ctx_size=48, threads=1), 1e3
    monkeypatch.setattr(probes.CpuProbe, "rate", lambda probe, rows: busy / rows)
    with closing(wiring.start(files["dense"], options)) as runner:
        assert runner.plan.rates.cpu == busy
        for position in range(corrections.WINDOW):
            step_of(runner, position)
        assert runner.plan.rates.cpu > 100 * busy
        assert wiring.plan_model(files["dense"], options).rates == runner.plan.rates


def test_a_models_routing_is_remembered(files, monkeypatch):
    monkeypatch.setattr(corrections, "ROUTING_WINDOW", 4)
    monkeypatch.setattr(corrections, "NOTICEABLE_HITS", -1)
    options = streaming(files["moe"], 0.8)
    with closing(wiring.start(files["moe"], options)) as runner:
        assert runner.plan.placement.caches_experts and runner.plan.rates.skew is None
        for position in range(8):
            step_of(runner, position)
        assert wiring.plan_model(files["moe"], options).rates.skew == runner.plan.rates.skew > 0


def step_of(runner, position):
    return step(runner, TOKENS[position : position + 1], position)


def with_draft(files, name, target, mix, *shares, offload="off"):
    on_gpu, file = target.is_cuda, files[name]
    draft = ModelDraft(placed(files["draft"], on_gpu, "RV"[on_gpu]))
    plan = replace(make_plan(placed(file, on_gpu, mix, *shares), RATES, offload), draft=draft)
    device = open_device(target, file.paths[0].parents[1] / "kernels")
    readers = [FileReader(each.paths, direct=True) for each in (file, files["draft"])]
    cpu = CpuDevice(2) if plan.mailbox_rows else None
    return Runner(plan, device, readers[0], cpu, draft_reader=readers[1])


def assert_dismissal_keeps_the_bits(runner):
    with closing(runner):
        step(runner, TOKENS[:4], 0)
        step_of(runner.draft, 0)
        expected, before = step_of(runner, 4), runner.plan
        runner.dismiss_draft()
        assert_same_bits(step_of(runner, 4), expected)
        after = runner.plan
    assert runner.draft is after.draft is None and "did not pay" in after.why_no_draft
    gained = (after.vram_bytes - before.vram_bytes) or (after.ram_bytes - before.ram_bytes)
    assert 0.5 * before.draft_bytes < gained <= before.draft_bytes
    old, new = (each.decode.link_bytes + each.decode.disk_bytes for each in (before, after))
    assert new < old


def test_weights_from_the_disk_take_a_drafts_ram(files):
    assert_dismissal_keeps_the_bits(with_draft(files, "dense", CPU, "RDD"))


@cuda_targets
@pytest.mark.parametrize("how", [("dense", "VRD"), ("moe", "V", 0.25, 0.75)], ids=["dense", "moe"])
def test_weights_take_a_drafts_vram(files, target, how):
    assert_dismissal_keeps_the_bits(with_draft(files, how[0], target, *how[1:]))


@cuda_targets
def test_ctrl_c_while_experts_take_a_drafts_vram(files, target, monkeypatch):
    with closing(with_draft(files, "moe", target, "V", 0.25, 0.75)) as runner:
        expected, store = step(runner, TOKENS[:8], 0), runner.weights.experts
        monkeypatch.setattr(store, "publish", interrupt_at(0, store.publish))
        with pytest.raises(KeyboardInterrupt):
            runner.dismiss_draft()
        assert_same_bits(step(runner, TOKENS[:8], 0), expected)


@cuda_targets
def test_new_rates_leave_no_graphs_of_the_old_ones(files, target):
    with closing(with_draft(files, "moe", target, "V", 0.25, 0.75, offload="auto")) as runner:
        counts = []
        for skew in (1.0, 2.0, 3.0):
            runner.interpreter.replan(runner.plan.at(replace(RATES, vram=1e12, skew=skew)))
            step_of(runner, 0)
            assert runner.plan.dealing(1).waves
            counts.append(len(runner.executor.subgraphs))
    assert len(set(counts)) == 1


def test_the_model_goes_on_if_the_weights_cannot_be_read(files, monkeypatch, caplog):
    def fail(*_):
        raise StorageError("The drive failed.")

    with closing(with_draft(files, "dense", CPU, "RDD")) as runner:
        expected = step_of(runner, 0)
        monkeypatch.setattr(runner.weights, "promote", fail)
        runner.dismiss_draft()
        assert_same_bits(step_of(runner, 0), expected)
    assert "stays unused. The drive failed." in caplog.text


@pytest.mark.parametrize(
    ("share", "gain", "unpaid"), [(0.1, 0.05, True), (0.1, 0.2, False), (0, -1, False)]
)
def test_rent_is_judged_after_a_trial(share, gain, unpaid):
    rent = Rent(share, list)
    for _ in range(controller.TRIAL_TOKENS):
        assert not rent.is_unpaid
        rent.charge(1, 1.0, gain)
    assert rent.is_unpaid == unpaid


def test_a_draft_that_is_always_wrong_loses_its_memory_and_the_text_stays(files, monkeypatch):
    monkeypatch.setattr(controller, "TRIAL_TOKENS", 4)
    source, draft = Source(files["deep"].paths[0]), files["draft"]
    options = replace(streaming(files["deep"], 0.5, "cpu", draft), draft_model=draft.paths[0])
    texts, dismissed = [], []
    real = Runner.dismiss_draft
    monkeypatch.setattr(Runner, "dismiss_draft", lambda r: dismissed.append(r) or real(r))
    for each in (options, replace(options, spec="off")):
        with source.load(each) as model:
            texts += [model.generate(p, max_tokens=30, temperature=1).text for p in ("Hi", "Ho")]
            assert model.plan.draft is None
    assert texts[:2] == texts[2:] and len(dismissed) == 1
