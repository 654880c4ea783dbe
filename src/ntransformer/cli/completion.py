"""Tab completion for bash, zsh and fish, through click's protocol."""

from collections.abc import Sequence

import click
from click.shell_completion import shell_complete

from ntransformer.options.loading import READERS, SPEC_MODES
from ntransformer.program.states import KV_TYPES

_PATHS = ("MODEL", "FILE", "FOLDER", "PATH", "TEMPLATE", "IN", "OUT")
_CHOICES = (
    ("device", ("auto", "cpu", "cuda")),
    ("cpu_assist", ("auto", "on", "off")),
    ("spec", SPEC_MODES),
    ("kv_type", tuple(KV_TYPES)),
    ("io", READERS),
)


def complete(
    default: click.Command, others: Sequence[click.Command], variable: str, instruction: str
) -> int:
    root = click.Group("ntransformer", others, params=default.params, invoke_without_command=True)
    _describe_values(root)
    return shell_complete(root, {}, "ntransformer", variable, instruction)


def _describe_values(command: click.Command) -> None:
    """In a real run these flags are plain text, which the engine judges."""
    choices = dict(_CHOICES)
    for flag in command.params:
        if flag.name in choices:
            flag.type = click.Choice(choices[flag.name])
        elif flag.metavar in _PATHS or flag.name == "source":
            flag.type = click.Path(file_okay=flag.metavar != "FOLDER")
    if isinstance(command, click.Group):
        for each in command.commands.values():
            _describe_values(each)
