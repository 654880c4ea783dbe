"""A server standing in for a desktop: a slower link, older kernels and imposed acceptance."""

import ctypes
import subprocess
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ntransformer.decoding.loop import Loop
from ntransformer.decoding.sequence import Request, Sequence
from ntransformer.devices.cpu.device import supported_isas
from ntransformer.devices.cuda import driver
from ntransformer.devices.cuda.slow_link import SlowLink
from ntransformer.engine.loading import Source
from ntransformer.engine.wiring import plan_model, start
from ntransformer.errors import DeviceError, InputError
from ntransformer.hardware import slowing
from ntransformer.options.loading import CPU_KERNELS, Options
from ntransformer.tools import bench
from tests.engine.test_drafts import device, file, small, streaming  # noqa: F401 - fixtures
from tests.engine.test_wiring import small_machine, warnings  # noqa: F401 - a fixture
from tests.support.tiny import write_tiny

# ruff: noqa: F811

ON_CPU = Options(device="cpu", threads=1)
GPUS = pytest.mark.parametrize(
    "device", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)


def decode(loop, prompt, tokens):
    sequence = Sequence(Request(prompt=prompt, max_tokens=tokens), loop.context)
    for _ in loop.run([sequence]):
        pass
    return sequence


class TimedQueue:
    """Copies 50 GB/s, and takes 60 microseconds too long over a pause. A fence is its time."""

    now = 0.0

    def copy(self, dst, src, nbytes):
        self.now += nbytes / 50e9

    copy_back = copy

    def pause(self, seconds):
        assert seconds > 0
        self.now += seconds + 60e-6

    def fence(self):
        return self.now


@pytest.mark.parametrize("rate", [6.5e9, 26e9])
@pytest.mark.parametrize("nbytes", [6 << 10, 1 << 20, 130 << 20])
def test_every_fence_comes_when_the_slow_link_would_reach_it(rate, nbytes):
    link = SlowLink(TimedQueue(), rate, real=50e9, overhead=60e-6)
    for done in range(2, 600, 2):
        link.copy(0, 0, nbytes)
        link.copy_back(0, 0, nbytes)
        assert -1e-9 < done * nbytes / rate - link.fence() <= 60e-6


