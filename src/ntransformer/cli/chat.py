"""A conversation, at a terminal or from a pipe with a turn on each line."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from itertools import chain

from ntransformer.cli import console
from ntransformer.cli.reply import Printer
from ntransformer.errors import InputError


def converse(printer: Printer, opening: list[dict[str, str]], first: str | None) -> None:
    """At a terminal, a refused turn or an interrupted reply leaves the chat running."""
    interactive = sys.stdin.isatty()
    if interactive and not printer.quiet:
        console.tell(console.dim("Ctrl-C stops a reply. Type quit, or press Ctrl-D, to leave."))
    history = list(opening)
    for text in chain([first] if first else [], _turns(interactive)):
        turn = {"role": "user", "content": text}
        try:
            printer.reply([*history, turn])
        except InputError as error:
            if not interactive:
                raise
            console.tell(f"Error: {error}")
            continue
        except KeyboardInterrupt:
            if not interactive:
                raise
            console.tell("")
            if not printer.pieces:
                continue
        history += [turn, {"role": "assistant", "content": "".join(printer.pieces)}]


def _turns(interactive: bool) -> Iterator[str]:
    for line in _typed_lines() if interactive else sys.stdin:
        text = console.repair(line).removeprefix("\ufeff").strip()
        if text in ("quit", "exit"):
            return
        if text:
            yield text


def _typed_lines() -> Iterator[str]:
    """Ctrl-C discards a half-typed line, and on an empty one leaves."""
    editor = None
    # `input` writes its prompt to stdout, which must hold nothing but replies when redirected.
    if sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            editor = importlib.import_module("readline")
    while True:
        console.tell("\n" if editor else "\n> ", end="")
        try:
            yield input("> " if editor else "")
        except EOFError:
            console.tell("")
            return
        except KeyboardInterrupt:
            if not (editor and editor.get_line_buffer()):
                raise
