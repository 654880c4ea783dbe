"""Words the comparison of a repository's quantizations."""

import re
import shlex
from typing import TYPE_CHECKING

from ntransformer.cli import console
from ntransformer.cli.table import one_line, table

if TYPE_CHECKING:
    from ntransformer.engine.comparison import Comparison, Row


def as_json(comparison: "Comparison") -> dict[str, object]:
    best, shown = comparison.recommended, comparison.shown
    return {
        "model": shown and shown.offer.name,
        "quantizations": [_row_as_json(row) for row in comparison.rows],
        "recommended": best and best.offer.name,
        "recommended_because": comparison.reason or None,
        "side_files": comparison.offered.side_files,
    }


def _row_as_json(row: "Row") -> dict[str, object]:
    plan = row.plan
    return {
        "name": row.offer.name,
        "quant": row.offer.quant,
        "bytes": row.nbytes,
        "download_bytes": row.offer.download_bytes,
        "bits_per_weight": row.bits,
        "why_not": row.why_not,
        "vram_bytes": plan and plan.vram_bytes,
        "ram_bytes": plan and plan.ram_bytes,
        "disk_bytes": plan and plan.disk_bytes,
        "predicted_decode_tok_s": plan and plan.predicted_decode_tok_s,
        "projected_draft_tok_s": row.drafted_tok_s,
        "bottleneck": plan and plan.bottleneck,
        "ctx_size": plan and plan.placement.capacity.context,
    }


def as_text(comparison: "Comparison") -> str:
    offered, best = comparison.offered, comparison.recommended
    plans = [row.plan for row in comparison.rows if row.plan]
    tiers = ("VRAM", "RAM", "Disk")[0 if any(plan.placement.on_gpu for plan in plans) else 1 :]
    speed = "Projected" if any(plan.assumed for plan in plans) else "Predicted"
    rows = [["", "Size", "Bits", *tiers, "Context", speed]]
    if has_drafts := any(row.drafted_tok_s for row in comparison.rows):
        rows[0].append("With a draft")
    rows[0].append("")
    for row in comparison.rows:
        cells = [row.offer.quant, console.size(row.nbytes), f"{row.bits:.1f}" if row.bits else ""]
        if plan := row.plan:
            held = (plan.vram_bytes, plan.ram_bytes, plan.disk_bytes)[-len(tiers) :]
            speeds = (plan.predicted_decode_tok_s, row.drafted_tok_s)[: 1 + has_drafts]
            cells += [console.size(nbytes) if nbytes else "-" for nbytes in held]
            cells += [f"{plan.placement.capacity.context:,}"]
            cells += [f"{console.rate(rate)} tok/s" if rate else "-" for rate in speeds]
        cells += [""] * (len(rows[0]) - 1 - len(cells))
        notes = {
            "recommended": row is best,
            "default": row.offer.name == offered.default,
            "on the disk": not row.offer.download_bytes,
            "does not run": plan is None,
        }
        rows.append([*cells, ", ".join(note for note, holds in notes.items() if holds)])
    faults = [f"{row.offer.quant}: {row.why_not}" for row in comparison.rows if row.why_not]
    parts = (
        [f"hf:{offered.repo}: {len(comparison.rows)} quantizations"],
        table(rows, right=range(1, len(rows[0]) - 1)),
        [*faults, *_asides(comparison)],
        _advice(best, comparison.reason) if best else [],
    )
    return "\n\n".join("\n".join(map(one_line, lines)) for lines in parts if lines) + "\n"


def _asides(comparison: "Comparison") -> list[str]:
    offered, lines = comparison.offered, []
    if any(row.drafted_tok_s for row in comparison.rows):
        lines.append("The speed with a draft is a projection. Each one's own plan names its draft.")
    if converted := [o for o in offered.offers if o.nbytes is None and o.download_bytes]:
        size = console.size(converted[0].download_bytes)
        lines.append(f"It holds no GGUF: each is converted here from {size} of safetensors.")
    if heads := [name for name in offered.side_files if re.search(r"(?i)(^|/)mtp[-/]", name)]:
        name = shlex.quote(f"hf:{offered.repo}:{heads[0].removesuffix('.gguf')}")
        lines.append(f"It has a draft head beside the model: --draft-model {name}")
    return lines


def _advice(best: "Row", reason: str) -> list[str]:
    name = best.offer.name
    lines = [f"Recommended: {best.offer.quant}. {reason}", f"  ntransformer plan -m {name}"]
    return [*lines, f"  ntransformer models pull {name}"] if best.offer.download_bytes else lines
