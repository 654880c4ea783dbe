"""What speculation gains, and whether it changes the text. All decoding is greedy.

    python bench/speculation.py passes -m M --draft-model D --draft-nodes 64   tokens a pass
    python bench/speculation.py speed -m M --draft-model D --ram 768MiB        against --spec off
    python bench/speculation.py agree -m M --self-spec --share 0.7             against plain tokens
    python bench/speculation.py round -m M --draft-model D --vram 23GiB        the dearest round
    python bench/speculation.py chain -m M --spec mtp --draft-k 3              against a plain token

Each prompt gets a new generation loop, which has learnt nothing, as in a run of the command line.
"""

import argparse
import logging
import random
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import fields, replace
from itertools import cycle, pairwise
from statistics import mean, median
from time import perf_counter
from typing import Any

from prompts import PROMPTS

import ntransformer
from ntransformer.decoding.loop import Loop
from ntransformer.decoding.sampling import GREEDY, Sampling
from ntransformer.decoding.sequence import Request, Sequence
from ntransformer.engine.loading import Source
from ntransformer.engine.speculation import speculation_for
from ntransformer.engine.wiring import plan_model, start
from ntransformer.options.loading import Options
from ntransformer.planning.rounds import DEPTH
from ntransformer.program.batch import Batch, Span
from ntransformer.runtime.runner import Runner
from ntransformer.tools.acceptance import AcceptingStepper

NEAR_TIE = 0.5
"""In logits: the runner-up is at least 60% as likely as the winner."""

WARM_UP_ROUNDS = 4


class Trial:
    def __init__(self, given: argparse.Namespace) -> None:
        self.given, self.source = given, Source(given.model)
        named = {field.name: getattr(given, field.name, None) for field in fields(Options)}
        self.options = Options(**{name: v for name, v in named.items() if v is not None})
        self._draft = self.source.draft(self.options)
        if given.share:
            self.options = self._with_memory_for(given.share)

    def load(self, *, plain: bool = False, afresh: bool = False) -> closing[Runner]:
        options = replace(self.options, spec="off") if plain else self.options
        runner = start(self.source.file, options, measure_afresh=afresh, draft_file=self._draft)
        plan = runner.plan
        print(
            f"{runner.device.name}: {plan.vram_bytes / 1e6:,.0f} MB in VRAM, "
            f"{plan.ram_bytes / 1e6:,.0f} in RAM, {plan.disk_bytes / 1e6:,.0f} on disk, "
            f"{plan.draft_bytes / 1e6:,.0f} of draft"
        )
        return closing(runner)

    def loop(self, runner: Runner, *, exhaustive: bool = False) -> Loop:
        settings = speculation_for(runner, self.options)
        lookup = self.given.lookup
        return Loop(runner, settings and replace(settings, lookup=lookup, exhaustive=exhaustive))

    def requests(self, max_tokens: int) -> Iterator[tuple[str, Request]]:
        prompter = self.source.prompter(pre=None)
        context = self.options.context(self.source.spec.context)
        for kind, text in PROMPTS[: self.given.prompts]:
            request = Request(
                prompt=prompter.encode([{"role": "user", "content": text}], context),
                max_tokens=max_tokens,
                sampling=Sampling(temperature=0),
                end_tokens=prompter.tokenizer.end_tokens,
            )
            yield kind, request

    def _with_memory_for(self, share: float) -> Options:
        """That share of the weights, beside the KV, the scratch and any draft model."""
        whole = plan_model(self.source.file, self.options, draft_file=self._draft)
        placement = whole.placement
        room = placement.budget.vram_overhead + placement.workspace + whole.draft_bytes
        room += int(share * (whole.vram_bytes + whole.ram_bytes + whole.disk_bytes))
        print(f"--{'vram' if placement.on_gpu else 'ram'} {room >> 20}MiB")
        if placement.on_gpu:
            return replace(self.options, vram=room)
        return replace(self.options, ram=room)


def decode(loop: Loop, request: Request, enough: int) -> Sequence:
    """Starts no round once there are `enough` new tokens."""
    sequence = Sequence(request, loop.context)
    with closing(loop.run([sequence])) as steps:
        for _ in steps:
            if len(sequence.tokens) >= len(request.prompt) + enough:
                break
    return sequence


def reply(sequence: Sequence) -> list[int]:
    return sequence.tokens[sequence.stats.prompt_tokens :]


def passes(trial: Trial) -> None:
    """The first token comes from the prompt's pass, and neither of them counts.

    "Whole" counts all that the last round drew, which is the rate of a text that goes on. "Cut"
    counts only up to the n-th token, as the statistics of a run with -n do.
    """
    n, rows = trial.given.n, []
    with trial.load() as runner:
        print(f"{'':<10}{'passes':>7}{'whole':>7}{'cut':>5}  checksum of the first {n} tokens")
        for kind, request in trial.requests(n + 1 + (trial.options.draft_k or DEPTH)):
            sequence = decode(trial.loop(runner), request, n)
            count, whole = sequence.stats.decode_passes, sequence.stats.decode_tokens
            rows.append((kind, count, whole, min(whole, n - 1)))
            checksum = zlib.crc32(repr(reply(sequence)[:n]).encode())
            print("{:<10}{:>7}{:>7}{:>5}  {:08x}".format(*rows[-1], checksum))
    for name in (*dict.fromkeys(row[0] for row in rows), "all"):
        some = (row[1:] for row in rows if name in (row[0], "all"))
        count, whole, cut = map(sum, zip(*some, strict=True))
        print(f"{name:<10}{whole / count:6.2f} tokens a pass whole, {cut / count:.2f} cut")


