import logging
from contextlib import closing

import pytest

from ntransformer.devices.cuda import presence
from ntransformer.devices.cuda.device import CudaDevice
from ntransformer.devices.cuda.gpu import Memory
from ntransformer.engine import wiring
from ntransformer.engine.loading import Source
from ntransformer.engine.wiring import plan_model, start
from ntransformer.errors import BudgetError, DeviceError, InputError
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.hardware import machine, probes, readers
from ntransformer.options.loading import Options
from ntransformer.planning.batching import Workload
from ntransformer.storage import available
from tests.emulation import EmulatedGpu
from tests.support.tiny import write_tiny

MIB, GIB = 1 << 20, 1 << 30
NO_CARD = presence.NoGpuError("No NVIDIA GPU was found.")
OLD_DRIVER = DeviceError("The driver is too old.")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return open_model(write_tiny(tmp_path_factory.mktemp("wiring") / "m.gguf", layers=8))


@pytest.fixture(autouse=True)
def small_machine(monkeypatch, tmp_path):
    """12 of 16 GiB are free, and there is no GPU."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(machine, "PROBE_BYTES", MIB)
    monkeypatch.setattr(probes, "PROBE_SECONDS", 0.001)
    monkeypatch.setattr(probes, "DISK_PIECE", 1 << 14)
    monkeypatch.setattr(available, "free_ram", lambda: 12 * GIB)
    monkeypatch.setattr(available, "total_ram", lambda: 16 * GIB)
    fail_driver(monkeypatch, NO_CARD)


def fail_driver(monkeypatch, error):
    def check_driver():
        raise error

    monkeypatch.setattr(presence, "check_driver", check_driver)


@pytest.fixture
def card(monkeypatch):
    class Card(EmulatedGpu):
        free_bytes = 3 * GIB

        def memory(self):
            return Memory(self.free_bytes, total=8 * GIB, context=256 * MIB)

    card = Card()
    monkeypatch.setattr(presence, "check_driver", lambda: None)
    monkeypatch.setattr("ntransformer.devices.cuda.driver.Driver", lambda index, cache: card)
    return card


def started(file, **options):
    with closing(start(file, Options(**options))) as runner:
        return runner.plan


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("error", "options", "warns"),
    [
        (NO_CARD, {}, False),
        (NO_CARD, {"vram": "4g"}, True),
        (OLD_DRIVER, {}, True),
        (BudgetError("The GPU ran out of memory."), {}, True),
        (OLD_DRIVER, {"device": "cpu"}, False),
    ],
)
def test_auto_says_why_it_passes_over_a_gpu(file, monkeypatch, caplog, error, options, warns):
    fail_driver(monkeypatch, error)
    assert not started(file, **options).placement.on_gpu
    assert warnings(caplog) == [f"Running on the CPU. {error}"] * warns


@pytest.mark.parametrize("call", [start, plan_model])
def test_a_gpu_that_was_asked_for_is_not_passed_over(file, monkeypatch, call):
    fail_driver(monkeypatch, OLD_DRIVER)
    with pytest.raises(DeviceError, match="too old"):
        call(file, Options(device="cuda"))


def test_auto_passes_over_a_gpu_that_others_have_filled(file, card, caplog):
    card.free_bytes = 50 * MIB
    assert not started(file).placement.on_gpu
    assert not plan_model(file, Options()).placement.on_gpu
    assert ["Running on the CPU" in w and "50 MiB" in w for w in warnings(caplog)] == [True, True]
    for options in ({"device": "cuda"}, {"vram": "1MiB"}):
        with pytest.raises(BudgetError, match="--vram"):
            started(file, **options)


def test_a_plan_for_a_gpu_that_is_not_here(file, caplog):
    whole = plan_model(file, Options(vram="50%"))
    assert whole.placement.budget.vram == wiring.ASSUMED_VRAM // 2
    assert set(whole.assumed) == {"vram", "link"} and whole.bottleneck == "vram"
    assert plan_model(file, Options(), link="1GB/s").placement.on_gpu

    half = wiring.ASSUMED_VRAM_OVERHEAD + whole.placement.workspace + whole.vram_bytes // 2
    options = Options(vram=half, ram="1500KiB", cpu_assist="off")
    tiered = plan_model(file, options, link="6.5GB/s", disk="1MB/s")
    assert (tiered.rates.link, tiered.rates.disk, tiered.bottleneck) == (6.5e9, 1e6, "disk")
    assert tiered.predicted_decode_tok_s == pytest.approx(1e6 / tiered.decode.disk_bytes)
    assert warnings(caplog) == []


def test_default_budgets_are_what_is_free_less_a_margin(file, card):
    budget = started(file).placement.budget
    assert (budget.ram, budget.vram) == (10 * GIB, 3 * GIB) and budget.vram_overhead > 256 * MIB
    budget = started(file, ram="25%", vram="25%").placement.budget
    assert (budget.ram, budget.vram) == (4 * GIB, 2 * GIB)


def test_budgets_above_what_is_free_are_cut_for_a_run_but_not_for_a_plan(file, card, caplog):
    budget = plan_model(file, Options(ram="64g", vram="24g")).placement.budget
    assert (budget.ram, budget.vram) == (64 * GIB, 24 * GIB) and warnings(caplog) == []
    budget = started(file, ram="64g", vram="24g").placement.budget
    assert budget.ram < 12 * GIB and budget.vram == 3 * GIB + 256 * MIB
    assert [text.split()[0] for text in warnings(caplog)] == ["--ram", "--vram"]


def test_a_run_allocates_no_more_vram_than_its_budget_and_frees_it(file, card):
    whole = plan_model(file, Options())
    overhead = whole.placement.budget.vram_overhead
    room = whole.placement.workspace + whole.vram_bytes // 2
    with closing(start(file, Options(vram=overhead + room, cpu_assist="on"))) as runner:
        assert isinstance(runner.device, CudaDevice) and runner.plan.offloaded_at(1)
        used = sum(n for address, n in card.allocations.items() if address not in card.mapped)
        assert room - MIB < used <= room + 256
    assert not card.allocations and not card.link.pinned


@pytest.mark.parametrize(
    ("io", "streams", "direct", "keep_cached"),
    [
        ("auto", False, False, True),
        ("auto", True, True, False),
        ("direct", False, True, True),
        ("buffered", True, False, False),
    ],
)
def test_only_a_model_that_is_read_once_may_stay_cached(
    file, monkeypatch, io, streams, direct, keep_cached
):
    asked, real = [], readers.FileReader
    monkeypatch.setattr(
        readers, "FileReader", lambda paths, **how: asked.append(how) or real(paths, **how)
    )
    plan = started(file, io=io, ram="4MiB" if streams else None)
    assert bool(plan.disk_bytes) == streams
    assert asked == [{"direct": direct, "keep_cached": keep_cached}]


def test_the_context_is_cut_to_the_models_with_a_warning(file, caplog):
    capacity = started(file, ctx_size=9999, parallel=3).placement.capacity
    assert (capacity.context, capacity.pages) == (256, 48)
    assert warnings(caplog) == ["The context is limited to the model's own, 256 tokens."]


@pytest.mark.parametrize("front_end", ["batch", "server"])
def test_sizing_a_run_repeats_no_warning(file, caplog, front_end):
    source, options = Source(file.paths[0]), Options(ctx_size=9999, vram="1GiB", ram="64g")
    if front_end == "batch":
        options = source.for_batch(options, Workload(50, 20, 20), None)
    else:
        options = source.for_server(options)
    assert options.parallel > 1 and warnings(caplog) == []
    source.start(options).close()
    assert [text.split()[0] for text in warnings(caplog)] == ["Running", "--ram", "The"]


def test_calibrating_repeats_no_warning(file, caplog, monkeypatch):
    monkeypatch.setattr(available, "free_ram", lambda: 260 * MIB)
    assert started(file, vram="1GiB", ram="64g", self_spec=True, ctx_size=48).draft
    on_cpu, short_of_ram, streams = warnings(caplog)
    assert on_cpu.startswith("Running") and short_of_ram.startswith("--ram")
    assert "stream from the disk" in streams


def test_a_run_on_a_raw_drive_is_sized_by_the_drives_rate(file, monkeypatch):
    monkeypatch.setattr(readers, "assumed_rates", lambda _: {"disk": 3e9})
    source, options = Source(file.paths[0]), Options(ram="4MiB", ctx_size=48)
    assert source.for_server(options).parallel >= 1
    assert source.for_batch(options, Workload(50, 20, 20), None).parallel > 1


def test_a_kv_type_that_does_not_suit_the_heads(tmp_path):
    narrow = open_model(write_tiny(tmp_path / "m.gguf", head_size=16))
    with pytest.raises(InputError, match="Use f16"):
        plan_model(narrow, Options(kv_type="q8_0"))
