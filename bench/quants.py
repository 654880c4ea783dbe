"""How quickly each quant type decodes: bytes of weights a second, for one row or for a few.

    python bench/quants.py [--device cuda] [--rows 4]

Each type runs a chain of FFNs of Llama 8B's shape with random weights, far larger than any cache.
"""

import argparse
import ctypes
from contextlib import closing

import numpy as np

from ntransformer.devices.base import Device
from ntransformer.formats import quant
from ntransformer.formats.synth.random_blocks import random_rows
from ntransformer.formats.tensor import Tensor
from ntransformer.hardware.probes import median_seconds
from ntransformer.program.batch import Batch, Capacity, Span
from ntransformer.program.ops import Activation, Embed, Linear, Program, Value, matrices
from ntransformer.storage.available import usable_cores
from ntransformer.stored import cache_folder

WIDTH, HIDDEN = 4096, 14_336
DISTINCT_ROWS = 64


def open_device(name: str) -> Device:
    if name == "cpu":
        from ntransformer.devices.cpu.device import CpuDevice

        return CpuDevice(usable_cores())
    from ntransformer.devices.cuda.device import CudaDevice
    from ntransformer.devices.cuda.driver import Driver

    return CudaDevice(Driver(0, cache_folder()))


def chain_of_ffns(type: quant.QuantType, layers: int) -> Program:
    ops = [Embed(Tensor("table", quant.F32, (1, WIDTH)), Value(0, WIDTH))]
    for layer in range(layers):
        gate, up = (Tensor(f"{name}.{layer}", type, (HIDDEN, WIDTH)) for name in ("gate", "up"))
        down = Tensor(f"down.{layer}", type, (WIDTH, HIDDEN))
        ops.append(
            Linear(ops[0].dst, (gate, up), Value(len(ops), HIDDEN), activation=Activation.SILU)
        )
        ops.append(Linear(ops[-1].dst, (down,), Value(len(ops), WIDTH)))
    return Program(tuple(ops), (), (), ops[-1].dst)


def upload(device: Device, weight: Tensor, rows: np.ndarray) -> int:
    address = device.allocate(weight.nbytes)
    if device.link is None:
        ctypes.memmove(address, rows.ctypes.data, weight.nbytes)
    else:
        device.link.copy(address, rows.ctypes.data, weight.nbytes)
        device.link.fence().wait()
    return address


def bytes_per_second(device: Device, type: quant.QuantType, layers: int, rows: int) -> float:
    program, random = chain_of_ffns(type, layers), np.random.default_rng(0)
    weights = [weight for op in program.ops for weight in matrices(op)]
    contents = {
        (count, columns): np.tile(
            random_rows(type, DISTINCT_ROWS, columns, random, columns**-0.5),
            (count // DISTINCT_ROWS, 1),
        )
        for count, columns in {weight.shape for weight in weights}
    }
    addresses = {w.name: upload(device, w, contents[w.shape]) for w in weights}
    with closing(device.executor(program, Capacity(rows, 1, 1, rows, 0))) as executor:
        subgraph = executor.bind(program.ops, addresses)
        embeddings = random.standard_normal((rows, WIDTH), np.float32).view(np.uint8)
        executor.begin(Batch((Span((0,) * rows, 0, ()),)), embeddings)

        def run() -> None:
            for _ in range(4):
                subgraph.run()
            executor.fence().wait()

        return 4 * sum(weight.nbytes for weight in weights) / median_seconds(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--types", help="such as Q4_K,IQ2_XS; default: all quantized types")
    given = parser.parse_args()
    wanted = given.types.split(",") if given.types else None
    types = [t for t in quant.SUPPORTED if (t.name in wanted if wanted else not t.is_float)]
    with closing(open_device(given.device)) as device:
        print(f"{device.name}\n{'type':<10}{'GB/s':>8}{'of Q4_K':>9}")
        yardstick = bytes_per_second(device, quant.Q4_K, given.layers, given.rows)
        for type in types:
            rate = bytes_per_second(device, type, given.layers, given.rows)
            print(f"{type.name:<10}{rate / 1e9:>8.1f}{rate / yardstick:>9.2f}", flush=True)


if __name__ == "__main__":
    main()
