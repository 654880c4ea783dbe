"""Where a pass spends its time: each kind of op, with its bytes and its share of the ceiling.

    python bench/ops.py MODEL [--rows 1,512] [--depth 0] [--device cuda] [--vram 23GiB]

A kind's ops from all resident layers run back to back, as they do in a pass, so no cache helps
and the gaps between kernels are counted.
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from ntransformer.engine.wiring import start
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.hardware.probes import median_seconds
from ntransformer.options.loading import Options
from ntransformer.program.batch import PAGE_SIZE, Batch, SamplingParams, Span
from ntransformer.program.ops import Attention, Linear, Op, matrices
from ntransformer.runtime.runner import Runner

LEAST_OPS = 32
"""Short lists are repeated to this length, so that the wait at the end does not count."""


@dataclass(frozen=True)
class Row:
    kind: str
    count: int
    seconds: float
    """This and the rest are for one op."""
    nbytes: int
    operations: int


def kind_of(op: Op) -> str:
    if not isinstance(op, Linear):
        return type(op).__name__.lower()
    names = (re.sub(r"^blk\.\d+\.|\.weight$", "", weight.name) for weight in op.weights)
    return "+".join(names) + " " + "+".join(dict.fromkeys(w.type.name for w in op.weights))


def batch_of(rows: int, depth: int, first: int = 0) -> Batch:
    pages = tuple(range(-(-(depth + rows) // PAGE_SIZE)))
    tokens = tuple((first + 7 * row) % 256 for row in range(rows))
    return Batch((Span(tokens, depth, pages),), (rows - 1,), (SamplingParams(),))


def profile(runner: Runner, rows: int, depth: int) -> Iterator[Row]:
    placement, executor = runner.plan.placement, runner.executor
    kinds: dict[str, list[Op]] = defaultdict(list)
    for index, op in enumerate(placement.program.ops):
        if placement.tiers.get(index, placement.device_tier) == placement.device_tier:
            kinds[kind_of(op)].append(op)
    # Real steps first, so that the KV and every value hold sane numbers.
    for cell in range(0, depth, runner.capacity.rows):
        runner.step(batch_of(min(runner.capacity.rows, depth - cell), cell, cell))
    runner.step(batch_of(rows, depth))
    runner.drain()
    for kind, ops in kinds.items():
        repeated = ops * -(-LEAST_OPS // len(ops))
        subgraph = executor.bind(repeated, runner.weights.on_device)

        def run(subgraph=subgraph) -> None:
            subgraph.run()
            executor.fence().wait()

        run()
        op = ops[0]
        nbytes = sum(weight.nbytes for weight in matrices(op))
        weights = sum(weight.rows * weight.columns for weight in matrices(op))
        operations = 2 * weights * (1 if op.dst.per_output else rows)
        if isinstance(op, Attention):
            nbytes = (depth + rows) * op.kv.token_bytes(runner.capacity.kv_type)
            operations = 4 * op.dst.width * rows * (depth + (rows + 1) // 2)
        yield Row(kind, len(ops), median_seconds(run) / len(repeated), nbytes, operations)


def report(runner: Runner, rows: int, depth: int) -> None:
    rates = runner.plan.rates
    ceiling = rates.vram if runner.plan.placement.on_gpu else rates.ram
    print(
        f"\n{rows} rows at depth {depth} on {runner.device.name}; "
        f"reads at most {ceiling / 1e9:.0f} GB/s\n"
        f"{'op':<36}{'count':>6}{'µs each':>10}{'ms in all':>10}{'MB':>8}"
        f"{'of ceiling':>11}{'TOP/s':>8}"
    )
    total = 0.0
    for row in profile(runner, rows, depth):
        total += row.count * row.seconds
        print(
            f"{row.kind:<36}{row.count:>6}{row.seconds * 1e6:>10.1f}"
            f"{row.count * row.seconds * 1e3:>10.2f}{row.nbytes / 1e6:>8.1f}"
            f"{row.nbytes / row.seconds / ceiling:>11.0%}"
            f"{row.operations / row.seconds / 1e12:>8.2f}"
        )
    batch = batch_of(rows, depth)
    runner.step(batch)
    print(f"{'sum':<52}{total * 1e3:>10.2f}")
    print(f"{'whole step':<52}{median_seconds(lambda: runner.step(batch)) * 1e3:>10.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--rows", default="1,512")
    parser.add_argument("--depth", default="0")
    for flag, default in (("device", "auto"), ("kv-type", "f16"), ("vram", None), ("ram", None)):
        parser.add_argument(f"--{flag}", default=default)
    given = vars(parser.parse_args())
    file = open_model(given.pop("model"))
    counts, depths = ([int(n) for n in given.pop(key).split(",")] for key in ("rows", "depth"))
    options = Options(ctx_size=max(counts) + max(depths), **given)
    with closing(start(file, options, measure_afresh=True)) as runner:
        for depth in depths:
            for rows in counts:
                report(runner, rows, depth)


if __name__ == "__main__":
    main()
