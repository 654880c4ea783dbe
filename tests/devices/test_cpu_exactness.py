"""Within one instruction set, nothing but a row's own inputs may change a bit of its result."""

import ctypes
from itertools import pairwise

import numpy as np
import pytest

from ntransformer.devices.cpu import pool
from ntransformer.devices.cpu.device import CpuDevice, supported_isas
from ntransformer.formats.quant import F16, Q4_K, Q8_0, SUPPORTED
from ntransformer.formats.synth.random_blocks import random_rows
from ntransformer.formats.tensor import Tensor
from ntransformer.program.batch import PAGE_SIZE, Batch, Capacity, SamplingParams, Span
from ntransformer.program.mailbox import Mailbox
from ntransformer.program.ops import (
    Activation,
    Attention,
    Experts,
    Linear,
    Norm,
    Rope,
    RopeTable,
    Stack,
    pointer_table,
)
from ntransformer.program.states import KvState
from ntransformer.storage.memory import view
from tests.devices.programs import VOCABULARY, transformer
from tests.support.devices import Sketch, begin, capacity_for, chain, pages_for, run_step

pytestmark = pytest.mark.parametrize("isa", supported_isas())


@pytest.fixture
def open_device(isa):
    devices = []

    def open_(threads):
        devices.append(CpuDevice(threads, isa))
        return devices[-1]

    yield open_
    for device in devices:
        device.close()


def place(device, stored, skew=0):
    addresses = {name: device.allocate(skew + data.nbytes) + skew for name, data in stored.items()}
    for name, data in stored.items():
        ctypes.memmove(addresses[name], data.tobytes(), data.nbytes)
    return addresses


