"""What the planner predicts for Llama 70B on gaming PCs. Nothing is measured, and no file is read.

    python bench/projections.py

The rates are assumptions, at 85 to 90% of each part's rating.
"""

from dataclasses import replace

from ntransformer.devices.cuda.workspace import workspace_bytes
from ntransformer.engine.wiring import ASSUMED_VRAM_OVERHEAD
from ntransformer.formats.synth.shapes import describe
from ntransformer.models import trace
from ntransformer.options.loading import Options
from ntransformer.planning.placement import Budget
from ntransformer.planning.planner import Hardware, Programs, plan
from ntransformer.planning.rates import Rates
from ntransformer.planning.rounds import best_round
from ntransformer.program.ops import Program

CONTEXT = 4096

DDR4 = Rates(ram=44e9, cpu=40e9, cpu_many=8e9, disk=3e9)
DDR5 = Rates(ram=82e9, cpu=70e9, cpu_many=20e9, disk=12e9)
MACHINES = (
    ("RTX 3090, PCIe 3 x8, DDR4-3200", 42, replace(DDR4, vram=830e9, link=6.5e9)),
    ("RTX 4090, PCIe 4 x16, DDR5-6000", 42, replace(DDR5, vram=900e9, link=26e9)),
    ("The same with --ram 8GiB, disk 12 GB/s", 8, replace(DDR5, vram=900e9, link=26e9)),
)


def q4_k_m(name: str) -> Program:
    model = describe(name, "q4_k_m")
    return trace(model.metadata, model.tensors)[1]


def main() -> None:
    alone = Programs(q4_k_m("llama-70b"), CONTEXT)
    drafted = replace(alone, draft_model=q4_k_m("llama-1b"))
    print(f"{'':<40}{'streaming':>10}{'offloaded':>10}{'bound by':>10}  with a 1B draft")
    for name, ram, apart in MACHINES:
        rates = replace(apart, cpu_share=1 - apart.link / apart.ram)
        budget = Budget(ram << 30, 23 << 30, ASSUMED_VRAM_OVERHEAD)
        hardware = Hardware(budget, workspace_bytes, lambda _, rates=rates: rates)
        off, on = (plan(alone, hardware, Options(cpu_assist=mode)) for mode in ("off", "auto"))
        best = best_round(plan(drafted, hardware, Options()))
        print(
            f"{name:<40}{off.predicted_decode_tok_s:>10.2f}{on.predicted_decode_tok_s:>10.2f}"
            f"{on.bottleneck:>10}  {best.nodes} nodes in {best.seconds:.2f} s, "
            f"{best.tokens:.1f} tokens, {best.tok_s:.1f} tok/s"
        )


if __name__ == "__main__":
    main()
