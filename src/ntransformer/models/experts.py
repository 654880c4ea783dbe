"""A mixture of experts: the router, the routed experts, and a shared one if the file has it."""

from collections.abc import Callable
from dataclasses import replace

from ntransformer.models.scope import Scope
from ntransformer.models.settings import Settings
from ntransformer.program.ops import Activation, Stack
from ntransformer.program.tracer import Node

MAX_EXPERTS = 512
MAX_USED = 16

_SOFTMAX, _SIGMOID, _SOFTMAX_OF_CHOSEN = 1, 2, 3


def mixture(block: Scope, x: Node, sigmoid: bool, normalized: bool, activation: Activation) -> Node:
    tracer = block.tracer
    logits = block.project(x, ffn_gate_inp=block.settings.count("expert_count"))
    run_experts = routed_experts(block, x, logits, sigmoid, normalized)
    shared = gate = None
    if block.has("ffn_gate_shexp"):
        shared = block.gated_ffn(x, activation, "_shexp")
        if block.has("ffn_gate_inp_shexp"):
            gate = tracer.linear(x, tracer.row(f"{block.prefix}ffn_gate_inp_shexp.weight", x.width))
    return run_experts(activation, shared, gate)


def routed_experts(
    block: Scope, x: Node, logits: Node, sigmoid: bool, normalized: bool
) -> Callable[[Activation, Node | None, Node | None], Node]:
    """Routes, and gives a function that runs the experts and adds any shared one, with its gate.

    What is traced in between runs on the GPU while the CPU runs routed experts.
    """
    tracer, choices = block.tracer, _route(block, x, logits, sigmoid, normalized)

    def run(activation: Activation, shared: Node | None, gate: Node | None) -> Node:
        results = tracer.experts(x, choices, *_stacks(block, logits.width, x.width), activation)
        return tracer.combine(results, choices, shared, gate)

    return run


def check_experts(block: Scope) -> None:
    """Before any layer is traced, since one that lacks a tensor ends the tracing."""
    settings = block.settings
    count, used = settings.count("expert_count"), settings.count("expert_used_count")
    settings.require(count <= MAX_EXPERTS, f"{count} experts (the limit is {MAX_EXPERTS})")
    settings.require(used <= MAX_USED, f"{used} experts for each token (the limit is {MAX_USED})")
    settings.require(used <= count, f"{used} experts for each token, out of {count}")
    groups, best = _groups(settings)
    settings.require(
        groups == 1 or (count % groups == 0 and max(2 * best, used) <= best * count // groups),
        f"{used} of {count} experts that are chosen from {best} of {groups} groups",
    )
    gating = settings.count("expert_gating_func", _SOFTMAX)
    settings.require(
        gating <= _SOFTMAX_OF_CHOSEN, f"gating function {gating}, not softmax or sigmoid"
    )
    settings.require(
        not block.has("ffn_down.0"), "a tensor for each expert, as in files from before April 2024"
    )


def _groups(settings: Settings) -> tuple[int, int]:
    """How many there are, and from how many of them a token's experts are chosen."""
    groups = settings.count("expert_group_count", 1)
    return groups, min(groups, settings.count("expert_group_used_count", groups))


def _route(block: Scope, x: Node, logits: Node, sigmoid: bool, normalized: bool) -> Node:
    settings, count = block.settings, logits.width
    gating = settings.count("expert_gating_func", _SIGMOID if sigmoid else _SOFTMAX)
    return block.tracer.route(
        logits,
        x,
        settings.count("expert_used_count"),
        sigmoid=gating == _SIGMOID,
        bias=block.bias("exp_probs_b", count),
        normalized=gating == _SOFTMAX_OF_CHOSEN or settings.flag("expert_weights_norm", normalized),
        scale=settings.number("expert_weights_scale", 1.0),
        groups=_groups(settings),
    )


def _stacks(block: Scope, count: int, width: int) -> tuple[Stack, Stack, Stack]:
    def stack(name: str, rows: int, columns: int | None) -> Stack:
        matrices = block.matrix(name, count, rows, columns)
        multiplier = block.tracer.multiplier(matrices, count)
        return Stack(matrices, rows, 0, block.bias(name, count, rows), multiplier)

    down = stack("ffn_down_exps", width, None)
    hidden = down.tensor.columns
    if block.has("ffn_gate_up_exps"):
        merged = block.matrix("ffn_gate_up_exps", count, 2 * hidden, width)
        gate = Stack(merged, hidden, multiplier=block.tracer.multiplier(merged, count))
        return gate, replace(gate, first_row=hidden), down
    return stack("ffn_gate_exps", hidden, width), stack("ffn_up_exps", hidden, width), down
