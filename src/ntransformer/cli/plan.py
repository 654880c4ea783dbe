"""The `plan` command: where each weight would lie, and how fast the model would then run."""

import logging
import math
import shutil
from collections import Counter
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import click

from ntransformer.cli import advice, console, flags, interrupt, plan_comparison
from ntransformer.cli.bars import Bars
from ntransformer.cli.table import one_line
from ntransformer.errors import ModelError

if TYPE_CHECKING:
    from ntransformer.engine.comparison import Comparison
    from ntransformer.engine.loading import Source
    from ntransformer.formats.gguf.model_file import ModelFile
    from ntransformer.options.loading import Options
    from ntransformer.planning.plan import Plan
    from ntransformer.planning.rounds import Round

log = logging.getLogger(__name__)

PIPES = MappingProxyType(
    {"vram": "VRAM bandwidth", "link": "the PCIe link", "cpu": "the CPU", "disk": "the disk"}
)
_RATES = MappingProxyType(
    {"vram": "VRAM", "link": "link", "ram": "RAM", "cpu": "CPU matmul", "disk": "disk"}
)
# The letters carry the map where there is no colour.
_MARKS = MappingProxyType(
    {
        "vram": ("V", "green"),
        "ram": ("R", "yellow"),
        "offloaded": ("C", "cyan"),
        "disk": ("D", "red"),
    }
)
_LABEL_WIDTH = 11
_PROMPTS = (512, 8192)
_DEPTHS = (512, 4096, 32768, 131072)


@click.command()
@flags.model
@flags.machine(flags.CONTEXT_HELP)
@click.option("--link", metavar="RATE", help="Assume this PCIe rate, such as 6.5GB/s.")
@click.option("--disk", metavar="RATE", help="Assume this disk rate.")
@flags.cpu_kernels
@flags.as_json
@flags.verbosity
def plan(**given: Any) -> None:
    """Show where the weights would lie, and predict the speed.

    No weight is loaded or downloaded, except once to calibrate --skip-threshold. hf:OWNER/REPO
    with no QUANT compares the repository's quantizations. --vram, --ram, --link and --disk may
    describe another machine.
    """
    from ntransformer.engine.draft_advice import advise
    from ntransformer.engine.loading import Source
    from ntransformer.sources.outlines import Outlines
    from ntransformer.sources.resolve import on_the_hub

    options, model, comparison = flags.read_options(given), given["model"], None
    with Bars(given["quiet"]) as bars, interrupt.ends_the_process():
        outlines, planning = Outlines(bars), partial(_plan, given, options, bars)
        needs_weights = options.skip_threshold is not None
        if needs_weights and not outlines.is_on_disk(model):
            log.warning("--skip-threshold calibrates on the weights, so they are fetched first.")
        if not needs_weights and (name := on_the_hub(model)) and not name[1]:
            from ntransformer.engine.comparison import compare
            from ntransformer.sources.offers import offered

            offers, quietly = offered(name[0], outlines), partial(planning, quiet=True)
            comparison = compare(offers, options, outlines.open, quietly, bars)
            if comparison.shown is None or not (given["as_json"] or len(comparison.rows) == 1):
                bars.clear()
                return _write_comparison(comparison, given["as_json"])
            model = comparison.shown.offer.name
        source = Source(model, bars, None if needs_weights else outlines.open)
        planned, draft = planning(source), source.draft(options)
    advised = advise(source.file, options, planned)
    if given["as_json"]:
        compared = plan_comparison.as_json(comparison) if comparison else {}
        tip = {"suggested_draft": advice.as_json(advised)}
        return console.write_json(describe(planned, options) | tip | compared)
    return _write_plan(source, draft, planned, options, advice.sentence(advised) if advised else "")


def _plan(
    given: dict[str, Any], options: "Options", bars: Bars, source: "Source", quiet: bool = False
) -> "Plan":
    from ntransformer.engine.outline_plan import plan_ahead

    if source.file.outline_of:
        try:
            source.check_tokenizer()
        except ModelError as error:
            log.warning("It would not load. %s", error)
    planning = partial(
        plan_ahead, source.file, link=given["link"], disk=given["disk"], progress=bars
    )
    draft = source.draft(options, partial(planning, quiet=True))
    return planning(options, draft_file=draft, quiet=quiet)


def _write_comparison(comparison: "Comparison", as_json: bool) -> None:
    if as_json:
        console.write_json(plan_comparison.as_json(comparison))
    else:
        console.write(plan_comparison.as_text(comparison))
    if comparison.recommended is None:
        raise ModelError(f"No quantization of {comparison.offered.repo} runs here. Each says why.")


def _write_plan(
    source: "Source", draft: "ModelFile | None", planned: "Plan", options: "Options", tip: str
) -> None:
    total = planned.vram_bytes + planned.ram_bytes + planned.disk_bytes
    title = f"{one_line(source.file.name)}: {source.spec.layers} layers, {console.size(total)}"
    if draft is not None and planned.draft is not None:
        title += f", with {one_line(draft.name)}"
    speed = _speed(planned, options, source.context_of(planned, options), tip)
    text = (
        "\n\n".join([title, _map(planned), _tiers(planned, total), speed, _by_depth(planned)])
        + "\n"
    )
    console.write_styled(text)


