"""The `models` commands: what is on the disk, and fetching and removing our own."""

import os
import re
from types import MappingProxyType
from typing import TYPE_CHECKING

import click

from ntransformer.cli import console, flags, interrupt
from ntransformer.cli.bars import Bars
from ntransformer.cli.table import one_line, table
from ntransformer.errors import InputError

if TYPE_CHECKING:
    from ntransformer.sources.catalog import Listed

_OWNERS = MappingProxyType(
    {
        "ntransformer": "ours",
        "huggingface": "Hugging Face",
        "ollama": "Ollama",
        "lmstudio": "LM Studio",
    }
)


@click.group(invoke_without_command=True)
@flags.as_json
@flags.verbosity
@click.pass_context
def models(context: click.Context, as_json: bool, quiet: bool) -> None:
    """List the models on the disk, or pull or remove one.

    The list has ours and those of Hugging Face's cache, Ollama and LM Studio. Each name works with
    -m. Whether a model loads is judged from its header.
    """
    if context.invoked_subcommand:
        given = {"as_json": as_json, "quiet": quiet}
        context.default_map = {context.invoked_subcommand: given}
    else:
        context.invoke(list_models, as_json=as_json, quiet=quiet)


@models.command("list")
@flags.as_json
@flags.verbosity
def list_models(as_json: bool, quiet: bool) -> None:
    """List the models on the disk, as with no command."""
    from ntransformer.engine.loadable import why_not
    from ntransformer.sources.catalog import listed

    found, faults = listed(os.environ), list[str | None]()
    with Bars(quiet) as bars:
        for each in found:
            bars("headers", len(faults), len(found))
            faults.append(each.fault or why_not(each.path))
    if as_json:
        console.write_json({"models": list(map(_as_json, found, faults))})
    elif found:
        console.write(_as_text(found, faults))
    elif not quiet:
        console.tell("No models were found. Fetch one: ntransformer models pull hf:OWNER/REPO")


@models.command()
@click.argument("model")
@flags.as_json
@flags.verbosity
def pull(model: str, as_json: bool, quiet: bool) -> None:
    """Fetch hf:OWNER/REPO[:QUANT], and print its path.

    A model that would not load is refused from its header. A download that was cut short goes on.
    """
    from ntransformer.engine.loading import check_worth_fetching
    from ntransformer.formats.gguf.model_file import open_model
    from ntransformer.sources.catalog import listed
    from ntransformer.sources.resolve import resolve

    name = _hub_name(model)
    with Bars(quiet) as bars:
        with interrupt.ends_the_process():
            check_worth_fetching(name, bars)
        paths = open_model(resolve(name, bars)).paths
    name = next((each.name for each in listed(os.environ) if _has(each, paths[0])), name)
    nbytes = sum(path.stat().st_size for path in paths)
    if as_json:
        return console.write_json({"name": name, "path": str(paths[0]), "bytes": nbytes})
    if not quiet:
        console.tell(one_line(f"{name} is on the disk ({console.size(nbytes)})."))
    return console.write(one_line(str(paths[0])) + "\n")


@models.command()
@click.argument("names", metavar="MODEL...", nargs=-1, required=True)
@flags.as_json
@flags.verbosity
def rm(names: tuple[str, ...], as_json: bool, quiet: bool) -> None:
    """Remove models of ours, and what was derived from them.

    Nobody else's file is touched. If any name is refused, nothing is removed.
    """
    from ntransformer.engine.removal import remove
    from ntransformer.sources.ollama import chosen_store
    from ntransformer.sources.removal import find_ours, how_to_remove, owned_elsewhere

    store, removed = chosen_store(os.environ), []
    found = [each for name in names for each in find_ours(_prefixed(name), store)]
    for model in dict.fromkeys(found):
        theirs = owned_elsewhere(model.path, store)
        freed = remove(model)
        removed.append({"name": model.name, "freed_bytes": freed})
        if theirs:
            line = f"Removed only our link to {model.name}, which {how_to_remove(theirs)}"
            console.tell(one_line(line))
        elif not (quiet or as_json):
            console.tell(one_line(f"Removed {model.name}, which frees {console.size(freed)}."))
    if as_json:
        console.write_json({"removed": removed})


def _hub_name(model: str) -> str:
    from ntransformer.sources import hub_names, ollama

    if model.startswith(ollama.PREFIX):
        name = model.removeprefix(ollama.PREFIX)
        raise InputError(f"Only Ollama fills its store. Run `ollama pull {one_line(name)}`.")
    if not (name := _prefixed(model)).startswith(hub_names.PREFIX):
        raise InputError(f"Cannot pull {model!r:.80}. Name it as hf:OWNER/REPO[:QUANT].")
    return name


def _prefixed(model: str) -> str:
    """With hf: before a bare OWNER/REPO[:QUANT]."""
    from ntransformer.sources import hub_names

    is_path = os.path.lexists(model) or model.endswith(".gguf")
    name = hub_names.PREFIX + model
    return name if hub_names.is_name(name) and not is_path else model


def _has(model: "Listed", path: os.PathLike[str]) -> bool:
    return os.path.realpath(model.path) == os.path.realpath(path)


def _as_json(model: "Listed", fault: str | None) -> dict[str, object]:
    return {
        "name": model.name,
        "path": str(model.path),
        "bytes": model.nbytes,
        "source": model.source,
        "loads": fault is None,
        "why_not": fault,
    }


def _as_text(found: list["Listed"], faults: list[str | None]) -> str:
    """The name comes last, since a path may be long."""
    rows = [("From", "Size", "Loads", "Name")]
    for each, fault in zip(found, faults, strict=True):
        loads = "no" if fault else "yes"
        rows.append((_OWNERS[each.source], console.size(each.nbytes), loads, each.name))
    heading, *lines = table(rows, right=[1])
    text = [heading]
    for line, each, fault in zip(lines, found, faults, strict=True):
        text.append(line)
        if fault:
            reason = one_line(re.sub(f"^{re.escape(str(each.path))}(?= )", "It", fault))
            text.append(" " * (heading.index("Name") + 2) + reason)
    return "\n".join(text) + "\n"
