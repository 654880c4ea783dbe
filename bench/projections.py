"""What the planner predicts for Llama 70B on gaming PCs. Nothing is measured, and no file is read.

    python bench/projections.py

The rates are assumptions, at 85 to 90% of each part's rating.
"""

from dataclasses import replace
from functools import partial

from ntransformer.devices.cuda.workspace import workspace_bytes
from ntransformer.engine.speculation import pass_seconds
from ntransformer.engine.wiring import ASSUMED_VRAM_OVERHEAD
from ntransformer.formats.gguf import writer
from ntransformer.formats.quant import F32
from ntransformer.formats.synth import shapes as synth
from ntransformer.formats.tensor import Tensor
from ntransformer.models import trace
from ntransformer.planning.cost import Rates
from ntransformer.planning.layout import Modes, lay_out
from ntransformer.planning.placement import Budget
from ntransformer.planning.plan import make_plan
from ntransformer.program.batch import Capacity
from ntransformer.program.ops import Program

CAPACITY = Capacity(rows=2048, outputs=256, sequences=64, context=4096, pages=256)
DRAFT_STEPS, DRAFT_WIDTH, NODES = 16, 16, 256

DDR4 = Rates(ram=44e9, cpu=40e9, cpu_many=8e9, disk=3e9)
DDR5 = Rates(ram=82e9, cpu=70e9, cpu_many=20e9, disk=12e9)
MACHINES = (
    ("RTX 3090, PCIe 3 x8, DDR4-3200", 42, replace(DDR4, vram=830e9, link=6.5e9)),
    ("RTX 4090, PCIe 4 x16, DDR5-6000", 42, replace(DDR5, vram=900e9, link=26e9)),
    ("The same with --ram 8GiB, disk 12 GB/s", 8, replace(DDR5, vram=900e9, link=26e9)),
)


def q4_k_m(name: str) -> Program:
    shape = synth.SHAPES[name]
    types = synth.matrix_types(synth.MIXES["q4_k_m"], shape, shape.layers)
    tensors = (
        Tensor(tensor, types[tensor] if len(sizes) > 1 else F32, sizes)
        for tensor, sizes in shape.tensor_shapes().items()
    )
    return trace(shape.metadata(), writer.lay_out(shape.metadata(), tensors))[1]


def main() -> None:
    model, small = q4_k_m("llama-70b"), q4_k_m("llama-8b")
    print(f"{'':<40}{'streaming':>10}{'assisted':>10}{'bound by':>10}{'a round, s':>12}")
    for name, ram, alone in MACHINES:
        rates = replace(alone, cpu_share=1 - alone.link / alone.ram)
        budget = Budget(ram << 30, 23 << 30, ASSUMED_VRAM_OVERHEAD)
        place = partial(lay_out, model, budget, CAPACITY, workspace_bytes)
        off, on = (make_plan(place(Modes())[0], rates, assist) for assist in ("off", "auto"))
        target, draft = place(Modes(tree_rows=NODES + 1, draft_model=small))
        drafting = DRAFT_STEPS * pass_seconds(draft.placement, rates, DRAFT_WIDTH)
        seconds = drafting + pass_seconds(target, rates, NODES + 1)
        print(
            f"{name:<40}{off.predicted_decode_tok_s:>10.2f}{on.predicted_decode_tok_s:>10.2f}"
            f"{on.bottleneck:>10}{seconds:>12.1f}"
        )


if __name__ == "__main__":
    main()
