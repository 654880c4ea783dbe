"""The flags that several commands share. The engine, not the parser, judges their values."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeVar

import click

from ntransformer.cli import console
from ntransformer.stored import log_folder

if TYPE_CHECKING:
    from ntransformer.options.loading import Options

Command = TypeVar("Command", bound=Callable[..., None])


def together(*flags: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return add


def _show_log(_context: click.Context, _flag: click.Parameter, verbose: bool) -> None:
    console.show_log(verbose)


def _with_store(_context: click.Context, _flag: click.Parameter, name: str | None) -> str | None:
    from ntransformer.sources.ollama import with_store

    return with_store(name, os.environ)


model = click.option(
    "-m",
    "--model",
    metavar="MODEL",
    callback=_with_store,
    help="A GGUF file, a Hugging Face folder, hf:OWNER/REPO[:QUANT] or ollama:NAME[:TAG]. "
    "Default: SmolLM2-360M-Instruct, fetched once and cached.",
)

tokenizer_pre = click.option(
    "--tokenizer-pre",
    metavar="NAME",
    help="How to split text, if the file's tokenizer.ggml.pre is missing or wrong.",
)

cpu_kernels = click.option(
    "--cpu-kernels",
    metavar="NAME",
    help="avx2, avx-vnni, avx512 or plain. Default: the best that the processor has.",
)

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on stdout.")

verbosity = together(
    click.option(
        "-v",
        "--verbose",
        is_flag=True,
        expose_value=False,
        callback=_show_log,
        help="Say what the engine decides.",
    ),
    click.option("-q", "--quiet", is_flag=True, help="Only warnings and errors on stderr."),
)


_speculation = together(
    click.option(
        "--draft-model",
        metavar="MODEL",
        callback=_with_store,
        help="A small model with the same vocabulary, or the mtp- file of a Qwen, GLM or DeepSeek, "
        "to guess ahead. auto finds one on the disk, or fetches it.",
    ),
    click.option("--self-spec", is_flag=True, help="The model's resident part guesses ahead."),
    click.option(
        "--spec",
        metavar="MODE",
        help="auto (default), off, lookup, which guesses from the context alone, or mtp, which "
        "insists on the model's draft head.",
    ),
    click.option("--draft-k", type=int, metavar="N", help="Guess at most N tokens ahead."),
    click.option(
        "--draft-nodes",
        type=int,
        metavar="N",
        help="Verify N guesses in every pass. Default: as many as pay.",
    ),
)

_lossy = together(
    click.option(
        "--skip-threshold",
        type=float,
        metavar="X",
        help="Lossy: drop layers whose input and output have a cosine of X or more.",
    ),
    click.option(
        "--early-exit",
        type=float,
        metavar="X",
        help="Lossy: a token passes over later layers once a layer's cosine reaches X.",
    ),
    click.option("--requant-q4k", is_flag=True, help="Lossy: streamed weights become Q4_K."),
)


def machine(context_help: str) -> Callable[[Command], Command]:
    """The flags that `read_options` takes."""
    return together(
        click.option("-c", "--ctx-size", type=int, metavar="N", help=context_help),
        click.option("--device", metavar="DEVICE", help="auto (default), cpu, cuda or cuda:N."),
        click.option(
            "--vram",
            metavar="SIZE",
            help="Cap on GPU memory, such as 23GiB or 80%. Default: what is free, less a margin.",
        ),
        click.option("--ram", metavar="SIZE", help="Cap on weights and state in host memory."),
        click.option("--threads", type=int, metavar="N", help="Default: usable physical cores."),
        click.option(
            "--streaming",
            is_flag=True,
            expose_value=False,
            help="Accepted. Tiering is automatic, and what fits stays resident.",
        ),
        click.option(
            "--cpu-assist",
            metavar="MODE",
            help="auto (default), on or off: the CPU multiplies part of the RAM tier.",
        ),
        click.option("--kv-type", metavar="TYPE", help="f16 (default) or q8_0."),
        click.option(
            "--io",
            metavar="READER",
            help="auto (default), direct, buffered, cufile, or for a raw drive vfio or gpu-nvme.",
        ),
        _speculation,
        _lossy,
    )


CONTEXT_HELP = "The most tokens of context. Default: the model's own, as far as memory holds it."


def read_options(flags: dict[str, Any]) -> "Options":
    from ntransformer.options.gpunvme_variables import with_gpunvme
    from ntransformer.options.loading import Options
    from ntransformer.sources.ollama import chosen_store

    given = {field.name: flags.get(field.name) for field in fields(Options)}
    given["ollama_store"] = chosen_store(os.environ)
    chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if flags.get("io") == "cufile" or flags.get("readers"):
        _divert_cufile_log()
    return Options(**with_gpunvme(chosen, os.environ))


def _divert_cufile_log() -> None:
    """It would go to the current folder, and the library heeds nothing but this variable."""
    with contextlib.suppress(OSError):
        (folder := log_folder()).mkdir(parents=True, exist_ok=True)
        os.environ.setdefault("CUFILE_LOGFILE_PATH", str(folder / "cufile.log"))


def read_prompt(prompt: str | None, file: str | None, *, trim: bool = False) -> str | None:
    from ntransformer.text import files

    if prompt is not None and file is not None:
        raise click.UsageError("Give the text with -p or with -f, not both.")
    if file is not None:
        return files.read_prompt(file) if trim else files.read_text(file)
    return None if prompt is None else console.repair(prompt)
