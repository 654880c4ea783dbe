"""The sandboxed dialect of Jinja that chat templates are written in, as `transformers` sets it."""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from ntransformer.errors import InputError, first_line
from ntransformer.text.sandbox import LimitError, Sandbox, limited


class _Generation(Extension):
    """{% generation %} marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it as an instance attribute

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class OverLimitError(InputError):
    """A rendering took too long or grew too large, so another try would only cost as much."""


class Jinja:
    """A compiled template. `defaults` are variables that every rendering gets."""

    def __init__(self, source: str, defaults: Mapping[str, Any]) -> None:
        environment = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
        self.source = source
        self._template = environment.load(source)
        self._defaults = defaults

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            with limited():
                return self._template.render({**self._defaults, **variables})
        except InputError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise (OverLimitError if isinstance(error, LimitError) else InputError)(
                f"The chat template cannot render these messages: {first_line(error)}. "
                "Change them, or pass another with --chat-template."
            ) from error


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    value = list(value) if isinstance(value, Iterator) else value  # as `map` gives
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: object) -> NoReturn:
    raise InputError(f"The chat template refuses these messages: {message}")


def _format_now(format: str) -> str:
    return datetime.now().strftime(format)
