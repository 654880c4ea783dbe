"""The commands that read a text: `perplexity` and `tokenize`."""

from dataclasses import asdict
from typing import Any

import click

from ntransformer.cli import console, flags, interrupt
from ntransformer.cli.bars import Bars


@click.command()
@flags.model
@click.option("-f", "--file", required=True, metavar="FILE", help="The text to score.")
@click.option("--chunks", type=click.IntRange(1), metavar="N", help="Score only the first N.")
@flags.tokenizer_pre
@flags.machine("Tokens in a chunk. Default: 512.")
@flags.as_json
@flags.verbosity
def perplexity(**given: Any) -> None:
    """Score a text as llama-perplexity does."""
    from ntransformer.engine.loading import Source
    from ntransformer.text.files import read_text
    from ntransformer.tools.perplexity import measure

    options, text = flags.read_options(given), read_text(given["file"])
    with Bars(given["quiet"]) as bars:
        source, most, pre = Source(given["model"], bars), given["chunks"], given["tokenizer_pre"]
        with interrupt.ends_the_process():
            score = measure(
                source, options, text, most_chunks=most, tokenizer_pre=pre, progress=bars
            )
    if given["as_json"]:
        console.write_json({key: n for key, n in asdict(score).items() if n is not None})
    else:
        console.write(
            f"Perplexity: {score.perplexity:.4f} +/- {score.standard_error:.4f} "
            f"({score.scored_tokens} tokens scored in {score.chunks} chunks)\n"
        )
        if score.kl_divergence is not None:
            console.write(
                f"Against the exact model, whose perplexity is {score.exact_perplexity:.4f}: "
                f"KL divergence {score.kl_divergence:.4f}, "
                f"top-1 agreement {score.top1_agreement:.1%}\n"
            )


@click.command()
@flags.model
@click.option("-p", "--prompt", metavar="TEXT", help="The text.")
@click.option("-f", "--file", metavar="FILE", help="A file that holds the text.")
@click.option("--no-bos", is_flag=True, help="Add no BOS, even if the model wants one.")
@click.option("--no-parse-special", is_flag=True, help="Read control tokens as plain text.")
@flags.tokenizer_pre
@click.option("--json", is_flag=True, expose_value=False, help="Accepted: the list is JSON.")
@flags.verbosity
def tokenize(**given: Any) -> None:
    """Print a text's token ids as a JSON list.

    Only the model's vocabulary is read, or fetched.
    """
    from ntransformer.sources.outlines import Outlines
    from ntransformer.text.tokenizer import Tokenizer

    text = flags.read_prompt(given["prompt"], given["file"])
    if text is None:
        raise click.UsageError("Give the text with -p or -f.")
    with Bars(given["quiet"]) as bars, interrupt.ends_the_process():
        metadata = Outlines(bars).vocabulary(given["model"])
    tokenizer = Tokenizer(metadata, pre=given["tokenizer_pre"])
    add_bos = False if given["no_bos"] else None
    console.write_json(
        tokenizer.encode(text, add_bos=add_bos, special=not given["no_parse_special"])
    )