def test_the_driver_is_given_a_sleep_that_needs_no_python(tmp_path, monkeypatch):
    """A stand-in for the driver's library, which records what it is asked to run."""
    (tmp_path / "driver.c").write_text(
        "void *given[3];\n"
        "int cuLaunchHostFunc(void *stream, void *function, void *data) {\n"
        "  given[0] = stream; given[1] = function; given[2] = data; return data ? 0 : 1; }\n"
    )
    library = str(tmp_path / "driver.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, tmp_path / "driver.c"], check=True)
    monkeypatch.setattr(driver, "DRIVER_LIBRARY", library)
    monkeypatch.setattr(driver, "_host_functions", driver._host_functions.__wrapped__)
    link = SimpleNamespace(enter=lambda: None, stream=driver.cu.CUstream(0x7F12_3456_7000))
    driver._Link.pause(link, 0.0125)
    sleep = ctypes.cast(ctypes.CDLL(None).usleep, ctypes.c_void_p).value
    given = (ctypes.c_void_p * 3).in_dll(ctypes.CDLL(library), "given")
    assert list(given) == [0x7F12_3456_7000, sleep, 12_500]
    with pytest.raises(DeviceError, match="CUDA_ERROR_INVALID_VALUE"):
        driver._Link.pause(link, 0)


@GPUS
def test_a_slowed_link_gives_its_rates_plan_and_the_same_tokens(tmp_path, device):
    file = Source(write_tiny(tmp_path / "m.gguf", layers=3)).file
    options, rate = streaming(file, 0.7, device, spec="off"), 2e8
    found = []
    for each in (options, replace(options, slow_link="200MB/s")):
        with closing(start(file, each)) as runner:
            sequence = decode(Loop(runner), [7], 3)
            assert runner.streamed_bytes > 0
            runner.drain()
            found.append((sequence.tokens, runner.plan, slowing.slowed_rate(runner.device)))
    (tokens, usual, unslowed), (slow_tokens, slow, measured) = found
    assert slow_tokens == tokens and unslowed is None and measured and not usual.assumed
    assert slow.rates.link == rate and slow.bottleneck == "link"
    assert slow.decode.seconds == pytest.approx(slow.decode.link_bytes / rate)


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_a_link_cannot_be_made_faster(file, device, caplog):
    with closing(start(file, replace(streaming(file, 0.5, device), slow_link="900TB/s"))) as runner:
        assert runner.plan.rates.link < 1e12 and not isinstance(runner.device.link, SlowLink)
    assert ["does not slow" in text for text in warnings(caplog)] == [True]


def test_the_cpu_has_no_link_to_slow(file, caplog):
    with closing(start(file, replace(ON_CPU, slow_link="1GB/s"))) as runner:
        assert not runner.plan.assumed
    assert ["no effect" in text for text in warnings(caplog)] == [True]


def test_older_kernels_are_used_and_timed_apart(file):
    best = plan_model(file, ON_CPU).rates
    with closing(start(file, replace(ON_CPU, cpu_kernels="plain"))) as runner:
        assert runner.device.isa == "plain"
        assert (runner.plan.rates == best) == (supported_isas() == ("plain",))
    assert plan_model(file, replace(ON_CPU, cpu_kernels=supported_isas()[-1])).rates == best
    for lacking in set(CPU_KERNELS) - set(supported_isas()):
        with pytest.raises(DeviceError, match="cannot run"):
            plan_model(file, replace(ON_CPU, cpu_kernels=lacking))


def imposing(path, accept, **options):
    workload = bench.Workload(prompt_tokens=(0,), new_tokens=7, repeat=1, accept=accept)
    return bench.bench(Source(path), replace(ON_CPU, **options), workload)


@pytest.mark.parametrize(
    ("draft", "accept", "sizes", "guesses"),
    [
        ("small", 4, {"draft_k": 7}, 7),
        ("small", 6, {"draft_nodes": 16}, 16),
        ("small", 2, {"draft_nodes": 6, "draft_k": 2, "parallel": 2}, 6),
        ("itself", 0, {}, 3),
        ("itself", 1, {"draft_nodes": 9, "draft_k": 3}, 9),
        ("head", 2, {}, 3),
    ],
)
def test_a_round_keeps_just_as_many_guesses_as_are_imposed(
    tmp_path, file, small, draft, accept, sizes, guesses
):
    """Whether the draft is always wrong or always right."""
    path, named = file.paths[0], {"small": small.paths[0], "itself": file.paths[0]}.get(draft)
    if draft == "head":
        path = write_tiny(tmp_path / "m.gguf", family="qwen35moe", head=True)
    report = imposing(path, accept, draft_model=named, **sizes)
    (timing,) = report.timings
    assert (timing.rounds.tokens, timing.rounds.drafted_tokens) == (1 + accept, guesses)
    assert timing.tok_s == pytest.approx(
        sizes.get("parallel", 1) * (1 + accept) / timing.rounds.seconds
    )
    assert report.accepted == accept


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "needs a draft"),
        ({"spec": "lookup"}, "--spec lookup loads none"),
        ({"draft_k": 3}, "Raise --draft-k"),
        ({"draft_nodes": 3}, "Raise --draft-nodes"),
        ({"slow_link": "5B/s"}, "below 1MB/s"),
        ({"cpu_kernels": "sse"}, "avx-vnni"),
    ],
)
def test_a_desktop_that_cannot_be_had_is_refused(file, options, words):
    with pytest.raises(InputError, match=words):
        imposing(file.paths[0], 4, **options)


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_a_cache_of_experts_has_settled_before_it_is_timed(tmp_path, device, monkeypatch):
    shape = {"family": "qwen3moe", "layers": 2, "experts": 32, "used": 4, "expert_ffn": 64}
    source = Source(write_tiny(tmp_path / "m.gguf", **shape))
    options = streaming(source.file, 0.5, device)
    workload = bench.Workload(prompt_tokens=(16,), new_tokens=0, repeat=1, routing="local")
    (settled,) = bench.bench(source, options, workload).timings
    monkeypatch.setattr(bench, "SETTLING_PASSES", 0)
    (cold,) = bench.bench(source, options, workload).timings
    assert settled.experts.vram > 1.2 * cold.experts.vram
