"""The `serve` command: OpenAI's and Anthropic's APIs, and a chat page."""

import gc
import logging
import os
import re
import sys
import time
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, cast

import click

from ntransformer.cli import advice, console, flags, interrupt, prompting, server_log
from ntransformer.cli.bars import Bars

if TYPE_CHECKING:
    from ntransformer.cli.served_models import OpenedFile, Recipe
    from ntransformer.server.app import Service
    from ntransformer.server.guards import Access
    from ntransformer.server.roster import Served

log = logging.getLogger(__name__)


@click.command()
@click.option(
    "-m",
    "--model",
    multiple=True,
    metavar="MODEL",
    help="A GGUF file, a Hugging Face folder, hf:OWNER/REPO[:QUANT] or ollama:NAME[:TAG]. "
    "Repeatable: a request's model then picks one. Default: SmolLM2-360M-Instruct.",
)
@click.option("--all", is_flag=True, help="Serve every model that 'ntransformer models' lists.")
@click.option(
    "-a",
    "--alias",
    multiple=True,
    metavar="NAME",
    help="What the API calls the model. One for each -m, in order. Default: the file's name.",
)
@click.option(
    "--unload-after",
    type=float,
    metavar="SECONDS",
    help="Free the model's memory after so long with no request. Default: never.",
)
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="Default 127.0.0.1.")
@click.option(
    "--port",
    default=8080,
    type=click.IntRange(0, 65535),
    metavar="N",
    help="Default 8080; 0 takes a free one.",
)
@click.option(
    "--api-key",
    envvar="NTRANSFORMER_API_KEY",
    metavar="KEY",
    help="Clients must send this. Also read from NTRANSFORMER_API_KEY.",
)
@click.option(
    "--allow-host",
    multiple=True,
    metavar="NAME",
    help="Another name by which clients reach this machine, or *. Repeatable.",
)
@click.option(
    "--allow-origin",
    multiple=True,
    metavar="ORIGIN",
    help="A site whose pages may call the server, or *. Repeatable.",
)
@click.option("--max-body", default="8MiB", metavar="SIZE", help="Of a request. Default 8MiB.")
@click.option(
    "--max-queue",
    default=256,
    type=click.IntRange(1),
    metavar="N",
    help="Unfinished requests at most. Default 256.",
)
@click.option(
    "--parallel",
    type=int,
    metavar="N",
    help="Whole contexts that the KV holds. Default: up to 8, as far as they cost no speed.",
)
@prompting.defaults
@prompting.loading
@flags.machine(flags.CONTEXT_HELP)
@flags.verbosity
def serve(**given: Any) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a chat page.

    Requests that overlap share each pass over the weights. Of several models, the one that a
    request names is loaded, one at a time.
    """
    from ntransformer.cli.served_models import Recipe
    from ntransformer.options.loading import parse_size
    from ntransformer.server.app import Service
    from ntransformer.server.intake import Limits
    from ntransformer.server.leftovers import sweep, use_one_heap
    from ntransformer.server.listener import Server, listen

    use_one_heap()
    options, loading = flags.read_options(given), prompting.read_loading(given)
    recipe = Recipe(options, loading, chooses_parallel=given["parallel"] is None)
    defaults, access, quiet = prompting.read_defaults(given), _access(given), given["quiet"]
    limits = Limits(parse_size(given["max_body"], "--max-body"), given["max_queue"])
    if (idle := given["unload_after"]) is not None and not idle >= 0:
        raise click.UsageError("--unload-after must be 0 seconds or more.")
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(listen(given["host"], given["port"]))
        host, port = listener.getsockname()[:2]
        if access.api_key is None and not host.startswith(("127.", "::1")):
            log.warning("Anyone who can reach this port can use the model. Set --api-key.")
        with Bars(quiet) as bars:
            models = _models(given, recipe, bars)
        cleanup.enter_context(interrupt.ends_the_process())
        service = cleanup.enter_context(closing(Service(models, defaults, access, limits, idle)))
        sweep()
        # Before any load, since a frozen model could never be collected.
        gc.freeze()
        if len(models) == 1:
            what, more = models[0].name, f"Context: {_load(service, models[0], quiet)}."
        else:
            what, more = f"{len(models)} models", "Each is loaded when a request names it."
        if not quiet:
            shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
            url = f"http://[{shown}]:{port}" if ":" in shown else f"http://{shown}:{port}"
            console.tell(f"Serving {what} at {url} (the API is under /v1). {more} Ctrl-C stops.")
            for model in models if len(models) > 1 else ():
                console.tell(f"  {model.name}" + " (the default)" * model.is_default)
        cleanup.enter_context(server_log.in_background(requests=not quiet))
        # Each connection leaves cycles, which start-up's lazy collector would let pile up.
        gc.set_threshold(2000)
        # While one thread parses, each of the others' calls waits this long to get back in.
        sys.setswitchinterval(0.0005)
        Server(service).run([listener])


def _models(given: dict[str, Any], recipe: "Recipe", bars: Bars) -> "list[Served]":
    from ntransformer.cli import served_names
    from ntransformer.cli.served_models import to_serve
    from ntransformer.sources.ollama import with_store

    asked = [with_store(name, os.environ) for name in given["model"]]
    entries = served_names.named(asked if asked or given["all"] else [None], given["alias"], bars)
    if given["all"]:
        entries, left_out = served_names.with_listed(entries, bars)
        if left_out and not given["quiet"]:
            console.tell(
                f"Left out: {left_out} that would not load. 'ntransformer models' says why."
            )
    served_names.tell_apart(entries)
    return to_serve(entries, recipe, bars, has_default=bool(asked))


def _load(service: "Service", model: "Served", quiet: bool) -> str:
    """A lone model is loaded at the start, and its faults end the command. Gives its context."""
    began = time.monotonic()
    with Bars(quiet) as bars:
        opened = cast("OpenedFile", model.open(bars))
        engine = opened.start()
    source, options, plan = opened.source, opened.options, engine.plan
    service.switch.install(model, engine, time.monotonic() - began)
    if not quiet:
        advice.tell_once(source, options, plan)
    return source.context_of(plan, options)


def _access(given: dict[str, Any]) -> "Access":
    import socket

    from ntransformer.server.guards import Access

    key = given["api_key"]
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise click.UsageError("--api-key must be printable ASCII with no spaces, and not empty.")
    origins = {origin.lower().rstrip("/") for origin in given["allow_origin"]}
    if odd := [each for each in origins if not re.fullmatch(r"\*|[a-z][\w+.-]*://[^/]+", each)]:
        raise click.UsageError(f"--allow-origin {odd[0]!r:.60} is not like http://localhost:3000.")
    hosts = {given["host"], *given["allow_host"]}
    if given["host"] in ("0.0.0.0", "::"):
        hosts |= {socket.gethostname(), f"{socket.gethostname()}.local"}
    names = (re.sub(r"^([^:]*|\[.*\]):\d+$", r"\1", host).strip("[]").lower() for host in hosts)
    return Access(api_key=key, hosts=frozenset(names), origins=frozenset(origins))
