"""The `bench` command."""

import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from ntransformer import __version__
from ntransformer.cli import console, flags, interrupt
from ntransformer.cli.bars import Bars
from ntransformer.cli.plan import PIPES, describe, rates_line

if TYPE_CHECKING:
    from ntransformer.options.loading import Options
    from ntransformer.tools.bench import Report

_ASKING_FOR_SPECULATION = ("spec", "draft_model", "self_spec", "draft_k", "draft_nodes")


def _counts(_context: click.Context, _flag: click.Parameter, value: str) -> tuple[int, ...]:
    parts = [part.strip() for part in value.split(",")]
    if not all(part.isdecimal() and len(part) < 10 for part in parts):
        raise click.BadParameter(f"{value!r:.60} is not a count, or a list such as 512,2048.")
    return tuple(map(int, parts))


@click.command()
@flags.model
@click.option(
    "--prompt-tokens",
    default="512",
    callback=_counts,
    metavar="N[,N...]",
    help="Lengths of the prefill tests. Default 512; 0 is none.",
)
@click.option(
    "-n",
    "--n-tokens",
    type=click.IntRange(0),
    default=128,
    metavar="N",
    help="Length of the decode test. Default 128; 0 is none.",
)
@click.option(
    "--depth",
    default="0",
    callback=_counts,
    metavar="N[,N...]",
    help="Tokens already in the context. Default 0.",
)
@click.option("--parallel", default=1, metavar="N", help="Sequences at once. Default 1.")
@click.option(
    "--repeat", type=click.IntRange(1), default=3, metavar="N", help="Timed runs. Default 3."
)
@click.option(
    "--routing",
    type=click.Choice(["uniform", "local", "own"]),
    default="uniform",
    help="How experts are chosen: evenly (default), with favourites, or by the model.",
)
@click.option(
    "--link", "slow_link", metavar="RATE", help="Slow the PCIe link to this rate, such as 6.5GB/s."
)
@flags.cpu_kernels
@click.option(
    "--accept",
    type=click.IntRange(0),
    metavar="N",
    help="Impose acceptance: keep N guesses of each round, whatever they are.",
)
@click.option("--readers", is_flag=True, help="Time each way to read the model, and nothing else.")
@click.option("--markdown", is_flag=True, help="Print a table to paste into a report.")
@flags.machine("Tokens of context. Default: what the tests need.")
@flags.as_json
@flags.verbosity
def bench(**given: Any) -> None:
    """Time prefill and decoding against this machine's ceilings."""
    from ntransformer.engine.loading import Source
    from ntransformer.tools import bench as engine

    options = flags.read_options(given)
    if given["markdown"] and (given["as_json"] or given["readers"]):
        raise click.UsageError("--markdown goes with neither --json nor --readers.")
    if given["readers"]:
        _bench_readers(given, options)
        return
    workload = engine.Workload(
        prompt_tokens=given["prompt_tokens"],
        new_tokens=given["n_tokens"],
        depths=given["depth"],
        repeat=given["repeat"],
        routing=given["routing"],
        accept=given["accept"],
        speculate=any(given[flag] for flag in _ASKING_FOR_SPECULATION),
    )
    with Bars(given["quiet"]) as bars:
        source = Source(given["model"], bars)
        with interrupt.ends_the_process():
            report = engine.bench(source, options, workload, bars)
    if given["as_json"]:
        console.write_json(_as_json(report, options))
    elif given["markdown"]:
        console.write(_as_markdown(report, source.file.paths[0].name, options.parallel))
    else:
        console.write(_as_text(report, options.parallel))


def _bench_readers(given: dict[str, Any], options: "Options") -> None:
    from ntransformer.engine.loading import Source
    from ntransformer.tools.reader_bench import time_readers

    with Bars(given["quiet"]) as bars:
        timings = time_readers(Source(given["model"], bars).file, options, bars)
    if given["as_json"]:
        return console.write_json({"readers": [asdict(timing) for timing in timings]})
    lines = [f"{'Reader':<10}{'Into':<6}{'GB/s':>8}{'CPU s/GB':>10}"]
    for t in timings:
        if t.gb_s is None:
            lines.append(f"{t.reader:<10}not timed: {t.reason}")
        else:
            lines.append(f"{t.reader:<10}{t.into:<6}{t.gb_s:>8.2f}{t.cpu_seconds_per_gb:>10.3f}")
    return console.write("\n".join(lines) + "\n")


