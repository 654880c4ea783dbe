"""The `batch` command: many requests from a file, sharing each pass over the weights."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

import click

from ntransformer.cli import console, flags, interrupt, prompting
from ntransformer.cli.bars import Bars


@click.command()
@click.argument("source", metavar="IN")
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="OUT",
    help="Results are appended here: as CSV if it is named *.csv, and else as JSON Lines.",
)
@click.option("--ordered", is_flag=True, help="Leave the results in the input's order.")
@click.option("--chat", is_flag=True, help="Send each prompt as a user's message.")
@flags.model
@click.option(
    "--parallel",
    type=int,
    metavar="N",
    help="Rows that the KV is sized for. Default: as many as are predicted to be quickest.",
)
@click.option("--ray", metavar="ADDRESS", help="Run on this Ray cluster, or start one with local.")
@prompting.defaults
@prompting.loading
@flags.machine(flags.CONTEXT_HELP)
@flags.as_json
@flags.verbosity
def batch(**given: Any) -> None:
    """Answer a file of requests, many in each pass.

    IN is CSV with a prompt column, plain text with a prompt on each line, or JSON Lines of
    OpenAI batch requests, {"prompt": ...} or {"messages": ...}. To resume, run the same command
    again.
    """
    from ntransformer.formats.gguf.model_file import user_path
    from ntransformer.jobs.job import run_job
    from ntransformer.jobs.setup import Setup

    setup = Setup(
        model=given["model"],
        options=flags.read_options(given),
        parallel=given["parallel"],
        loading=prompting.read_loading(given),
        defaults=prompting.read_defaults(given),
    )
    source, output, ray = user_path(given["source"]), user_path(given["output"]), given["ray"]
    # Ray prints its news on stdout, and has processes of its own to stop after Ctrl-C.
    manner = redirect_stdout(sys.stderr) if ray else interrupt.ends_the_process()
    with Bars(given["quiet"]) as bars, manner:
        summary = run_job(
            source, output, setup, ray, bars, ordered=given["ordered"], chat=given["chat"]
        )
    if given["as_json"]:
        console.write_json(asdict(summary) | {"first_error": summary.first_error or None})
    if not given["quiet"]:
        resumed = f" ({summary.resumed_rows:,} from before)" if summary.resumed_rows else ""
        speed = console.rate(summary.new_tokens / summary.seconds if summary.seconds else 0)
        console.tell(
            f"Done: {summary.rows:,} rows{resumed} in {output}. "
            f"{summary.new_tokens:,} new tokens in {summary.seconds:.1f} s ({speed} tok/s)."
        )
    if summary.failed_rows:
        console.tell(
            f'Warning: {summary.failed_rows:,} of the rows failed. See their "error" in {output}. '
            + summary.first_error
        )