def describe(plan: "Plan", options: "Options") -> dict[str, object]:
    capacity = plan.placement.capacity
    return {
        "vram_bytes": plan.vram_bytes,
        "ram_bytes": plan.ram_bytes,
        "disk_bytes": plan.disk_bytes,
        "predicted_decode_tok_s": plan.predicted_decode_tok_s,
        "bottleneck": plan.bottleneck,
        "predicted_full_context_tok_s": _at_full_context(plan),
        "predicted_prefill": [{"tokens": n, "tok_s": rate} for n, rate in _prefill(plan).items()],
        "predicted_depths": _depths(plan),
        "ctx_size": capacity.context,
        "kv_bytes": plan.kv_bytes,
        "draft_bytes": plan.draft_bytes,
        "draft": plan.draft and plan.draft.kind,
        "why_no_draft": plan.why_no_draft,
        "predicted_round": _round_as_json(_round(plan, options)),
        "states": capacity.states,
        "checkpoints": capacity.checkpoints,
        "journal_rows": capacity.journal,
        "memory": _memory(plan),
        "losses": list(plan.losses),
        "bytes_per_pass": _traffic(plan),
        "ceilings": _rates(plan),
        "assumed": list(plan.assumed),
    }


def rates_line(plan: "Plan") -> str:
    return ", ".join(
        f"{_RATES[name]} {console.rate(rate / 1e9)} GB/s" + " (assumed)" * (name in plan.assumed)
        for name, rate in _rates(plan).items()
    )


def _round(plan: "Plan", options: "Options") -> "Round | None":
    from ntransformer.planning.rounds import best_round

    return best_round(plan, options.draft_nodes, options.draft_k)


def _round_as_json(found: "Round | None") -> dict[str, float] | None:
    return None if found is None else found._asdict() | {"tok_s": found.tok_s}


def _round_line(found: "Round | None") -> str:
    if found is None:
        return ""
    return (
        f"{found.seconds:.3g} s for a tree of {found.nodes}. If that gives {found.tokens:.1f} "
        f"tokens, as with a fair draft, {console.rate(found.tok_s)} tok/s (a projection)"
    )


def _at_full_context(plan: "Plan") -> float:
    return 1 / plan.cost(1, plan.placement.capacity.context - 1).seconds


def _prefill(plan: "Plan") -> dict[int, float]:
    from ntransformer.decoding.shares import prompt_seconds

    capacity = plan.placement.capacity
    lengths = (min(tokens, capacity.context) for tokens in _PROMPTS)
    return {n: n / prompt_seconds(n, capacity, plan.seconds) for n in lengths}


def at_depth(plan: "Plan", depth: int) -> dict[str, float]:
    """The prefill is of the tokens just before it."""
    from ntransformer.decoding.shares import prompt_seconds
    from ntransformer.planning.cost import Step, far_bytes, frames_read

    capacity, step = plan.placement.capacity, Step(1, depth - 1)
    there, tokens = plan.for_step(step), min(depth, capacity.rows)
    return {
        "depth": depth,
        "decode_tok_s": 1 / plan.cost(*step).seconds,
        "prefill_tok_s": tokens / prompt_seconds(tokens, capacity, plan.seconds, depth - tokens),
        "kv_bytes": frames_read(plan.placement, step) * plan.placement.work.frames.nbytes,
        "kv_over_link_bytes": far_bytes(there.placement, step),
        "vram_bytes": there.vram_bytes,
        "ram_bytes": there.ram_bytes,
        "disk_bytes": there.disk_bytes,
    }


def _depths(plan: "Plan") -> list[dict[str, float]]:
    context = plan.placement.capacity.context
    return [at_depth(plan, depth) for depth in (*(n for n in _DEPTHS if n < context), context)]


def _by_depth(plan: "Plan") -> str:
    near = "vram" if plan.placement.on_gpu else "ram"
    rows: list[tuple[str, ...]] = [
        ("Depth", "Decode", "Prefill", "KV", f"Weights in {near.upper()}")
    ]
    for each in _depths(plan):
        kv, far = (console.size(int(each[key])) for key in ("kv_bytes", "kv_over_link_bytes"))
        rows.append(
            (
                f"{each['depth']:,}",
                *(f"{console.rate(each[f'{kind}_tok_s'])} tok/s" for kind in ("decode", "prefill")),
                f"{kv}, {far} of it in RAM" if each["kv_over_link_bytes"] else kv,
                console.size(int(each[f"{near}_bytes"])),
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.rjust, row, widths)) for row in rows)


def _memory(plan: "Plan") -> dict[str, Counter[str]]:
    memories = {tier.value: Counter[str]() for tier in plan.placement.budget.limits}
    for memory, item, nbytes in plan.account:
        memories[memory][item] += nbytes
    return memories