def speed(trial: Trial) -> None:
    """Both sides have the same budget, so the plain one keeps more weights resident."""
    given, runs = trial.given, {"plain": [], "speculative": []}
    requests = [request for _, request in trial.requests(given.n)]
    for _ in range(given.repeat):
        with trial.load(plain=True) as runner:
            plain = [decode(Loop(runner), r, given.n) for r in requests[: given.plain_prompts]]
        with trial.load() as runner:
            guessed = [decode(trial.loop(runner), request, given.n) for request in requests]
        if any(reply(a) != reply(b) for a, b in zip(plain, guessed, strict=False)):
            print("The texts differ.")
        runs["plain"] += plain
        runs["speculative"] += guessed
    rates = []
    for name, sequences in runs.items():
        stats = [sequence.stats for sequence in sequences]
        tokens, seconds, count, drafting = (
            sum(getattr(each, field) for each in stats)
            for field in ("decode_tokens", "decode_seconds", "decode_passes", "draft_seconds")
        )
        rates.append(tokens / seconds)
        each = " ".join(f"{each.decode_tokens / each.decode_seconds:.2f}" for each in stats)
        print(
            f"{name:<12}{rates[-1]:8.2f} tok/s ({each}), {tokens / count:.2f} tokens a pass, "
            f"{drafting / seconds:.0%} of the time drafting"
        )
    print(f"{rates[1] / rates[0]:.3f} times as fast")


def agree(trial: Trial) -> None:
    """Replays each reply a row at a time, so the tokens after a divergence are judged too."""
    gaps: list[float] = []
    total = accepted = same = replies = 0
    with trial.load() as runner:
        for kind, request in trial.requests(trial.given.n):
            sequence = decode(trial.loop(runner), request, trial.given.n)
            found = list(divergences(runner, sequence))
            for index, gap in found:
                verdict = "a near-tie" if gap <= NEAR_TIE else "NOT a near-tie"
                print(f"  {kind}, token {index}: {gap:.3f} below the plain choice, {verdict}")
                gaps.append(gap)
            total += len(reply(sequence))
            accepted += sequence.stats.accepted_tokens
            same, replies = same + (not found), replies + 1
    far = sum(gap > NEAR_TIE for gap in gaps)
    print(
        f"{len(gaps)} of {total} tokens diverge ({len(gaps) / total:.2%}), {far} of them by more "
        f"than {NEAR_TIE}. {accepted} were accepted guesses. {same} of {replies} replies are equal."
    )
    if far:
        sys.exit(1)


def divergences(runner: Runner, sequence: Sequence) -> Iterator[tuple[int, float]]:
    """Where plain decoding would choose otherwise, and by how many logits."""
    tokens, prompt = sequence.tokens, sequence.stats.prompt_tokens
    pages, first = tuple(range(runner.capacity.pages)), 0
    for end in (
        *range(runner.capacity.rows, prompt, runner.capacity.rows),
        *range(prompt, len(tokens)),
    ):
        span = Span(tuple(tokens[first:end]), first, pages, earlier=tuple(tokens[:first]))
        result = runner.step(Batch((span,), (end - first - 1,), (GREEDY,)))
        if end >= prompt and result.tokens[0] != tokens[end]:
            (logits,) = runner.logits(range(1))
            yield end - prompt, float(logits.max() - logits[tokens[end]])
        first = end


class Stopwatch:
    def __init__(self, step: Callable[[Batch], Any]) -> None:
        self._step = step
        self.calls: list[tuple[int, float]] = []

    def __call__(self, batch: Batch) -> Any:
        began = perf_counter()
        result = self._step(batch)
        self.calls.append((batch.rows, perf_counter() - began))
        return result

    def report(self, name: str, rounds: int) -> float:
        rows, seconds = zip(*self.calls, strict=True)
        print(
            f"  {name:<8}{sum(seconds) / rounds * 1e3:8.2f} ms in {len(rows) / rounds:g} steps "
            f"of {mean(rows):.1f} rows"
        )
        return sum(seconds) / rounds


