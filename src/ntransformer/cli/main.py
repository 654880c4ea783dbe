"""The `ntransformer` command: finds the subcommand, and turns failures into messages."""

import gc
import os
import sys
from typing import NoReturn

import click

from ntransformer.cli import console, interrupt
from ntransformer.cli.arguments import translate
from ntransformer.cli.batch import batch
from ntransformer.cli.bench import bench
from ntransformer.cli.c_api import c_api
from ntransformer.cli.doctor import doctor
from ntransformer.cli.files import convert, synth
from ntransformer.cli.generate import generate
from ntransformer.cli.help import with_grouped_help
from ntransformer.cli.models import models
from ntransformer.cli.nvme import nvme
from ntransformer.cli.plan import plan
from ntransformer.cli.serve import serve
from ntransformer.cli.text import perplexity, tokenize
from ntransformer.errors import Error

COMMANDS = (
    serve,
    batch,
    models,
    plan,
    bench,
    perplexity,
    tokenize,
    convert,
    synth,
    doctor,
    nvme,
    c_api,
)

COMPLETE = "_NTRANSFORMER_COMPLETE"

PIPE_CLOSED = 141
"""What a shell reports for a program that SIGPIPE has ended."""


def main() -> NoReturn:
    # Start-up makes many objects and no garbage, and NumPy's BLAS threads would never be used.
    gc.set_threshold(50_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    console.prepare_streams()
    if instruction := os.environ.get(COMPLETE):
        from ntransformer.cli.completion import complete

        sys.exit(complete(generate, COMMANDS, COMPLETE, instruction))
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Returns the exit status. With no subcommand, the arguments are `generate`'s."""
    commands = {command.name: command for command in COMMANDS}
    command, name = generate, "ntransformer"
    try:
        if arguments and arguments[0] in commands:
            command, name = commands[arguments[0]], f"{name} {arguments[0]}"
            arguments = arguments[1:]
        elif arguments and not arguments[0].startswith("-"):
            raise click.UsageError(
                f"{arguments[0]!r:.60} is not a command. Give a model with -m and a prompt with -p."
            )
        words, warnings = translate(command, arguments, [generate, *COMMANDS])
        command = with_grouped_help(command)
        with command.make_context(name, words, help_option_names=["-h", "--help"]) as context:
            for warning in warnings:
                console.tell(f"Warning: {warning}")
            command.invoke(context)
    except click.exceptions.Exit as stop:
        return stop.exit_code
    except click.ClickException as error:
        return _fail(f"{' '.join(error.format_message().split())}\nSee '{name} --help'.")
    except Error as error:
        return _fail(str(error))
    except MemoryError:
        return _fail("Out of memory. Close other programs, or lower --ram or --ctx-size.")
    except BrokenPipeError:
        return PIPE_CLOSED
    except KeyboardInterrupt:
        if sys.stderr.isatty():
            console.tell("")
        return interrupt.STATUS
    return 0


def _fail(message: str) -> int:
    console.tell(f"Error: {message}")
    return 1


def _list_commands() -> str:
    lines = [f"  {command.name:<12}{command.get_short_help_str(64)}" for command in COMMANDS]
    tab = f'Tab completion: eval "$({COMPLETE}=bash_source ntransformer)"'
    habit = (
        "llama.cpp's common flags are taken too, or answered with ours. But -t is the temperature."
    )
    return "\n".join(
        [habit, "", "\b", "Other commands, each with its own --help:", *lines, "", "\b", tab]
    )


generate.epilog = _list_commands()