def _rates(plan: "Plan") -> dict[str, float]:
    return {name: rate for name in _RATES if math.isfinite(rate := getattr(plan.rates, name))}


def _traffic(plan: "Plan") -> dict[str, int]:
    cost = plan.decode
    return {"link": cost.link_bytes, "cpu": cost.cpu_bytes, "disk": cost.disk_bytes}


def _mark(place: str) -> str:
    letter, colour = _MARKS[place]
    return click.style(letter, fg="black", bg=colour)


def _map(plan: "Plan") -> str:
    """A column for each layer. A group that is split shows the tier with most of its bytes."""
    groups: dict[str, dict[int | None, Counter[str]]] = {}
    for share in plan.shares():
        places = groups.setdefault(share.kind, {}).setdefault(share.layer, Counter())
        places["offloaded" if share.offloaded else share.tier.value] += share.nbytes
    rows = {
        kind: [_mark(places.most_common(1)[0][0]) for places in layers.values()]
        for kind, layers in groups.items()
    }
    layers = max(map(len, rows.values()))
    width = max(10, (shutil.get_terminal_size().columns - _LABEL_WIDTH) // 10 * 10)
    lines = []
    for first in range(0, layers, width):
        last = min(layers, first + width)
        ruler = "".join(f"{layer:<10}" for layer in range(first, last, 10))
        lines.append(f"{'layer':<{_LABEL_WIDTH}}{ruler}".rstrip())
        for kind, marks in rows.items():
            if len(marks) == layers or last == layers:
                shown = marks[first:last] if len(marks) == layers else marks
                lines.append(f"{kind:<{_LABEL_WIDTH}}{''.join(shown)}")
    return "\n".join(lines)


def _tiers(plan: "Plan", total: int) -> str:
    placement = plan.placement
    offloaded = sum(share.nbytes for share in plan.shares() if share.offloaded)
    read = (
        "read for every pass" if placement.disk_ring else "read when chosen" * placement.uses_disk
    )
    linked = any(share.tier == "ram" and not share.offloaded for share in plan.shares())
    use = "over the link" if linked else "embeddings, read by the row"
    rows = (
        ("vram", "VRAM", plan.vram_bytes, "resident"),
        ("ram", "RAM", plan.ram_bytes - offloaded, use if placement.on_gpu else ""),
        ("offloaded", "RAM", offloaded, "multiplied in place by the CPU"),
        ("disk", "disk", plan.disk_bytes, read),
    )
    lines = [
        f"{_mark(place)} {name:<5}{console.size(nbytes):>14}{nbytes / total:>6.0%}  {note}".rstrip()
        for place, name, nbytes, note in rows
        if nbytes
    ]
    return "\n".join(lines)


def _beside_weights(plan: "Plan") -> str:
    held = sum(_memory(plan).values(), Counter())
    beside = (
        (plan.placement.frames * plan.placement.work.frames.nbytes, "KV"),
        (held["scratch"] + held["mailbox"], "scratch"),
        (held["ring"], "rings"),
        (plan.draft_bytes if plan.draft and plan.draft.kind != "head" else 0, "draft"),
    )
    return ", ".join(f"{console.size(n)} of {what}" for n, what in beside if n)


def _states(plan: "Plan") -> str:
    capacity, held = plan.placement.capacity, sum(_memory(plan).values(), Counter())
    parts = (
        ("states", f"{capacity.states} live"),
        ("journal", f"a journal of {capacity.journal} guesses"),
        ("checkpoints", f"{capacity.checkpoints} in RAM as checkpoints"),
    )
    return ", ".join(f"{what} ({console.size(held[item])})" for item, what in parts if held[item])


def _idle(plan: "Plan") -> str:
    held = sum(_memory(plan).values(), Counter())["idle KV"]
    return f". Idle conversations may take {console.size(held)} of RAM" if held else ""


def _speed(plan: "Plan", options: "Options", context: str, tip: str) -> str:
    rows = {
        "Context": context + _idle(plan),
        "Also held": _beside_weights(plan),
        "States": _states(plan),
        "Rates": rates_line(plan),
        "Bottleneck": PIPES[plan.bottleneck],
        "Projected" if plan.assumed else "Predicted": (
            f"{console.rate(plan.predicted_decode_tok_s)} tok/s, decoding one sequence"
            + " without the draft" * (plan.draft is not None)
        ),
        "Prompts": "; ".join(
            f"{console.rate(rate)} tok/s for {tokens} tokens"
            for tokens, rate in _prefill(plan).items()
        ),
        "Draft": str(plan.draft or plan.why_no_draft or ""),
        "A round": _round_line(_round(plan, options)),
        "Tip": tip,
    }
    lines = (*rows.items(), *(("Lossy", loss) for loss in plan.losses))
    return "\n".join(f"{name:<{_LABEL_WIDTH}}{text}" for name, text in lines if text)
