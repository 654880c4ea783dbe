"""A conversation, at a terminal or from a pipe with a turn on each line."""

import sys
from collections.abc import Iterator
from itertools import chain

from ntransformer.cli import console
from ntransformer.cli.reply import Printer
from ntransformer.errors import InputError

LEAVE = ("quit", "exit", "/quit", "/exit", "/bye")
HELP = (
    "Enter sends, and Alt-Enter breaks the line. Ctrl-C stops a reply.\n"
    "/reset forgets the chat. Type quit, or press Ctrl-D, to leave."
)


def converse(printer: Printer, opening: list[dict[str, str]], first: str | None) -> None:
    """At a terminal, a refused turn or an interrupted reply leaves the chat running."""
    interactive = sys.stdin.isatty()
    if interactive and not printer.quiet:
        console.tell(HELP, dim=True)
    history = list(opening)
    for text in chain([first] if first else [], _turns(interactive)):
        if text == "/reset":
            history = list(opening)
            if not printer.quiet:
                console.tell("The chat starts afresh.", dim=True)
            continue
        if text in ("/help", "/?") and interactive:
            console.tell(HELP)
            continue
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
        if text in LEAVE:
            return
        if text:
            yield text


def _typed_lines() -> Iterator[str]:
    """Ctrl-C discards a half-typed line, and on an empty one leaves."""
    editor = None
    if console.is_live():
        from ntransformer.cli.editor import make_editor

        editor = make_editor()
    while True:
        console.tell("\n" if editor else "\n> ", end="")
        try:
            yield editor.prompt() if editor else input()
        except EOFError:
            if not editor:
                console.tell("")
            return
