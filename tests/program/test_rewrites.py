import pytest

from ntransformer.formats.gguf.model_file import open_model
from ntransformer.models import FAMILIES, trace
from ntransformer.program.ops import inputs
from ntransformer.program.rewrites import with_own_values
from tests.support.tiny import write_tiny


def wiring(program):
    """For each op, the ops whose results it reads."""
    writers = {op.dst: index for index, op in enumerate(program.ops)}
    return [[writers.get(value) for value in inputs(op)] for op in program.ops]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_program_with_its_own_values_is_wired_as_before(tmp_path, family):
    sizes = {"width": 64, "ffn": 64, "expert_ffn": 32, "heads": 2, "kv_heads": 1}
    file = open_model(write_tiny(tmp_path / "m.gguf", family=family, **sizes))
    program = trace(file.metadata, file.tensors)[1]
    renamed = with_own_values(program, program)
    assert wiring(renamed) == wiring(program)
    assert {op.dst for op in renamed.ops} & {op.dst for op in program.ops} == {program.logits}