def assert_same_bits(actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


@pytest.mark.parametrize("type", SUPPORTED, ids=lambda type: type.name)
def test_a_matmul_row_ignores_its_batch_threads_and_addresses(open_device, rng, type):
    columns, rows = {256: 512, 128: 384, 64: 448}.get(type.block_size, 352), 263
    sketch = Sketch(columns)
    weights = tuple(sketch.matrix(type, random_rows(type, 37, columns, rng)) for _ in range(2))
    norm = Norm(sketch.vector(rng.uniform(0.5, 1.5, columns)), 1e-5)
    op = sketch.add(Linear(sketch.embedded, weights, sketch.value(37), norm, Activation.SILU))
    program, x = sketch.program(), rng.standard_normal((rows, columns), np.float32)

    def multiply(threads, skew, cuts):
        device = open_device(threads)
        executor = device.executor(program, capacity_for(rows))
        subgraph = executor.bind([op], place(device, sketch.stored, skew))
        for part in np.split(x, cuts):
            begin(executor, program, chain(len(part)))
            executor.write(op.src, part)
            subgraph.run()
            yield executor.read(op.dst)

    expected = np.concatenate([*multiply(1, 0, range(1, rows))])
    assert_same_bits(np.concatenate([*multiply(2, 1, [])]), expected)
    assert_same_bits(np.concatenate([*multiply(3, 38, np.cumsum(range(1, 14)))]), expected)


class Attender:
    """One attention op, given each row's Q, K and V directly."""

    CONTEXT = 608

    def __init__(self, device, heads, kv, kv_type):
        sketch = Sketch(32)
        qkv = sketch.input((heads + 2 * kv.heads) * kv.head_size)
        angles = sketch.add(RopeTable(Rope(16, 1e4), sketch.value(16)))
        dst = sketch.value(heads * kv.head_size)
        self.op = sketch.add(Attention(qkv, angles.dst, dst, heads, kv, 0, kv.head_size**-0.5))
        self.program = sketch.program()
        pages = 2 * pages_for(self.CONTEXT)
        capacity = Capacity(self.CONTEXT, 1, 2, self.CONTEXT, pages, kv_type)
        self.executor = device.executor(self.program, capacity)
        self.subgraph = self.executor.bind([angles, self.op], {})

    def run(self, qkv, *spans):
        begin(self.executor, self.program, Batch(spans))
        self.executor.write(self.op.qkv, qkv)
        self.subgraph.run()
        return self.executor.read(self.op.dst)

    def extend(self, qkv, start, pages, parents=None):
        return self.run(qkv, Span((0,) * len(qkv), start, pages, parents))


def two_page_tables(rng):
    pages = rng.permutation(2 * pages_for(Attender.CONTEXT)).reshape(2, -1)
    return tuple(pages[0].tolist()), tuple(pages[1].tolist())


SHAPES = [
    pytest.param(2, KvState(2, 48), "f16", id="mha_f16"),
    pytest.param(6, KvState(2, 64), "f16", id="gqa_f16"),
    pytest.param(5, KvState(1, 96), "q8_0", id="mqa_q8_0"),
    pytest.param(3, KvState(1, 32, 3), "f16", id="short_window"),
    pytest.param(2, KvState(1, 32, 270), "f16", id="long_window"),
]


@pytest.mark.parametrize(("heads", "kv", "kv_type"), SHAPES)
def test_attention_ignores_chunks_pages_threads_and_neighbours(
    open_device, rng, heads, kv, kv_type
):
    whole, pieces = (Attender(open_device(threads), heads, kv, kv_type) for threads in (1, 9))
    qkv = rng.standard_normal((560, whole.op.qkv.width), np.float32)
    expected = whole.extend(qkv, 0, tuple(range(pages_for(len(qkv)))))

    pages, other = two_page_tables(rng)
    cuts = [0, 1, 3, 100, 254, 255, 257, 258, 261, 510, 513, 514, 515, 540, 558, 559, 560]
    for index, (start, end) in enumerate(pairwise(cuts)):
        if index % 3:
            actual = pieces.extend(qkv[start:end], start, pages)
        else:
            spans = Span((0,), index // 3, other), Span((0,) * (end - start), start, pages)
            actual = pieces.run(np.concatenate([qkv[-1:], qkv[start:end]]), *spans)[1:]
        assert_same_bits(actual, expected[start:end])


@pytest.mark.parametrize(("heads", "kv", "kv_type"), SHAPES)
@pytest.mark.parametrize("length", [0, 21, 252])
def test_a_tree_node_equals_its_path_as_a_chain(open_device, rng, heads, kv, kv_type, length):
    tree, plain = (Attender(open_device(threads), heads, kv, kv_type) for threads in (8, 1))
    parents = tuple(int(rng.integers(max(-1, node - 4), node)) for node in range(30))
    qkv = rng.standard_normal((length + len(parents), tree.op.qkv.width), np.float32)
    tree_pages, plain_pages = two_page_tables(rng)
    if length:
        tree.extend(qkv[:length], 0, tree_pages)
        plain.extend(qkv[:length], 0, plain_pages)
    nodes = qkv[length:]
    first = tree.extend(nodes[:28], length, tree_pages, parents[:28])
    actual = np.concatenate([first, tree.extend(nodes[28:], length + 28, tree_pages, parents)])

    paths = {-1: []}
    for node, parent in enumerate(parents):
        path = paths[node] = [*paths[parent], node]
        assert_same_bits(actual[path], plain.extend(nodes[path], length, plain_pages))


@pytest.mark.parametrize("type", [F16, Q8_0, Q4_K], ids=lambda type: type.name)
def test_logits_of_a_prompt_equal_those_of_single_steps(open_device, rng, type):
    program, stored = transformer(rng, type)
    tokens = rng.integers(0, VOCABULARY, 2 * PAGE_SIZE + 3).tolist()

    def logits(threads, chunk, pages):
        device = open_device(threads)
        executor = device.executor(program, capacity_for(len(tokens), len(tokens)))
        subgraph = executor.bind(program.ops, place(device, stored))
        for start in range(0, len(tokens), chunk):
            part = tokens[start : start + chunk]
            outputs, draws = tuple(range(len(part))), (SamplingParams(),) * len(part)
            batch = Batch((Span(tuple(part), start, pages),), outputs, draws)
            yield run_step(executor, program, stored, [subgraph], batch)[1]

    stepwise = np.concatenate([*logits(1, 1, (0, 1, 2))])
    assert_same_bits(np.concatenate([*logits(4, len(tokens), (2, 0, 1))]), stepwise)


def test_pausing_at_every_chance_changes_nothing(open_device, rng, monkeypatch):
    program, stored = transformer(rng, Q4_K)
    tokens = rng.integers(0, VOCABULARY, 150).tolist()
    span = Span(tuple(tokens), 0, tuple(range(pages_for(len(tokens)))))
    batch = Batch((span,), tuple(range(len(tokens))), (SamplingParams(),) * len(tokens))

    def logits(threads):
        device = open_device(threads)
        executor = device.executor(program, capacity_for(len(tokens), len(tokens)))
        subgraph = executor.bind(program.ops, place(device, stored))
        return run_step(executor, program, stored, [subgraph], batch)[1]

    expected = logits(2)
    monkeypatch.setattr(pool, "TURN_NANOSECONDS", 0)
    for threads in (1, 2):
        assert_same_bits(logits(threads), expected)


@pytest.mark.parametrize("type", [F16, Q8_0, Q4_K], ids=lambda type: type.name)
def test_an_experts_row_ignores_its_batch_the_pointer_table_and_the_mailbox(
    open_device, rng, monkeypatch, type
):
    """Every row uses expert 0, which so has more rows than a tile takes."""
    count, used, size, rows = 5, 2, 256, 260
    device, sketch = open_device(3), Sketch(size)
    stack = Stack(Tensor("stack", type, (count, size, size)), size)
    values = sketch.embedded, sketch.input(2 * used), sketch.value(used * size)
    op = sketch.add(Experts(*values, stack, stack, stack, 0))
    data = random_rows(type, 3 * count * size, size, rng, size**-0.5)
    steps = np.arange(3 * count).reshape(count, 3) * (data.nbytes // (3 * count))
    entries = place(device, {"all": data})["all"] + steps
    program, at_hand = sketch.program(), entries.copy()
    executor, table = (
        device.executor(program, capacity_for(rows)),
        {pointer_table(0): at_hand.ctypes.data},
    )
    subgraph = executor.bind([op], table)
    x, choices = rng.standard_normal((rows, size), np.float32), np.zeros((rows, 4), np.float32)
    choices[np.arange(rows), rng.integers(0, used, rows)] = rng.integers(1, count, rows)

    def results(part, waves=(range(count),)):
        begin(executor, program, chain(len(x[part])))
        executor.write(op.src, x[part])
        executor.write(op.choices, choices[part])
        executor.write(op.dst, np.float32("nan"))
        for wave in waves:
            at_hand[:] = entries * np.isin(range(count), wave)[:, None]
            subgraph.run()
        return executor.read(op.dst)

    expected = results(slice(None))
    monkeypatch.setattr(pool, "TURN_NANOSECONDS", 0)
    for part in (slice(0, 1), slice(1, 4), slice(215, None)):
        assert_same_bits(results(part, [[1, 3], [], [0], [2, 4]]), expected[part])
    assert_same_bits(results(slice(259, None)), expected[259:])

    layout = Mailbox.of(3, size, used)
    address = device.allocate_mapped(layout.nbytes)
    box = np.frombuffer(view(address, layout.nbytes), np.float32)
    for offset, posted in ((layout.inputs, x[:3]), (layout.choices, choices[:3])):
        box[offset // 4 :][: posted.size] = posted.ravel()
    for some in (3, 1):
        box[layout.results // 4 :] = 0
        begin(executor, program, chain(some))
        executor.bind([op], table | layout.addresses(address)).run()
        found = box[layout.results // 4 :][: expected[:some].size]
        assert_same_bits(found, expected[:some].ravel())
