"""Times prefill and decoding through the generation loop, beside ceilings from the same run."""

import logging
import math
import random
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import cast

from ntransformer.decoding.loop import Loop, Stepper
from ntransformer.decoding.sampling import Sampling
from ntransformer.decoding.sequence import Request, Sequence
from ntransformer.decoding.shares import prompt_seconds
from ntransformer.engine.loading import Source
from ntransformer.engine.speculation import speculation_for
from ntransformer.engine.wiring import start
from ntransformer.errors import BudgetError, ContextError, InputError
from ntransformer.hardware.host import Host, describe_host
from ntransformer.hardware.machine import process_vram
from ntransformer.hardware.slowing import slowed_rate
from ntransformer.options.loading import MAX_DRAFT_DEPTH, Options
from ntransformer.planning.plan import Plan
from ntransformer.planning.rounds import DEPTH, WIDTH, full_round_seconds
from ntransformer.program.batch import ExpertUses
from ntransformer.progress import Progress, silent
from ntransformer.speculation.speculator import MOST_ROWS, Speculation
from ntransformer.tools.acceptance import AcceptingStepper
from ntransformer.tools.routing import RoutedRunner

log = logging.getLogger(__name__)

LEAD_IN = 2
"""Untimed passes before each timed decode. They use up the weights fetched during the prefill."""

WARM_UP_TOKENS = 8

SETTLING_PASSES, SETTLING_TOKENS = 256, 64
"""The most passes that a cache of experts gets to find the favourites, and each reply's length."""

GREEDY, WANDERING = Sampling(temperature=0), Sampling(temperature=100, top_k=40, top_p=1)
"""Greedy text soon repeats itself, and so would a model's own choices of experts."""

IMPOSED_DEPTHS = (3, 8)
"""With imposed acceptance and no --draft-k: of a chain, and the most of a tree of a given size."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """At each depth: a prefill test for each prompt length but 0, then a decode test."""

    prompt_tokens: tuple[int, ...] = (512,)
    new_tokens: int = 128
    depths: tuple[int, ...] = (0,)
    repeat: int = 3
    speculate: bool = False
    """As the options say. With both a depth and a size of tree, every round has them in full."""
    routing: str = "uniform"
    """Of experts: imposed as "uniform" or "local", or the model's "own"."""
    accept: int | None = None
    """Guesses that each round keeps, whatever they are."""


@dataclass(frozen=True, slots=True)
class Rounds:
    """Means for a round, which is a pass and the drafting before it. Counts are of one sequence."""

    seconds: float
    draft_seconds: float
    tokens: float
    drafted_tokens: float
    streamed_bytes: float
    predicted_seconds: float | None = None
    """If every round has the same size."""


