"""The `serve` command: OpenAI's and Anthropic's APIs, and a chat page."""

import gc
import logging
import re
import sys
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

import click

from ntransformer.cli import advice, console, flags, interrupt, prompting, server_log
from ntransformer.cli.bars import Bars

if TYPE_CHECKING:
    from ntransformer.server.guards import Access

log = logging.getLogger(__name__)


@click.command()
@flags.model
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

    Requests that overlap share each pass over the weights.
    """
    from ntransformer.engine.loading import Source
    from ntransformer.options.loading import parse_size
    from ntransformer.server.app import Service
    from ntransformer.server.intake import Limits
    from ntransformer.server.listener import Server, listen

    options, loading = flags.read_options(given), prompting.read_loading(given)
    defaults, access = prompting.read_defaults(given), _access(given)
    limits = Limits(parse_size(given["max_body"], "--max-body"), given["max_queue"])
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(listen(given["host"], given["port"]))
        host, port = listener.getsockname()[:2]
        if access.api_key is None and not host.startswith(("127.", "::1")):
            log.warning("Anyone who can reach this port can use the model. Set --api-key.")
        with Bars(given["quiet"]) as bars:
            source = Source(given["model"], bars)
            cleanup.enter_context(interrupt.ends_the_process())
            if given["parallel"] is None:
                options = source.for_server(options)
            engine = cleanup.enter_context(closing(source.start(options, **loading)))
        if not given["quiet"]:
            advice.tell_once(source, options, engine.plan)
        cleanup.enter_context(server_log.in_background(requests=not given["quiet"]))
        service = Service(engine, defaults, access, limits)
        cleanup.enter_context(closing(service.dispatcher))
        if not given["quiet"]:
            shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
            url = f"http://[{shown}]:{port}" if ":" in shown else f"http://{shown}:{port}"
            console.tell(
                f"Serving {engine.name} at {url} (the API is under /v1). "
                f"Context: {source.context_of(engine.plan, options)}. Ctrl-C stops."
            )
        # Each connection leaves cycles, which start-up's lazy collector would let pile up.
        gc.freeze()
        gc.set_threshold(2000)
        # While one thread parses, each of the others' calls waits this long to get back in.
        sys.setswitchinterval(0.0005)
        Server(service).run([listener])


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
