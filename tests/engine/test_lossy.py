"""The lossy modes: each drops what it says, and nothing else."""

import os
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from ntransformer.compression import calibration, disk_copy, requantizer
from ntransformer.engine.wiring import plan_model, start
from ntransformer.errors import StorageError
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.formats.quant import Q4_K
from ntransformer.options.loading import Options
from ntransformer.planning.placement import Tier
from ntransformer.program.ops import matrices
from tests.engine.test_drafts import (  # noqa: F401 - fixtures
    CONTEXT,
    device,
    error,
    file,
    plain_logits,
    small_machine,
    step,
    streaming,
    warnings,
)
from tests.runtime.test_exactness import assert_same_bits
from tests.support.tiny import write_tiny

# ruff: noqa: F811 - the fixtures' names are arguments too


def with_idle_layers(path, idle, layers=6):
    """A model in which those layers add nothing to the hidden state."""
    tensors = open_model(write_tiny(path, layers=layers)).tensors
    with path.open("r+b") as stream:
        for name in (f"blk.{n}.{out}.weight" for n in idle for out in ("attn_output", "ffn_down")):
            os.pwrite(stream.fileno(), bytes(tensors[name].nbytes), tensors[name].offset)
    return open_model(path)


def stages_of(file, options):
    stages = set()
    with closing(start(file, options, lambda stage, *_: stages.add(stage))):
        return stages


@pytest.mark.slow_if_emulated
def test_skipping_drops_the_idle_layers_but_never_the_ends(tmp_path, caplog, device):
    file = with_idle_layers(tmp_path / "m.gguf", (0, 2, 3, 5))
    chunks = [(0, 5), (5, 1)]
    exact = plain_logits(file, chunks, device)
    options = Options(device=device, ctx_size=CONTEXT, skip_threshold=0.9999)
    with closing(start(file, options)) as runner:
        program = runner.plan.placement.program
        assert {group.layer for group in program.groups} == {0, 1, 4, 5, None}
        assert len(program.states) == 4
        for chunk, expected in zip(chunks, exact, strict=True):
            assert_same_bits(step(runner, *chunk), expected)
    assert list(runner.losses) == warnings(caplog)
    assert "drops 2 of 6 layers (2, 3)" in runner.losses[0]


def test_the_memory_that_skipping_frees_is_used(tmp_path):
    file = with_idle_layers(tmp_path / "m.gguf", (2, 3))
    options = streaming(file, 0.8, skip_threshold=0.9999)
    assert plan_model(file, options.exact()).placement.disk_ring
    assert not plan_model(file, options).placement.disk_ring


def test_a_threshold_that_no_layer_reaches_says_so(file):
    (loss,) = plan_model(file, Options(skip_threshold=1)).losses
    assert "drops no layer: the highest cosine is 0." in loss


def test_calibration_is_cached_until_the_file_changes_or_the_cache_is_damaged(tmp_path):
    path, options = tmp_path / "m.gguf", Options(skip_threshold=0.9999)
    file = with_idle_layers(path, (1,), layers=4)
    assert ["calibrate" in stages_of(file, options) for _ in range(2)] == [True, False]
    (stored,) = (tmp_path / "ntransformer" / calibration.FOLDER).iterdir()
    for damaged in (b"", b"nonsense", stored.read_bytes()[:-99]):
        stored.write_bytes(damaged)
        assert "calibrate" in stages_of(file, options)
    assert "(2)" in plan_model(with_idle_layers(path, (2,), layers=4), options).losses[0]


def test_exiting_before_idle_layers_loses_nothing_and_spares_their_bytes(tmp_path, device):
    file = with_idle_layers(tmp_path / "m.gguf", (4, 5, 6), layers=8)
    chunks = [(0, 5), (5, 1), (6, 1)]
    exact = plain_logits(file, chunks, device)
    with closing(start(file, streaming(file, 0.2, device, early_exit=0.9999))) as runner:
        for chunk, expected in zip(chunks, exact, strict=True):
            assert_same_bits(step(runner, *chunk), expected)
        placement = runner.plan.placement
        whole = placement.matrix_bytes(
            [op for op, t in placement.tiers.items() if t != placement.device_tier]
        )
        assert runner.streamed_bytes < 0.95 * len(chunks) * whole
        assert runner.hook.layers_passed_over == 2 * runner.hook.rows == 14
        assert "layers 5 to 6" in runner.losses[0]


