from hypothesis import given, settings
from hypothesis import strategies as st

from ntransformer.program.batch import Capacity
from ntransformer.program.frames import kv_bytes
from ntransformer.program.memory import ALIGNMENT, lay_out_scratch
from ntransformer.program.ops import Linear, Program, Value, inputs
from tests.planning.models import llama, llama_70b


@st.composite
def graphs(draw):
    """Ops that read any earlier values."""
    values, ops = [], []
    for index in range(draw(st.integers(1, 25))):
        dst = Value(index, draw(st.integers(1, 300)), draw(st.booleans()))
        earlier = st.sampled_from(values or [Value(-1, 1)])
        ops.append(Linear(draw(earlier), (), dst, residual=draw(st.none() | earlier)))
        values.append(dst)
    return Program(tuple(ops), (), (), draw(st.sampled_from(values)))


@settings(deadline=None)
@given(graphs() | st.just(llama(3, 64, 160, 300)), st.integers(1, 40), st.integers(1, 40))
def test_no_value_is_overwritten_before_its_last_use(program, rows, outputs):
    scratch = lay_out_scratch(program, Capacity(rows, outputs, 1, 64, 4))

    def extent(value):
        start = scratch.offsets[value]
        return start, start + 4 * value.width * (outputs if value.per_output else rows)

    for index, op in enumerate(program.ops):
        start, end = extent(op.dst)
        assert start % ALIGNMENT == 0 and end <= scratch.nbytes
        needed = {program.logits, *(v for later in program.ops[index:] for v in inputs(later))}
        for first, last in map(extent, needed & {done.dst for done in program.ops[:index]}):
            assert last <= start or end <= first


def test_scratch_does_not_grow_with_depth():
    capacity = Capacity(32, 4, 1, 64, 4)
    shallow, deep = (lay_out_scratch(llama(n, 64, 160, 300), capacity).nbytes for n in (4, 40))
    assert deep == shallow


def test_the_kv_of_llama_70b_is_320_kib_a_token():
    program = llama_70b("q4_k_m")
    assert kv_bytes(program, Capacity(1, 1, 1, 4096, 256)) == 4096 * 320 << 10
    assert kv_bytes(program, Capacity(1, 1, 1, 4096, 256, "q8_0")) == 4096 * 170 << 10
