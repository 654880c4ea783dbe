"""A draft, and whatever is requantized, must fit in the one budget with all else."""

from functools import partial

import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from ntransformer.devices.cpu import device as cpu
from ntransformer.devices.cuda import workspace as cuda
from ntransformer.errors import BudgetError
from ntransformer.formats.synth import shapes as synth
from ntransformer.planning.layout import Modes, lay_out
from ntransformer.planning.packing import footprint
from ntransformer.planning.placement import Budget, Tier, op_sizes
from ntransformer.planning.schedule import schedule
from ntransformer.program.batch import Capacity
from ntransformer.program.ops import matrices
from tests.planning.models import llama, llama_70b, program_of
from tests.planning.test_llama_70b import GIB, WANTED

SMALL = Capacity(rows=64, outputs=16, sequences=4, context=64, pages=4)
MODEL, DRAFT = llama(8, 256, 768, 500), llama(1, 64, 128, 500, tied=True)
WEIGHTS = sum(op_sizes(MODEL).values())


def device_bytes(placement, draft):
    sizes = op_sizes(placement.program)
    ring = placement.link_ring if placement.on_gpu else placement.disk_ring
    fixed = placement.budget.vram_overhead + footprint(placement.program.vectors)
    weights = sum(sizes[op] for op in placement.ops_in(placement.device_tier))
    return fixed + placement.workspace + ring + weights + (draft.nbytes if draft else 0)


@settings(max_examples=60, deadline=None)
@given(
    share=st.floats(0.2, 1.5),
    on_gpu=st.booleans(),
    source=st.sampled_from([{}, {"draft_model": DRAFT}, {"self_spec": {}}]),
    requantize=st.booleans(),
    low_bit_copies=st.booleans(),
)
def test_every_mode_keeps_to_the_budget(share, on_gpu, source, requantize, low_bit_copies):
    workspace = cuda.workspace_bytes if on_gpu else partial(cpu.workspace_bytes, threads=2)
    limit = int(share * WEIGHTS) + workspace(MODEL, SMALL)
    modes = Modes(tree_rows=33, requantize=requantize, low_bit_copies=low_bit_copies, **source)
    try:
        budget = Budget(GIB, limit) if on_gpu else Budget(limit)
        placement, draft = lay_out(MODEL, budget, SMALL, workspace, modes)
    except BudgetError:
        reject()
    assert device_bytes(placement, draft) <= limit
    if draft and "self_spec" in source:
        ops = placement.program.ops
        resident = {m for op in placement.ops_in(placement.device_tier) for m in matrices(ops[op])}
        used = {matrix for op in draft.program.ops for matrix in matrices(op)}
        assert used <= resident | set(draft.low_bit_copies)


@pytest.mark.parametrize("low_bit_copies", [False, True])
def test_the_groups_that_matter_least_are_streamed(low_bit_copies):
    importance = {(g.kind, g.layer): 1e-6 if g.layer in (2, 5) else 1.0 for g in MODEL.groups}
    workspace = partial(cpu.workspace_bytes, threads=2)
    budget = Budget(int(0.99 * WEIGHTS) + workspace(MODEL, SMALL))
    modes = Modes(self_spec=importance, low_bit_copies=low_bit_copies)
    placement, _ = lay_out(MODEL, budget, SMALL, workspace, modes)
    streamed = set(placement.ops_in(Tier.DISK))
    assert {g.layer for g in MODEL.groups if streamed & set(g.ops)} == {2, 5}


def test_a_70b_and_its_8b_draft_share_a_24_gb_card():
    shape = synth.SHAPES["llama-8b"]
    types = synth.matrix_types(synth.MIXES["q4_k_m"], shape, shape.layers)
    modes = Modes(tree_rows=257, draft_model=program_of(shape, types.__getitem__))
    budget = Budget(42 * GIB, 23 * GIB, 700 << 20)
    placement, draft = lay_out(llama_70b("q4_k_m"), budget, WANTED, cuda.workspace_bytes, modes)
    assert 22.8 * GIB < device_bytes(placement, draft) <= 23 * GIB
    assert not placement.disk_ring and placement.capacity.outputs >= 257
    assert draft.placement.table_tier == Tier.RAM
    # The link has several ops to fetch ahead while the draft runs.
    lags = sorted(slot.lag for slot in schedule(placement).link)
    assert lags[len(lags) // 2] >= 7
