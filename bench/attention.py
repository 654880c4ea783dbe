"""Times the GPU's attention alone, at depth, in the shapes of some real models.

    python bench/attention.py [--depths 4096,32768,131072] [--kv-types f16,q8_0]

Decoding is given in GB/s of KV, and a prompt's chunk in TFLOP/s. Keys and values are random.
"""

import argparse
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ntransformer.devices.cuda.device import CudaDevice
from ntransformer.devices.cuda.driver import Driver
from ntransformer.formats.quant import F32
from ntransformer.formats.tensor import Tensor
from ntransformer.hardware.probes import median_seconds
from ntransformer.program.batch import PAGE_SIZE, Batch, Capacity, Span
from ntransformer.program.ops import Attention, Embed, Group, Op, Program, StoreKv, Value
from ntransformer.program.states import KvState
from ntransformer.stored import cache_folder

ROWS = 2048


class Shape(NamedTuple):
    heads: int
    kv: KvState
    layers: int


SHAPES = {
    "gpt-oss": Shape(64, KvState(8, 64), 12),
    "Llama 8B": Shape(32, KvState(8, 128), 32),
    "Qwen3.5-27B": Shape(24, KvState(4, 256), 16),
    "Qwen3.5-35B": Shape(16, KvState(2, 256), 10),
}


def program_of(shape: Shape) -> Program:
    """The embeddings stand for every layer's queries, keys and values, and for the angles."""
    heads, kv, layers = shape
    qkv, angles = Value(0, (heads + 2 * kv.heads) * kv.head_size), Value(1, 64)
    table, scale = Tensor("table", F32, (1, qkv.width)), kv.head_size**-0.5
    ops: list[Op] = [Embed(table, qkv), Embed(table, angles)]
    for layer in range(layers):
        dst = Value(2 + layer, heads * kv.head_size)
        ops.append(Attention(qkv, angles, dst, heads, kv, layer, scale))
    return Program(tuple(ops), (Group("head", None, range(len(ops))),), (kv,) * layers, ops[-1].dst)


class Layers:
    def __init__(self, device: CudaDevice, shape: Shape, kv_type: str, depth: int) -> None:
        self.shape, self._kv_type, program = shape, kv_type, program_of(shape)
        self._pages = tuple(range((depth + ROWS) // PAGE_SIZE))
        capacity = Capacity(ROWS, 1, 1, depth + ROWS, len(self._pages), kv_type)
        self.executor, self._ops = device.executor(program, capacity), program.ops[2:]
        first, random = self._ops[0], np.random.default_rng(0)
        self._embeddings = np.zeros((0, 0), np.uint8)
        self._begin(0, ROWS)
        self.executor.write(first.qkv, random.standard_normal((ROWS, first.qkv.width), np.float32))
        self.executor.write(first.angles, np.tile(np.float32([1, 0]), (ROWS, 32)))
        stores = [StoreKv(op.qkv, op.angles, op.dst, op.heads, op.kv, op.state) for op in self._ops]
        store = self.executor.bind(stores, {})
        for start in range(0, depth, ROWS):
            self._begin(start, ROWS)
            store.run()

    def decode(self, depth: int) -> float:
        return depth * self.shape.kv.token_bytes(self._kv_type) / self._seconds(self._ops, depth, 1)

    def prefill(self, depth: int, rows: int = ROWS) -> float:
        operations = 4 * rows * (depth + rows / 2) * self.shape.heads * self.shape.kv.head_size
        return operations / self._seconds(self._ops[:1], depth, rows)

    def _begin(self, start: int, rows: int) -> None:
        self.executor.begin(Batch((Span((0,) * rows, start, self._pages),)), self._embeddings)

    def _seconds(self, ops: Sequence[Op], depth: int, rows: int) -> float:
        """For one layer."""
        self._begin(depth, rows)
        repeated = [*ops] * (4 if rows == 1 else 1)
        with closing(self.executor.bind(repeated, {})) as subgraph:

            def run() -> None:
                subgraph.run()
                self.executor.read(ops[0].dst, range(1))

            run()
            return median_seconds(run) / len(repeated)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--depths", default="4096,32768,131072")
    parser.add_argument("--kv-types", default="f16,q8_0")
    given = parser.parse_args()
    depths = [int(depth) for depth in given.depths.split(",")]
    print(f"| Shape | KV | Decode, GB/s at {given.depths} | Prefill, TFLOP/s |\n|---|---|---|---|")
    with closing(CudaDevice(Driver(0, cache_folder()))) as device:
        for name, shape in SHAPES.items():
            for kv_type in given.kv_types.split(","):
                layers = Layers(device, shape, kv_type, max(depths))
                decode = ", ".join(f"{layers.decode(depth) / 1e9:,.0f}" for depth in depths)
                prefill = ", ".join(f"{layers.prefill(depth) / 1e12:.0f}" for depth in depths)
                print(f"| {name} | {kv_type} | {decode} | {prefill} |", flush=True)
                layers.executor.close()


if __name__ == "__main__":
    main()
