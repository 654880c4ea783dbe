"""The `doctor` command."""

import os
from dataclasses import asdict

import click

from ntransformer.cli import console, flags


@click.command()
@click.option(
    "-m",
    "--model",
    metavar="MODEL",
    help="A model or a folder, whose disk is looked at. Default: the current folder.",
)
@flags.as_json
def doctor(model: str | None, as_json: bool) -> None:
    """Say what holds this machine back, and what to do. Only reads."""
    from ntransformer.tools.doctor import examine

    findings = examine(_place_of(model or "."))
    if as_json:
        return console.write_json({"findings": [asdict(finding) for finding in findings]})
    lines = []
    for finding in findings:
        lines.append(f"{finding.topic:<10}{finding.fact}")
        lines += [f"{'':<10}-> {advice}" for advice in finding.advice]
    return console.write("\n".join(lines) + "\n")


def _place_of(model: str) -> str:
    """For a model that is yet to be fetched, the disk that would hold it."""
    from ntransformer.sources import ollama, resolve, store

    if not (name := resolve.on_the_hub(model)):
        return str(resolve.local_path(ollama.with_store(model, os.environ)))
    models = store.models_folder()
    nearest = next(filter(os.path.exists, (models, *models.parents)))
    return str(resolve.on_disk(*name, models) or nearest)
