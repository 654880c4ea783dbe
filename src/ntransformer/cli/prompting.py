"""The flags that `serve`, `batch` and plain generation share, for prompts and for sampling."""

from typing import Any

import click

from ntransformer.cli import console, flags

sampler = flags.together(
    click.option(
        "-t",
        "--temperature",
        type=float,
        metavar="X",
        help="Default: the file's, or 0.7. 0 is greedy. For threads, see --threads.",
    ),
    click.option("--top-k", type=int, metavar="N", help="Default: the file's, or 40. 0 is off."),
    click.option("--top-p", type=float, metavar="X", help="Default: the file's, or 0.9. 1 is off."),
    click.option(
        "--min-p", type=float, metavar="X", help="Default: the file's, or 0, which is off."
    ),
)
loading = flags.together(
    click.option(
        "--chat-template",
        metavar="TEMPLATE",
        help="A Jinja file, Jinja text, or a name such as chatml. Default: the model's own.",
    ),
    flags.tokenizer_pre,
    click.option(
        "--prompt-cache",
        metavar="FOLDER",
        help="Where saved prompts are kept. One that begins as they do is not computed again.",
    ),
)
defaults = flags.together(
    click.option(
        "-n",
        "--n-tokens",
        "max_tokens",
        type=int,
        metavar="N",
        help="New tokens, if a request gives no limit. Default: 256, or until a chat's turn ends.",
    ),
    sampler,
    click.option(
        "--repeat-penalty", type=float, metavar="X", help="Default: the file's, or 1, which is off."
    ),
    click.option("--seed", type=int, metavar="N", help="For requests that give none."),
)
"""Settings for the requests that leave them out."""


def read_loading(given: dict[str, Any]) -> dict[str, Any]:
    """Keywords for `Source.start`."""
    return {
        "chat_template": _read_template(given["chat_template"]),
        "tokenizer_pre": given["tokenizer_pre"],
        "prompt_cache": given["prompt_cache"],
    }


def read_defaults(given: dict[str, Any]) -> dict[str, Any]:
    from ntransformer.engine.generation import Settings, read_sampling

    chosen: Any = {
        key: given[key] for key in Settings.__annotations__ if given.get(key) is not None
    }
    read_sampling(chosen)
    if chosen.get("max_tokens", 0) < 0:
        raise click.UsageError("-n must be 0 or more.")
    return dict(chosen)


def _read_template(value: str | None) -> str | None:
    """Read here, since the workers of a cluster may not have the file."""
    from ntransformer.text.files import given_template

    return value and console.repair(given_template(value))