@dataclass(frozen=True, slots=True)
class Hits:
    """The share of uses that found their expert in each tier, in the median run."""

    vram: float
    ram: float
    disk: float
    disk_bytes_per_token: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Timing:
    kind: str
    """Either "prefill" or "decode"."""
    tokens: int
    """Of each sequence."""
    depth: int
    """Tokens of each sequence that were in the context before."""
    tok_s: float
    """The median of `runs`, over all sequences together."""
    runs: list[float]
    predicted_tok_s: float | None
    """None where it would depend on how many guesses are right."""
    streamed_bytes_per_token: float
    share_of_limit: float | None
    rounds: Rounds | None = None
    """Of a decode test with speculation."""
    experts: Hits | None = None
    """If experts are cached."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    device: str
    plan: Plan
    timings: list[Timing]
    limit_tok_s: float
    """Of decoding, if a pass cost nothing but moving its weights."""
    predicted_tok_s: float
    bottleneck: str
    load_seconds: float
    peak_vram_bytes: int | None
    peak_rss_bytes: int | None
    host: Host
    slowed_link: float | None
    """What the link was measured to carry after the tests, if it was slowed."""
    accepted: int | None
    """Of each round, if that was imposed."""


@dataclass(frozen=True, slots=True)
class _Test:
    kind: str
    tokens: int
    depth: int

    @property
    def context(self) -> int:
        return self.depth + self.tokens + (1 if self.kind == "prefill" else 2 + LEAD_IN)

    def in_whole_rounds(self, tokens: int) -> "_Test":
        """A last round that is cut short would cost as much as the others."""
        whole = -(-self.tokens // tokens) * tokens
        return replace(self, tokens=whole) if self.kind == "decode" else self


@dataclass(frozen=True, slots=True)
class _Run:
    tokens: int
    seconds: float
    streamed_bytes: int
    uses: ExpertUses
    rounds: Rounds | None = None


def bench(
    source: Source, options: Options, workload: Workload, progress: Progress = silent
) -> Report:
    parallel = options.parallel
    tests = list(_tests(workload, parallel))
    if (accept := workload.accept) is not None:
        options = _with_room_to_accept(options, accept)
        tests = [test.in_whole_rounds(1 + accept) for test in tests]
    elif not workload.speculate:
        options = replace(options, spec="off")
    options = replace(options, ctx_size=_context(tests, options, source.spec.context))
    draft, began = source.draft(options), perf_counter()
    runner = start(source.file, options, progress, measure_afresh=True, draft_file=draft)
    with closing(runner):
        load_seconds, plan = perf_counter() - began, runner.plan
        if runner.capacity.sequences < parallel:
            raise BudgetError(
                f"The budget allows {runner.capacity.sequences} sequences in a pass, not "
                f"{parallel}. Lower --parallel or allow more memory."
            )
        even = workload.routing == "uniform"
        step = plan.cost(parallel, 0, parallel, even=even)
        limit = parallel / step.floor_seconds
        speculation = speculation_for(runner, options)
        if speculation and options.draft_k and options.draft_nodes:
            speculation = replace(speculation, exhaustive=True)
        depth = max(test.depth for test in tests)
        stepper: Stepper = runner
        if plan.placement.experts and workload.routing != "own":
            stepper = RoutedRunner(runner, local=workload.routing == "local")
        if accept is not None:
            if runner.draft is None:
                raise InputError(
                    "--accept needs a draft to make the guesses. Pass --draft-model, or a model "
                    "with a draft head."
                )
            if runner.capacity.outputs < parallel * (1 + (options.draft_nodes or 0)):
                raise BudgetError(
                    f"The budget allows {runner.capacity.outputs} rows of guesses in a pass, too "
                    "few for these trees. Lower --draft-nodes or --parallel, or allow more memory."
                )
            stepper = cast("Stepper", AcceptingStepper(stepper, cycle([accept])))
        sampling = WANDERING if plan.placement.experts and workload.routing == "own" else GREEDY
        timer = _Timer(stepper, speculation, sampling, source.vocabulary, parallel, depth)
        total, finished = len(tests) * (1 + workload.repeat), 0

        def tick() -> None:
            nonlocal finished
            finished += 1
            progress("bench", finished, total)

        progress("bench", 0, total)
        timer.settle(0 if even else _passes_to_settle(plan))
        # A token that leaves early moves fewer weights than the limit counts.
        bound = None if options.early_exit or accept is not None else limit
        timings = [_timing(test, timer.runs(test, workload.repeat, tick), bound) for test in tests]
        # How much a model favours some experts cannot be known until it has run.
        plan = plan.at(replace(plan.rates, skew=runner.plan.rates.skew))
        timings = [_with_prediction(each, plan, options, workload) for each in timings]
        # Memory is reserved at load, so the last figure is the peak.
        peak_vram, peak_rss = process_vram() if plan.placement.on_gpu else 0, _peak_rss()
        runner.drain()
        device, slowed = runner.device.name, slowed_rate(runner.device)
    return Report(
        device=device,
        plan=plan,
        timings=timings,
        limit_tok_s=limit,
        predicted_tok_s=parallel / step.seconds,
        bottleneck=step.bottleneck,
        load_seconds=load_seconds,
        peak_vram_bytes=peak_vram,
        peak_rss_bytes=peak_rss,
        host=describe_host(options, plan),
        slowed_link=slowed,
        accepted=accept,
    )


def _passes_to_settle(plan: Plan) -> int:
    """A load leaves arbitrary experts in VRAM, and a pass of any size trades only a few."""
    placement = plan.placement
    if not placement.on_gpu or placement.experts_on_disk:
        return 0
    turnovers = (pool.vram // pool.swapping for pool in placement.experts if pool.swapping)
    return min(SETTLING_PASSES, 2 * max(turnovers, default=0))


def _with_room_to_accept(options: Options, accept: int) -> Options:
    """Every round gets a tree of one size and depth."""
    if not options.drafts:
        raise InputError(f"--accept needs a draft, and --spec {options.spec} loads none.")
    if accept > MAX_DRAFT_DEPTH:
        raise InputError(f"--accept must be from 0 to {MAX_DRAFT_DEPTH}, not {accept}.")
    in_chain, tree = IMPOSED_DEPTHS
    nodes = options.draft_nodes or options.draft_k or max(accept, in_chain)
    depth = options.draft_k or min(nodes, max(accept, tree))
    if accept > min(nodes, depth):
        flag = "--draft-k" if options.draft_k and accept > depth else "--draft-nodes"
        raise InputError(f"--accept {accept} needs as many guesses in a row. Raise {flag}.")
    return replace(options, draft_nodes=nodes, draft_k=depth)


def _tests(workload: Workload, parallel: int) -> Iterator[_Test]:
    # As in llama-bench, one sequence decodes from the bare depth. As in llama-batched-bench,
    # several decode after their prompts.
    after = workload.prompt_tokens[0] if parallel > 1 else 0
    for depth in workload.depths:
        yield from (_Test("prefill", tokens, depth) for tokens in workload.prompt_tokens if tokens)
        if workload.new_tokens:
            yield _Test("decode", workload.new_tokens, depth + after)


def _context(tests: list[_Test], options: Options, trained: int) -> int:
    if not tests:
        raise InputError("There is nothing to time. Raise --prompt-tokens or -n above 0.")
    needed = max(test.context for test in tests)
    if needed > trained:
        raise ContextError(
            f"The tests need a context of {needed} tokens, and the model's holds {trained}. "
            "Lower --prompt-tokens, -n or --depth."
        )
    if options.spec != "off":
        depth = options.draft_k or DEPTH
        tree = max(options.draft_nodes or MOST_ROWS, WIDTH * depth)
        needed = min(trained, needed + LEAD_IN * depth + tree)
    if (options.ctx_size or math.inf) < needed:
        log.warning("The context is raised to %d tokens, which the tests need.", needed)
    return max(needed, options.ctx_size or 0)


def _timing(test: _Test, runs: list[_Run], limit: float | None) -> Timing:
    rates = [run.tokens / run.seconds for run in runs]
    rounds = sorted((run.rounds for run in runs if run.rounds), key=lambda each: each.seconds)
    middle = sorted(runs, key=lambda run: run.tokens / run.seconds)[len(runs) // 2]
    (vram, ram, disk, disk_bytes), hits = middle.uses, None
    if uses := vram + ram + disk:
        hits = Hits(vram / uses, ram / uses, disk / uses, disk_bytes / middle.tokens)
    return Timing(
        kind=test.kind,
        tokens=test.tokens,
        depth=test.depth,
        tok_s=median(rates),
        runs=rates,
        predicted_tok_s=None,
        streamed_bytes_per_token=median(run.streamed_bytes / run.tokens for run in runs),
        share_of_limit=median(rates) / limit if limit and test.kind == "decode" else None,
        rounds=rounds[len(rounds) // 2] if rounds else None,
        experts=hits,
    )


def _with_prediction(timing: Timing, plan: Plan, options: Options, workload: Workload) -> Timing:
    count, even = options.parallel, workload.routing == "uniform"
    if timing.kind == "prefill":
        total, capacity = count * timing.tokens, plan.placement.capacity
        seconds = prompt_seconds(total, capacity, plan.seconds, timing.depth, count)
        return replace(timing, predicted_tok_s=total / seconds)
    depth = timing.depth + timing.tokens // 2
    if timing.rounds is None:
        seconds = plan.cost(count, depth, count, even=even).seconds
        return replace(timing, predicted_tok_s=count / seconds)
    if not (plan.draft and options.draft_nodes and options.draft_k):
        return timing
    seconds = full_round_seconds(plan, options.draft_nodes, options.draft_k, depth, count)
    rate = None if workload.accept is None else count * (1 + workload.accept) / seconds
    rounds = replace(timing.rounds, predicted_seconds=seconds)
    return replace(timing, predicted_tok_s=rate, rounds=rounds)


class _Timer:
    """Every timed token is fresh. Only the untimed depth before it is kept from run to run."""

    def __init__(
        self,
        stepper: Stepper,
        speculation: Speculation | None,
        sampling: Sampling,
        vocabulary: int,
        parallel: int,
        depth: int,
    ) -> None:
        self._stepper, self._loop = stepper, Loop(stepper, speculation)
        self._sampling = sampling
        self._speculates = speculation is not None
        self._lead_in_tokens = LEAD_IN * (1 + (speculation.depth or DEPTH) if speculation else 1)
        self._random, self._ids = random.Random(0), range(vocabulary)
        self._histories = [self._random.choices(self._ids, k=depth) for _ in range(parallel)]

    def settle(self, passes: int) -> None:
        while passes > 0:
            with closing(self._loop.run(self._sequences(0, 1, SETTLING_TOKENS))) as steps:
                passes -= sum(1 for _ in islice(steps, passes))

    def runs(self, test: _Test, repeat: int, tick: Callable[[], None]) -> list[_Run]:
        """After one warm-up. The prompts are made first: weights would stream through any gap."""
        if test.kind == "prefill":
            time, fresh, lengths = self._prefill, test.tokens, [1] * (1 + repeat)
        else:
            counts = [min(test.tokens, WARM_UP_TOKENS)] + [test.tokens] * repeat
            time, fresh, lengths = self._decode, 1, [1 + self._lead_in_tokens + n for n in counts]
        runs = []
        for sequences in [self._sequences(test.depth, fresh, length) for length in lengths]:
            runs.append(time(sequences))
            tick()
        return runs[1:]

    def _sequences(self, depth: int, fresh: int, max_tokens: int) -> list[Sequence]:
        requests = (
            Request(
                prompt=history[:depth] + self._random.choices(self._ids, k=fresh),
                max_tokens=max_tokens,
                sampling=replace(self._sampling, seed=self._random.getrandbits(31)),
                reuse_prefix=depth > 0,
            )
            for history in self._histories
        )
        return [Sequence(request, self._loop.context) for request in requests]

    def _prefill(self, sequences: list[Sequence]) -> _Run:
        seconds, streamed, uses = self._finish(self._loop.run(sequences))
        tokens = sum(each.stats.prompt_tokens - each.stats.cached_tokens for each in sequences)
        return _Run(tokens, seconds, streamed, uses)

    def _decode(self, sequences: list[Sequence]) -> _Run:
        steps = self._loop.run(sequences)
        # Those that are through their prompts wait for the rest, so that every timed pass is full.
        ready = 0
        while ready < len(sequences):
            for update in next(steps):
                if update.tokens:
                    update.sequence.pause()
                    ready += 1
        for sequence in sequences:
            sequence.resume()
        for _ in range(LEAD_IN):
            next(steps, None)
        for sequence in sequences:
            # What the lead-in might have drawn, and did not, is not to lengthen the test.
            timed = (sequence.request.max_tokens or 0) - 1 - self._lead_in_tokens
            sequence.max_length = min(sequence.max_length, len(sequence.tokens) + timed)
        before = [replace(sequence.stats) for sequence in sequences]
        seconds, streamed, uses = self._finish(steps)
        pairs = [(sequence.stats, old) for sequence, old in zip(sequences, before, strict=True)]
        tokens = sum(new.decode_tokens - old.decode_tokens for new, old in pairs)
        passes = max(new.decode_passes - old.decode_passes for new, old in pairs)
        if not passes:
            raise ContextError("The model's context leaves no room to time a draft. Lower --depth.")
        rounds = Rounds(
            seconds / passes,
            max(new.draft_seconds - old.draft_seconds for new, old in pairs) / passes,
            tokens / passes / len(pairs),
            sum(new.drafted_tokens - old.drafted_tokens for new, old in pairs)
            / passes
            / len(pairs),
            streamed / passes,
        )
        return _Run(tokens, seconds, streamed, uses, rounds if self._speculates else None)

    def _finish(self, steps: Iterator[object]) -> tuple[float, int, ExpertUses]:
        stepper = self._stepper
        streamed, uses, began = stepper.streamed_bytes, stepper.expert_uses, perf_counter()
        for _ in steps:
            pass
        return (
            perf_counter() - began,
            stepper.streamed_bytes - streamed,
            stepper.expert_uses.since(uses),
        )


def _peak_rss() -> int | None:
    """`getrusage` would not do: its figure includes that of the parent process."""
    try:
        match = re.search(rb"^VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes(), re.M)
    except OSError:
        return None
    return int(match[1]) * 1024 if match else None
