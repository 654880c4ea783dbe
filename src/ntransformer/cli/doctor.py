"""The `doctor` command."""

from dataclasses import asdict

import click

from ntransformer.cli import console, flags


@click.command()
@click.option(
    "-m",
    "--model",
    metavar="PATH",
    help="A model or its folder, whose disk is looked at. Default: the current folder.",
)
@flags.as_json
def doctor(model: str | None, as_json: bool) -> None:
    """Say what holds this machine back, and what to do. Only reads."""
    from ntransformer.tools.doctor import examine

    findings = examine(model or ".")
    if as_json:
        return console.write_json({"findings": [asdict(finding) for finding in findings]})
    lines = []
    for finding in findings:
        lines.append(f"{finding.topic:<10}{finding.fact}")
        lines += [f"{'':<10}-> {advice}" for advice in finding.advice]
    return console.write("\n".join(lines) + "\n")
