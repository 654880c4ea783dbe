"""The `models` commands: what is on the disk, and fetching and removing our own."""

import click

from ntransformer.cli import console


@click.group(invoke_without_command=True)
def models() -> None:
    """List the models on the disk, and pull or remove ours."""
    from ntransformer.sources.catalog import listed

    console.write("".join(f"{console.harmless(each.name)}\n" for each in listed()))