def test_a_row_exits_as_it_would_alone_and_leaves_no_hole(file):
    def run(threshold, chunks):
        with closing(start(file, streaming(file, 0.3, early_exit=threshold))) as runner:
            logits = np.concatenate([step(runner, *chunk) for chunk in chunks])
            return logits, runner.hook.layers_passed_over

    (exact,) = plain_logits(file, [(0, 40)])
    assert_same_bits(run(1, [(0, 40)])[0], exact)
    low, high = 0.5, 1.0
    while not 20 < (together := run((low + high) / 2, [(0, 40)]))[1] < 60:
        low, high = ((low + high) / 2, high) if together[1] >= 60 else (low, (low + high) / 2)
    # A row that goes on reads the keys and values of rows that left, which together are all made.
    alone = run((low + high) / 2, [(row, 1) for row in range(40)])
    assert alone[1] == together[1] and 0 < error(alone[0], exact) < 0.5
    assert_same_bits(alone[0], together[0])


def types_by_tier(placement):
    ops = placement.program.ops
    return {
        tier: {m.type.name for op in placement.ops_in(tier) for m in matrices(ops[op])}
        for tier in set(placement.tiers.values())
    }


def test_requantizing_streams_fewer_bytes_from_a_copy_in_the_cache(file, tmp_path, monkeypatch):
    monkeypatch.setattr(requantizer, "WINDOW", 5000)
    before, (exact,) = file.paths[0].read_bytes(), plain_logits(file, [(0, 20)])
    options = streaming(file, 0.5, requant_q4k=True)
    found = []
    for _ in range(2):
        stages = set()
        with closing(start(file, options, lambda s, *_, seen=stages: seen.add(s))) as runner:
            assert ("write" in stages) == (not found)
            found.append(step(runner, 0, 20))
    assert types_by_tier(runner.plan.placement) == {Tier.RAM: {"Q8_0"}, Tier.DISK: {"Q4_K"}}
    assert runner.streamed_bytes < 0.53 * plan_model(file, options.exact()).decode.disk_bytes
    assert "from Q8_0 to Q4_K" in runner.losses[0] and 0 < error(found[0], exact) < 0.05
    assert_same_bits(*found)
    assert file.paths[0].read_bytes() == before

    folder = tmp_path / "ntransformer" / disk_copy.FOLDER
    (copy,) = folder.iterdir()
    os.truncate(copy, 100)
    with closing(start(file, options)) as runner:
        assert_same_bits(step(runner, 0, 20), found[0])
    killed, busy = (copy.with_suffix(f".{pid}.part") for pid in (0, 1))
    killed.touch()
    busy.touch()
    os.utime(killed, (0, 0))
    assert "write" in stages_of(file, streaming(file, 0.7, requant_q4k=True))
    assert len(list(folder.iterdir())) == 2 and busy.exists() and not copy.exists()


@pytest.mark.parametrize(
    "device", ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.slow_if_emulated
def test_beside_a_gpu_a_matrix_is_requantized_alike_in_ram_and_on_disk(tmp_path, device):
    file = open_model(write_tiny(tmp_path / "m.gguf", layers=3))
    in_ram = streaming(file, 0.6, device, requant_q4k=True)
    found = []
    for options, tier in ((in_ram, Tier.RAM), (replace(in_ram, ram="400KiB"), Tier.DISK)):
        with closing(start(file, options)) as runner:
            types = types_by_tier(runner.plan.placement)
            assert (types[Tier.VRAM], types[tier]) == ({"Q8_0"}, {"Q4_K"})
            found.append(step(runner, 0, 4))
    assert_same_bits(*found)
    assert 0 < error(found[0], plain_logits(file, [(0, 4)], device)[0]) < 0.05


def test_a_cache_that_cannot_be_written_stops_only_requantizing(file, tmp_path):
    (tmp_path / "ntransformer").write_text("in the way")
    with closing(start(file, streaming(file, 0.7, self_spec=True))) as runner:
        assert runner.draft is not None
    with pytest.raises(StorageError, match="XDG_CACHE_HOME"):
        start(file, streaming(file, 0.5, requant_q4k=True))


def test_requantizing_with_nothing_to_gain_says_so(file, tmp_path):
    already = open_model(write_tiny(tmp_path / "m.gguf", type=Q4_K, layers=8))
    for model, share in ((file, 1.2), (already, 0.5)):
        with closing(start(model, streaming(model, share, requant_q4k=True))) as runner:
            assert "drops nothing" in runner.losses[0]
            assert_same_bits(step(runner, 0, 3), plain_logits(model, [(0, 3)])[0])


def test_all_modes_at_once_with_a_self_draft(tmp_path):
    file = with_idle_layers(tmp_path / "m.gguf", (2,), layers=10)
    lossy = {"skip_threshold": 0.9999, "early_exit": 0.5, "requant_q4k": True}
    with closing(start(file, streaming(file, 0.6, self_spec=True, **lossy))) as runner:
        assert len(runner.losses) == 3
        first = step(runner, 0, 8)
        assert error(step(runner.draft, 4, 4), first[4:]) < 1
        assert_same_bits(step(runner, 4, 4), first[4:])