def _as_json(report: "Report", options: "Options") -> dict[str, object]:
    tests = [asdict(timing) for timing in report.timings]
    prefill, decode = (
        next((test for test in tests if test["kind"] == kind), {}) for kind in ("prefill", "decode")
    )
    round_seconds, hits = (decode.get("rounds") or {}).get("seconds"), decode.get("experts")
    return {
        "prefill_tok_s": prefill.get("tok_s"),
        "decode_tok_s": decode.get("tok_s"),
        "share_of_limit": decode.get("share_of_limit"),
        "peak_vram_bytes": report.peak_vram_bytes,
        "peak_rss_bytes": report.peak_rss_bytes,
        "streamed_bytes_per_token": decode.get("streamed_bytes_per_token"),
        "seconds_per_round": round_seconds,
        "round_seconds": round_seconds,
        "imposed_acceptance": report.accepted,
        "expert_hits": hits,
        "expert_hit_rate": hits and hits[report.plan.placement.device_tier.value],
        "host_read_bytes_s": report.host.read_rate,
        "slowed_link_bytes_s": report.slowed_link,
        "processor": report.host.processor,
        "threads": report.host.threads,
        "cpu_kernels": report.host.kernels,
        "limit_decode_tok_s": report.limit_tok_s,
        **describe(report.plan, options),
        "predicted_decode_tok_s": report.predicted_tok_s,
        "bottleneck": report.bottleneck,
        "device": report.device,
        "parallel": options.parallel,
        "load_seconds": report.load_seconds,
        "tests": tests,
    }


def _host_line(report: "Report") -> str:
    host = report.host
    return (
        f"{host.processor}, {host.threads} threads with {host.kernels} kernels, reading RAM at "
        f"{console.rate(host.read_rate / 1e9)} GB/s"
    )


def _imposed(report: "Report") -> list[str]:
    lines = []
    if report.slowed_link is not None:
        asked, got = (console.rate(n / 1e9) for n in (report.plan.rates.link, report.slowed_link))
        lines.append(f"a link of {asked} GB/s, which was measured at {got}")
    if report.accepted is not None:
        lines.append(f"acceptance: each round keeps {report.accepted} guesses, whatever they are")
    return lines


def _facts(report: "Report", parallel: int) -> list[tuple[str, str]]:
    plan = report.plan
    tiers = (("VRAM", plan.vram_bytes), ("RAM", plan.ram_bytes), ("disk", plan.disk_bytes))
    peaks = (("VRAM", report.peak_vram_bytes), ("RAM", report.peak_rss_bytes))
    decoding = (
        f"at most {console.rate(report.limit_tok_s)} tok/s; predicted "
        f"{console.rate(report.predicted_tok_s)}, bound by {PIPES[report.bottleneck]}"
    )
    return [
        ("Device", report.device + (f", {parallel} sequences at once" if parallel > 1 else "")),
        ("Host", _host_line(report)),
        ("Weights", ", ".join(f"{console.size(n)} in {name}" for name, n in tiers if n)),
        ("Peak", ", ".join(f"{console.size(n)} of {name}" for name, n in peaks if n)),
        ("Ceilings", rates_line(plan)),
        ("Decoding", decoding),
        *(("Imposed", line) for line in _imposed(report)),
    ]


def _as_markdown(report: "Report", name: str, parallel: int) -> str:
    """It names no folder, host name or user."""
    facts = [("NTransformer", __version__), ("Model", name), *_facts(report, parallel)]
    lines = [f"- {what}: {_as_plain_text(text)}" for what, text in facts]
    lines += ["", "| Test | Depth | tok/s | Predicted | Expert hits | A round |", "|---" * 6 + "|"]
    for each in report.timings:
        hits, rounds = each.experts, each.rounds
        cells = (
            f"{each.kind} {each.tokens}",
            str(each.depth),
            console.rate(each.tok_s),
            console.rate(each.predicted_tok_s) if each.predicted_tok_s else "",
            f"{getattr(hits, report.plan.placement.device_tier):.0%}" if hits else "",
            f"{rounds.seconds * 1000:.1f} ms, {rounds.tokens:.2f} tokens" if rounds else "",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _as_plain_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~@#$])", r"\\\1", " ".join(console.harmless(text).split()))


def _as_text(report: "Report", parallel: int) -> str:
    lines = [f"{what:<11}{text}" for what, text in _facts(report, parallel)]
    lines += ["", f"{'Test':<14}{'Depth':>7}{'tok/s':>10}{'Range':>20}{'Of limit':>10}"]
    for timing in report.timings:
        spread = f"{console.rate(min(timing.runs))} - {console.rate(max(timing.runs))}"
        share = "" if timing.share_of_limit is None else f"{timing.share_of_limit:>10.0%}"
        lines.append(
            f"{f'{timing.kind} {timing.tokens}':<14}{timing.depth:>7}"
            f"{console.rate(timing.tok_s):>10}{spread:>20}{share}"
        )
        if hits := timing.experts:
            shares = (("VRAM", hits.vram), ("RAM", hits.ram), ("disk", hits.disk))
            lines.append(
                f"  experts: {', '.join(f'{n:.0%} from {tier}' for tier, n in shares if n)}"
            )
        if rounds := timing.rounds:
            predicted = rounds.predicted_seconds
            lines.append(
                f"  a round: {rounds.seconds * 1000:.1f} ms"
                + (f" (predicted {predicted * 1000:.1f})" if predicted else "")
                + f", {rounds.draft_seconds * 1000:.1f} of "
                f"them drafting; {rounds.drafted_tokens:.1f} guesses verified, "
                f"{rounds.tokens:.2f} tokens drawn, {console.size(rounds.streamed_bytes)} streamed"
            )
    return "\n".join(lines) + "\n"
