from dataclasses import replace

import pytest

from ntransformer.formats.gguf.model_file import open_model
from ntransformer.models import FAMILIES, add_draft_head
from ntransformer.program import ops
from ntransformer.program.rewrites import layers_of, with_draft, without_groups, without_layers
from tests.models.programs import exact_logits, program_of
from tests.support.tiny import WITH_HEADS, write_tiny

SIZES = {"width": 64, "ffn": 64, "expert_ffn": 32, "heads": 2, "kv_heads": 1}


def tiny(tmp_path, **options):
    return open_model(write_tiny(tmp_path / "m.gguf", **SIZES, **options))


def wiring(program):
    """For each op, the ops whose results it reads. Each must come earlier."""
    writers, wires = {}, []
    for index, op in enumerate(program.ops):
        wires.append([writers[value] for value in ops.inputs(op)])
        assert writers.setdefault(op.dst, index) == index
    return wires


def shared_values(program):
    return {op.dst for op in program.draft.ops} & {op.dst for op in program.ops}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_draft_is_wired_as_before_and_shares_only_the_logits(tmp_path, family):
    program = program_of(tiny(tmp_path, family=family))
    both = with_draft(program, program)
    assert wiring(both.draft) == wiring(program)
    assert shared_values(both) == {program.logits}


@pytest.mark.parametrize("family", WITH_HEADS)
def test_a_head_adds_one_group_and_leaves_the_others_as_they_were(tmp_path, family):
    file = tiny(tmp_path, family=family, head=True)
    plain = program_of(file)
    program = add_draft_head(plain, file.metadata, file.tensors)
    *groups, added = program.groups
    assert (program.ops[: added.ops.start], tuple(groups)) == (plain.ops, plain.groups)
    assert (added.kind, added.ops.stop) == ("mtp", len(wiring(program)))
    own = 2 if family == "qwen4exp" else 1  # Its indexer has one of each too.
    assert (program.states[:-own], program.recurrents[:-own]) == (plain.states, plain.recurrents)
    assert (program.draft.states, program.draft.recurrents) == (program.states, program.recurrents)
    assert program.draft.groups[-1].ops.stop == len(wiring(program.draft))
    assert shared_values(program) == {program.logits}
    assert [op.layer for op in program.experts] == list(range(len(program.experts)))


@pytest.mark.parametrize("dropped", [{0}, {1}, {0, 3}])
def test_a_hybrid_without_some_layers_is_one_whose_layers_add_nothing(tmp_path, dropped):
    file = tiny(tmp_path, family="qwen35", layers=4)
    program, tokens = program_of(file), range(60, 70)
    shorter = without_layers(program, dropped)
    assert [layer.number for layer in layers_of(shorter)] == sorted({0, 1, 2, 3} - dropped)
    kept = (2 * len({0, 2} - dropped), len({1, 3} - dropped))
    assert (len(shorter.recurrents), len(shorter.states)) == kept

    sums = {group.ops[-1] for group in program.groups if group.layer in dropped}
    muted = (replace(op, scale=0.0) if at in sums else op for at, op in enumerate(program.ops))
    expected = exact_logits(file, tokens, replace(program, ops=tuple(muted)))
    assert exact_logits(file, tokens, shorter) == pytest.approx(expected)


@pytest.mark.parametrize("family", ["llama", "granite", "smollm3", "muse-glimmer"])
def test_a_dropped_first_group_still_makes_the_input_of_the_next(tmp_path, family):
    file = tiny(tmp_path, family=family)
    program, tokens = program_of(file), range(60, 70)
    first = program.groups[0]
    output = max(at for at in first.ops if isinstance(program.ops[at], ops.Linear))
    muted = (replace(op, scale=0.0) if at == output else op for at, op in enumerate(program.ops))
    expected = exact_logits(file, tokens, replace(program, ops=tuple(muted)))
    assert exact_logits(file, tokens, without_groups(program, [first])) == pytest.approx(expected)


def test_a_head_on_a_shortened_model_takes_the_next_states(tmp_path):
    file = tiny(tmp_path, family="qwen35", layers=4, head=True)
    program = add_draft_head(without_layers(program_of(file), {2, 3}), file.metadata, file.tensors)
    stateful = (ops.StoreKv, ops.Recall, ops.Remember)
    assert [op.state for op in program.ops if isinstance(op, stateful)] == [2, 1, 2]
    assert wiring(program)


def test_dropped_groups_leave_the_states_of_the_others_where_they_were(tmp_path):
    program = program_of(tiny(tmp_path, family="qwen35", layers=4))
    part = without_groups(program, [group for group in program.groups if group.layer in (0, 1)])
    stateful = (ops.Convolve, ops.DeltaRule, ops.Attention)
    assert [op.state for op in part.ops if isinstance(op, stateful)] == [2, 3, 1]
    assert (part.states, part.recurrents) == (program.states, program.recurrents)
    assert wiring(part)
