"""The commands that write a model: `convert` and `synth`."""

from pathlib import Path

import click

from ntransformer.cli import console, flags
from ntransformer.cli.bars import Bars

_output = click.option("-o", "--output", required=True, metavar="FILE", help="The GGUF to write.")
_force = click.option("--force", is_flag=True, help="Replace the output if it exists.")


@click.command()
@click.argument("source")
@_output
@click.option(
    "--type",
    "type_name",
    default="q8_0",
    metavar="TYPE",
    help="q8_0 (default), f32, f16, bf16, q4_0, q4_1, q5_0 or q5_1.",
)
@_force
@flags.verbosity
def convert(source: str, output: str, type_name: str, force: bool, quiet: bool) -> None:
    """Convert a Hugging Face checkpoint to GGUF.

    SOURCE is a folder of safetensors, or OWNER/REPO to download.
    """
    from ntransformer.sources.checkpoints import convert_checkpoint

    with Bars(quiet) as bars:
        path = convert_checkpoint(source, output, type_name, bars, force)
    _announce(path, quiet)


@click.command()
@click.option(
    "--shape",
    required=True,
    metavar="NAME",
    help="llama-70b, llama-8b, llama-3b, llama-1b, smollm2-135m, qwen3-30b-a3b, qwen35-27b, "
    "qwen35-35b-a3b, qwen3next-80b-a3b, qwen4-35b-a3b, qwen3.8-flash-next, gemma4-26b-a4b, "
    "gemma4-31b, glm-4.7-flash, inkling-2-mini, smollm3-3b, muse-glimmer-30b or gpt-oss-120b.",
)
@click.option(
    "--type",
    "type_name",
    default="q4_k_m",
    metavar="TYPE",
    help="One of llama.cpp's mixes, such as q4_k_m (default), q6_k, q8_0 or mxfp4.",
)
@_output
@click.option("--layers", type=int, metavar="N", help="Fewer layers, for a smaller file.")
@click.option(
    "--routing",
    type=click.Choice(["skewed", "uniform"]),
    default="skewed",
    help="skewed (default): a third of the experts take about 85% of the picks. Or uniform.",
)
@_force
@flags.verbosity
def synth(
    shape: str,
    type_name: str,
    output: str,
    layers: int | None,
    routing: str,
    force: bool,
    quiet: bool,
) -> None:
    """Write a real model's shapes with random weights.

    The file times a machine as the real one would, with nothing to download.
    """
    from ntransformer.formats.synth.shapes import synthesize

    with Bars(quiet) as bars:
        path = synthesize(
            shape, type_name, output, bars, layers=layers, routing=routing, overwrite=force
        )
    _announce(path, quiet)


def _announce(path: Path, quiet: bool) -> None:
    if not quiet:
        console.tell(f"Wrote {path} ({console.size(path.stat().st_size)})")