def dearest_round(trial: Trial) -> None:
    """Every draft step is taken at full width and every node verified, whatever the weights say."""
    options, rounds = trial.options, trial.given.rounds
    trial.options = replace(
        options, draft_k=options.draft_k or 16, draft_nodes=options.draft_nodes or 256
    )
    with trial.load(afresh=True) as runner:
        plan, placement = runner.plan, runner.plan.placement
        if runner.draft is None or not (placement.link_ring or placement.disk_ring):
            sys.exit("This needs a draft, and a budget that makes the model stream.")
        verify = runner.step = Stopwatch(runner.step)
        draft = runner.draft.step = Stopwatch(runner.draft.step)
        loop = trial.loop(runner, exhaustive=True)
        prompt = random.Random(0).choices(range(trial.source.vocabulary), k=64)
        sequence = Sequence(Request(prompt=prompt, sampling=Sampling(temperature=0)), loop.context)
        with closing(loop.run([sequence])) as steps:
            while sequence.stats.decode_passes < WARM_UP_ROUNDS:
                next(steps)
            verify.calls, draft.calls = [], []
            streamed, times = runner.streamed_bytes, [perf_counter()]
            for _ in range(rounds):
                next(steps)
                times.append(perf_counter())
            streamed = (runner.streamed_bytes - streamed) / rounds
    each = [later - earlier for earlier, later in pairwise(times)]
    pipe, rate = ("link", plan.rates.link) if placement.on_gpu else ("disk", plan.rates.disk)
    print(f"A round   {mean(each) * 1e3:8.1f} ms ({min(each) * 1e3:.1f} to {max(each) * 1e3:.1f})")
    rest = mean(each) - draft.report("draft", rounds) - verify.report("verify", rounds)
    print(f"  {'Python':<8}{rest * 1e3:8.1f} ms between the steps")
    print(
        f"Streaming {streamed / rate * 1e3:8.1f} ms: {streamed / 1e9:.3f} GB at the {pipe}'s "
        f"{rate / 1e9:.1f} GB/s\nA round takes {mean(each) * rate / streamed:.3f} times that."
    )


def chain(trial: Trial) -> None:
    """A chain of guesses, with imposed acceptance: 0, 1, and so on up to all, in turn.

    The plain token is timed under --spec off, which has the draft's memory for weights, and again
    with the draft loaded.
    """
    depth, rounds = trial.options.draft_k or 3, trial.given.rounds
    trial.options = replace(trial.options, draft_k=depth, draft_nodes=depth)
    prompt = random.Random(0).choices(range(trial.source.vocabulary), k=trial.given.n)

    def seconds(loop: Loop, warmed: Callable[[], None] = lambda: None) -> float:
        sequence = Sequence(Request(prompt=prompt, sampling=Sampling(temperature=0)), loop.context)
        with closing(loop.run([sequence])) as steps:
            while sequence.stats.decode_passes < WARM_UP_ROUNDS:
                next(steps)
            warmed()
            times = [perf_counter()] + [next(steps) and perf_counter() for _ in range(rounds)]
        # Over whole cycles, as a rollback is timed with the next round.
        return median((b - a) / (depth + 1) for a, b in pairwise(times[:: depth + 1]))

    with trial.load(plain=True) as runner:
        plain = seconds(Loop(runner))
    with trial.load() as runner:
        if runner.draft is None:
            sys.exit("This needs a draft.")
        beside = seconds(Loop(runner))
        verify = runner.step = Stopwatch(runner.step)
        draft = runner.draft.step = Stopwatch(runner.draft.step)
        loop = trial.loop(AcceptingStepper(runner, cycle(range(depth + 1))), exhaustive=True)
        whole = seconds(loop, lambda: (verify.calls.clear(), draft.calls.clear()))
    print(f"A token   {plain * 1e3:8.2f} ms, and {beside * 1e3:.2f} with the draft loaded")
    print(f"A round   {whole * 1e3:8.2f} ms: {whole / plain:.3f} and {whole / beside:.3f} times")
    draft.report("draft", rounds)
    verify.report("verify", rounds)


def main() -> None:
    modes = {
        "passes": passes,
        "speed": speed,
        "agree": agree,
        "round": dearest_round,
        "chain": chain,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("mode", choices=modes)
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("-c", "--ctx-size", type=int)
    for flag in ("--draft-model", "--device", "--vram", "--ram", "--cpu-assist", "--io", "--spec"):
        parser.add_argument(flag)
    for flag in ("--draft-k", "--draft-nodes", "--threads"):
        parser.add_argument(flag, type=int)
    parser.add_argument("--self-spec", action="store_true")
    parser.add_argument("--no-lookup", dest="lookup", action="store_false")
    parser.add_argument("--no-low-bit-copies", dest="low_bit_copies", action="store_false")
    parser.add_argument("--share", type=float, help="memory for this share of the weights")
    parser.add_argument("-n", type=int, default=48, help="tokens of each reply")
    parser.add_argument("--prompts", type=int, help="only the first so many")
    parser.add_argument("--plain-prompts", type=int, help="fewer suffice: any text is as fast")
    parser.add_argument("--repeat", type=int, default=1, help="turns of each side, for speed")
    parser.add_argument("--rounds", type=int, default=10)
    given = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    logging.basicConfig(format="%(message)s", level=logging.INFO, stream=sys.stdout)
    try:
        modes[given.mode](Trial(given))
    except ntransformer.Error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
