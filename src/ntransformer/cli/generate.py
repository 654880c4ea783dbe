"""The default command: completes a prompt, or chats."""

import json
import logging
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, cast

import click

from ntransformer import __version__
from ntransformer.cli import advice, console, flags, interrupt, prompting
from ntransformer.cli.bars import Bars
from ntransformer.cli.chat import converse
from ntransformer.cli.reply import Printer
from ntransformer.errors import InputError, first_line

if TYPE_CHECKING:
    from ntransformer.engine.keywords import Keywords
    from ntransformer.engine.prompts import Prompter

log = logging.getLogger(__name__)

BENCHMARK_PROMPT = "The meaning of life is"
_FOR_CHATS = ("system", "chat_template", "reasoning", "reasoning_budget")


def _refuse_delta(_context: click.Context, _flag: click.Parameter, value: str | None) -> None:
    if value is not None:
        raise InputError(
            "--delta-model is not supported: its authors measured 50-93% weight error. "
            "Pass the whole model with -m; what does not fit is streamed."
        )


@click.command()
@flags.model
@click.option("-p", "--prompt", metavar="TEXT", help="Text to continue. With none, chat.")
@click.option("-f", "--file", metavar="FILE", help="Read the prompt from a file.")
@click.option(
    "-n",
    "--n-tokens",
    "max_tokens",
    type=int,
    metavar="N",
    help="New tokens at most. Default: 256, or in a chat until the turn ends.",
)
@prompting.sampler
@click.option(
    "--repeat-penalty",
    type=float,
    metavar="X",
    help="Over the last 64 tokens. Default: the file's, or 1, which is off.",
)
@click.option("--seed", type=int, metavar="N", help="Default 42.")
@click.option("--stop", multiple=True, metavar="TEXT", help="End before this text. Repeatable.")
@click.option("--ignore-eos", is_flag=True, help="Go on past end tokens.")
@click.option("--json-schema", metavar="FILE", help="A JSON Schema to obey: a file, or its text.")
@click.option("--grammar", metavar="FILE", help="A GBNF grammar to obey: a file, or its text.")
@click.option("--chat", is_flag=True, help="Chat, with -p or -f as the first turn.")
@click.option("--system", metavar="TEXT", help="The chat's system prompt.")
@click.option(
    "--reasoning",
    metavar="MODE",
    help="on, off, or an effort such as low or high. Default auto: as the template has it.",
)
@click.option("--reasoning-budget", type=int, metavar="N", help="End a thought after N tokens.")
@prompting.loading
@click.option("--save-prompt", is_flag=True, help="Keep the prompt's KV in --prompt-cache.")
@flags.machine(flags.CONTEXT_HELP)
@click.option("--benchmark", is_flag=True, help="One greedy run of exactly -n tokens.")
@flags.as_json
@flags.verbosity
@click.option("--delta-model", hidden=True, expose_value=False, callback=_refuse_delta)
@click.version_option(__version__, "--version", message="ntransformer %(version)s")
def generate(**given: Any) -> None:
    """Run a language model, even one that is larger than your GPU.

    \b
      ntransformer -m model.gguf -p "Hello" -n 128
      ntransformer -m model.gguf --chat
    """
    from ntransformer.engine.generation import read_sampling
    from ntransformer.engine.keywords import begin
    from ntransformer.engine.loading import Source

    options, settings = flags.read_options(given), _settings(given)
    read_sampling(settings)
    prompt = flags.read_prompt(given["prompt"], given["file"], trim=True)
    chat = given["chat"] or (prompt is None and not given["benchmark"])
    if given["benchmark"] and chat:
        raise click.UsageError("--benchmark times one completion, so it cannot go with --chat.")
    if given["save_prompt"] and given["prompt_cache"] is None:
        raise click.UsageError("--save-prompt needs a folder. Give one with --prompt-cache.")
    if not chat and (misplaced := [flag for flag in _FOR_CHATS if given[flag] is not None]):
        raise click.UsageError(
            f"--{misplaced[0].replace('_', '-')} applies only to a chat. Add --chat."
        )
    if given["file"] is not None:
        _warn_of_the_unseen(given["file"], prompt or "", chat)
    text = BENCHMARK_PROMPT if prompt is None else prompt
    system = given["system"]
    opening = [] if system is None else [{"role": "system", "content": console.repair(system)}]

    def check(prompter: "Prompter", context: int) -> None:
        turn = [*opening, {"role": "user", "content": prompt or ""}]
        begin(prompter, context, turn if chat else text, settings)

    loading = prompting.read_loading(given)
    with Bars(given["quiet"]) as bars, ExitStack() as cleanup:
        source = Source(given["model"], bars)
        if not (chat and sys.stdin.isatty()):
            cleanup.enter_context(interrupt.ends_the_process())
        model = cleanup.enter_context(source.load(options, check=check, **loading))
        wanted = options.context(source.spec.context)
        quiet = given["quiet"] and not given["benchmark"]
        if not given["quiet"]:
            # A script that reads stderr hears of it only if it is less than was to be expected.
            if sys.stderr.isatty() or model.plan.placement.capacity.context < wanted:
                console.tell(f"Context: {source.context_of(model.plan, options)}.", dim=True)
            advice.tell_once(source, options, model.plan)
        printer = Printer(model, settings, bars, as_json=given["as_json"], quiet=quiet)
        if chat:
            converse(printer, opening, prompt)
        else:
            printer.reply(text, echo=given["prompt"] is not None)


def _warn_of_the_unseen(file: str, prompt: str, chat: bool) -> None:
    """What an editor does not show. The text may be meant so, and is not changed."""
    from ntransformer.text.files import look_alikes

    if not prompt:
        log.warning("%s holds no text, so the prompt is empty.", file)
    elif prompt[-1].isspace() and not chat:
        log.warning("%s ends in a space, which is kept. Models continue better without one.", file)
    if found := look_alikes(prompt):
        log.warning("%s has %s.", file, found)


def _settings(given: dict[str, Any]) -> "Keywords":
    from ntransformer.engine.keywords import Keywords
    from ntransformer.text.files import read_text

    settings = {key: given[key] for key in Keywords.__annotations__ if given.get(key) is not None}
    if (schema := given["json_schema"]) is not None:
        settings["json_schema"] = _schema(schema)
    if (grammar := given["grammar"]) is not None:
        settings["grammar"] = console.repair(grammar) if "::=" in grammar else read_text(grammar)
    if (mode := given["reasoning"]) is not None:
        settings["reasoning"] = _reasoning(mode)
    settings["stop"] = [console.repair(stop) for stop in given["stop"]]
    if given["benchmark"]:
        settings |= {"temperature": 0, "ignore_eos": True}
    return cast("Keywords", settings)


def _schema(given: str) -> dict[str, Any]:
    from ntransformer.text.files import read_text

    text = console.repair(given) if given.lstrip().startswith("{") else read_text(given)
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--json-schema is not JSON: {first_line(error)}. Correct it.") from None
    if not isinstance(schema, dict):
        raise InputError('--json-schema must be an object, such as {"type": "array"}.')
    return schema


def _reasoning(mode: str) -> bool | str | None:
    from ntransformer.text.thinking import EFFORTS

    modes = {"auto": None, "on": True, "off": False, "none": False} | {e: e for e in EFFORTS}
    if mode not in modes:
        raise InputError(f"--reasoning {mode!r:.40} is unknown. Use one of: {', '.join(modes)}.")
    return modes[mode]
