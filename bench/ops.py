"""Where a pass spends its time: each kind of op, with its bytes and its share of the ceiling.

    python bench/ops.py MODEL [--rows 1,512] [--depth 0] [--tree] [--device cuda] [--vram 23GiB]

A kind's ops from all resident layers run back to back, as they do in a pass, so no cache helps
and the gaps between kernels are counted. With --tree the rows are a chain of guesses: their replay
is timed too, and so is a step of the draft head if there is one.
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

from ntransformer.engine.wiring import start
from ntransformer.formats.gguf.model_file import open_model
from ntransformer.hardware.probes import median_seconds
from ntransformer.options.loading import Options
from ntransformer.program.batch import (
    LOOKBACK,
    MAX_RANKED,
    PAGE_SIZE,
    Batch,
    Replay,
    SamplingParams,
    Span,
)
from ntransformer.program.memory import RecurrentLayout
from ntransformer.program.ops import Attention, Convolve, DeltaRule, Linear, Op, matrices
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


def batch_of(rows: int, depth: int, tree: bool = False) -> Batch:
    pages = tuple(range(-(-(depth + rows) // PAGE_SIZE)))
    tokens = tuple((depth + 7 * row) % 256 for row in range(rows))
    parents = tuple(range(-1, rows - 1)) if tree else None
    outputs = tuple(range(rows)) if tree else (rows - 1,)
    return Batch(
        (Span(tokens, depth, pages, parents, earlier=tokens[:1] * LOOKBACK),),
        outputs,
        (SamplingParams(),) * len(outputs),
    )


def seconds_of(runner: Runner, submit: Callable[[], None]) -> float:
    def run() -> None:
        submit()
        runner.executor.fence().wait()

    run()
    return median_seconds(run)


def work_of(runner: Runner, op: Op, batch: Batch) -> tuple[int, int]:
    """Bytes and operations."""
    (span,), rows = batch.spans, batch.rows
    match op:
        case Attention():
            nbytes = op.kv.visible(span.end - 1) * op.kv.token_bytes(runner.capacity.kv_type)
            return nbytes, 4 * op.dst.width * rows * op.kv.visible(span.start + rows // 2)
        case Convolve() | DeltaRule():
            values = runner.plan.placement.program.recurrents[op.state].values
            each = 7 if isinstance(op, DeltaRule) else 2
            return 4 * values * (1 if span.parents else 2), each * values * rows
    weights = sum(weight.rows * weight.columns for weight in matrices(op))
    count = len(batch.outputs) if op.dst.per_output else rows
    return sum(weight.nbytes for weight in matrices(op)), 2 * weights * count


def profile(runner: Runner, ops: Sequence[Op], batch: Batch) -> Iterator[Row]:
    kinds: dict[str, list[Op]] = defaultdict(list)
    for op in ops:
        kinds[kind_of(op)].append(op)
    # A real step first, so that every value holds sane numbers.
    runner.step(batch)
    runner.drain()
    for kind, alike in kinds.items():
        repeated = alike * -(-LEAST_OPS // len(alike))
        seconds = seconds_of(runner, runner.executor.bind(repeated, runner.weights.on_device).run)
        yield Row(kind, len(alike), seconds / len(repeated), *work_of(runner, alike[0], batch))


def replay_of(runner: Runner, rows: int) -> Row:
    def submit() -> None:
        for _ in range(LEAST_OPS):
            runner.replay([Replay(0, tuple(range(rows)))])

    slot_bytes = RecurrentLayout.of(runner.plan.placement.program).slot_bytes
    return Row("replay", 1, seconds_of(runner, submit) / LEAST_OPS, 2 * slot_bytes, 0)


def report(runner: Runner, title: str, rows: Sequence[Row], batch: Batch) -> None:
    rates = runner.plan.rates
    ceiling = rates.vram if runner.plan.placement.on_gpu else rates.ram
    print(
        f"\n{title} at depth {batch.spans[0].start} on {runner.device.name}; "
        f"reads at most {ceiling / 1e9:.0f} GB/s\n"
        f"{'op':<36}{'count':>6}{'µs each':>10}{'ms in all':>10}{'MB':>8}"
        f"{'of ceiling':>11}{'TOP/s':>8}"
    )
    for row in rows:
        print(
            f"{row.kind:<36}{row.count:>6}{row.seconds * 1e6:>10.1f}"
            f"{row.count * row.seconds * 1e3:>10.2f}{row.nbytes / 1e6:>8.1f}"
            f"{row.nbytes / row.seconds / ceiling:>11.0%}"
            f"{row.operations / row.seconds / 1e12:>8.2f}"
        )
    runner.step(batch)
    print(f"{'sum':<52}{sum(row.count * row.seconds for row in rows) * 1e3:>10.2f}")
    print(f"{'whole step':<52}{median_seconds(partial(runner.step, batch)) * 1e3:>10.2f}")


def report_pass(runner: Runner, count: int, depth: int, tree: bool) -> None:
    placement, batch = runner.plan.placement, batch_of(count, depth, tree)
    resident = [
        op
        for index, op in enumerate(placement.program.ops)
        if placement.tiers.get(index, placement.device_tier) == placement.device_tier
    ]
    rows = list(profile(runner, resident, batch))
    if tree and placement.program.recurrents:
        rows.append(replay_of(runner, count))
    report(runner, f"{count} {'guesses' if tree else 'rows'}", rows, batch)


def report_draft(runner: Runner, depth: int) -> None:
    if (program := runner.plan.placement.program.draft) and runner.draft:
        batch = replace(batch_of(1, depth, tree=True), ranked=MAX_RANKED)
        rows = list(profile(runner.draft, program.ops, batch))
        report(runner.draft, "A step of the draft", rows, batch)


def fill(runner: Runner, depth: int) -> None:
    if runner.capacity.states:
        runner.copy_state(0, None)
    for start_at in range(0, depth, runner.capacity.rows):
        runner.step(batch_of(min(runner.capacity.rows, depth - start_at), start_at))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--rows", help="default: 1,512, or 1,4 with --tree")
    parser.add_argument("--depth", default="0")
    parser.add_argument("--tree", action="store_true")
    for flag, default in (("device", "auto"), ("kv-type", "f16"), ("vram", None), ("ram", None)):
        parser.add_argument(f"--{flag}", default=default)
    given = vars(parser.parse_args())
    file, tree = open_model(given.pop("model")), given.pop("tree")
    given["rows"] = given["rows"] or ("1,4" if tree else "1,512")
    counts, depths = ([int(n) for n in given.pop(key).split(",")] for key in ("rows", "depth"))
    guesses = {"draft_nodes": max(counts)} if tree else {"spec": "off"}
    options = Options(ctx_size=max(counts) + max(depths), **guesses, **given)
    with closing(start(file, options, measure_afresh=True)) as runner:
        for depth in depths:
            fill(runner, depth)
            for count in counts:
                report_pass(runner, count, depth, tree)
            report_draft(runner, depth)


if __name__ == "__main__":
    main()
