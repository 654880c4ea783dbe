"""Layers that a pass runs several times are held once, and before the others."""

from dataclasses import replace

import numpy as np
import pytest

from ntransformer.planning import tiering
from ntransformer.planning.experts import pools_of
from ntransformer.planning.frequencies import ONE_TOKEN, Frequencies
from ntransformer.planning.placement import op_sizes, repeats
from ntransformer.program.ops import matrices
from tests.planning.models import described


@pytest.fixture(scope="module")
def program():
    return described("inkling-2-mini").model


def test_each_visit_has_its_own_state_and_no_weights_of_its_own(program):
    assert len(program.states) == len(program.experts) == 48
    names = [matrix.name for op in op_sizes(program) for matrix in matrices(program.ops[op])]
    assert sorted(names) == sorted({matrix.name for op in program.ops for matrix in matrices(op)})
    assert all(
        matrices(program.ops[a]) == matrices(program.ops[b]) for a, b in repeats(program).items()
    )
    assert sum(pool.count for pool in pools_of(program)) == 24 * 128


def test_the_loops_matrices_stay_first(program):
    sizes, looped = op_sizes(program), set(repeats(program).values())
    head = sum(sizes[op] for g in program.groups if g.kind == "head" for op in g.ops if op in sizes)
    room = head + sum(sizes[op] for op in looped) + (64 << 20)
    kept = tiering._split(program, sizes, sizes, room, 1, ("attention",)).kept
    assert looped < kept < set(sizes)


def test_the_cache_starts_with_more_of_the_loops_experts_and_is_judged_so(program):
    pool = max(pools_of(program), key=lambda pool: pool.count)
    members = pool.members()
    for held in (0, 100, pool.count // 2, pool.count - 100, pool.count):
        shares = np.bincount(members[:held] // 128, minlength=48) / 128
        assert pool.share(held) == pytest.approx(
            np.mean([shares[op.home] for op in pool.runs]), abs=0.01
        )
    assert pool.share(pool.count // 2) > 0.55
    assert replace(pool, repeats=()).share(pool.count // 2) == 0.5


def test_every_visit_counts_for_the_one_expert_and_its_score_fades_once():
    together, singly = (Frequencies(3, 2, homes=[0, 1, 1]) for _ in range(2))
    chosen = np.zeros((3, 1, 1), np.int32)
    for _ in range(2):
        together.record(0, chosen, ONE_TOKEN)
        for layer in range(3):
            singly.record(layer, chosen[:1], ONE_TOKEN)
    once = 1 + ONE_TOKEN.decay
    for each in (together, singly):
        assert each.scores == pytest.approx([once, 0, 2 * once, 0, 0, 0])
