"""What the lossy modes drop, and how they say so."""

from collections.abc import Iterator, Mapping

from ntransformer.formats.quant import Q4_K
from ntransformer.options.loading import Options
from ntransformer.planning.placement import Placement
from ntransformer.program.ops import Program, matrices
from ntransformer.program.rewrites import Requantized, layers_of


def redundant_layers(cosines: Mapping[int, float], threshold: float) -> list[int]:
    """Never the first or the last, which translate from and to tokens."""
    return [layer for layer in list(cosines)[1:-1] if cosines[layer] >= threshold]


def passable_layers(program: Program) -> list[int]:
    """The middle layer is the first to be judged. The last always runs: the head needs its work."""
    layers = [layer.number for layer in layers_of(program)]
    return layers[max(1, len(layers) // 2) + 1 : -1]


def describe_losses(
    options: Options, placement: Placement, cosines: Mapping[int, float]
) -> Iterator[str]:
    if options.skip_threshold is not None:
        yield _skipping(cosines, options.skip_threshold)
    if options.early_exit is not None:
        yield _exiting(passable_layers(placement.program), options.early_exit)
    if options.requant_q4k:
        yield _requantizing(placement)


def _skipping(cosines: Mapping[int, float], threshold: float) -> str:
    flag = f"--skip-threshold {threshold:g}"
    if dropped := redundant_layers(cosines, threshold):
        return (
            f"{flag} drops {len(dropped)} of {len(cosines)} layers "
            f"({', '.join(map(str, dropped))}), which changes the output."
        )
    inner = list(cosines.values())[1:-1]
    reason = f"the highest cosine is {max(inner):.4f}" if inner else "the first and last must stay"
    return f"{flag} drops no layer: {reason}."


def _exiting(layers: list[int], threshold: float) -> str:
    flag = f"--early-exit {threshold:g}"
    if not layers:
        return f"{flag} drops nothing: the model has too few layers."
    return (
        f"{flag} lets a token that has settled pass over what is left of layers {layers[0]} to "
        f"{layers[-1]}, which changes the output and can ruin it. Check with 'perplexity'."
    )


def _requantizing(placement: Placement) -> str:
    ops = placement.program.ops
    made = [m for op in ops for m in matrices(op) if isinstance(m, Requantized)]
    if not made:
        return "--requant-q4k drops nothing: no streamed matrix has more bits than Q4_K."
    types = ", ".join(sorted({matrix.source.type.name for matrix in made}))
    before, after = sum(m.source.nbytes for m in made), sum(m.nbytes for m in made)
    narrow = sum(matrix.type != Q4_K for matrix in made)
    fallback = f" ({narrow} to Q4_0, as their rows do not divide by 256)" if narrow else ""
    return (
        f"--requant-q4k cuts {len(made)} streamed matrices from {types} to Q4_K{fallback}, "
        f"{before / 2**20:,.0f} MiB to {after / 2**20:,.0f} MiB, which changes the output."
    )
