"""Standard streams: results on stdout, everything else on stderr.

Any text may hold a model's or a file's. So a terminal gets its control characters spelt out, while
a pipe gets it as it is.
"""

import io
import json
import logging
import os
import re
import sys

import click

from ntransformer.errors import StorageError

_STDOUT, _STDERR = 1, 2
_COLOUR = re.compile(r"(\x1b\[(?:[012]|[34][0-7])m)")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def prepare_streams() -> None:
    """Makes the streams survive any locale, and exist even if the shell closed them."""
    for name, errors in ("stdin", "surrogateescape"), ("stdout", "replace"), ("stderr", "replace"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115
        elif isinstance(stream, io.TextIOWrapper):
            # A cron job's locale is ASCII, but its pipes and files should lose nothing.
            widen = stream.encoding == "ascii" and not stream.isatty()
            stream.reconfigure(encoding="utf-8" if widen else None, errors=errors)
    logging.setLogRecordFactory(_Record)


def repair(text: str) -> str:
    """Reads as UTF-8 whatever bytes of an argument or of stdin the locale could not decode."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def write(text: str) -> None:
    _write(_for(_STDOUT, text))


def write_styled(text: str) -> None:
    """Keeps colours, whoever wrote them, so names in the text are best made `harmless` first."""
    parts = _COLOUR.split(text)
    if os.isatty(_STDOUT) and not os.environ.get("NO_COLOR"):
        parts[::2] = map(harmless, parts[::2])
        _write("".join(parts))
    else:
        write("".join(parts[::2]))


def _write(text: str) -> None:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        # Python flushes again as it exits, and would complain about what is still buffered.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise
        raise StorageError(f"Cannot write to standard output: {error.strerror}.") from None


def write_json(value: object) -> None:
    write(json.dumps(value) + "\n")


def tell(text: str, end: str = "\n", *, dim: bool = False) -> None:
    """`dim` is for text that stands next to the model's."""
    text = _for(_STDERR, text)
    if dim and is_live() and not os.environ.get("NO_COLOR"):
        text = click.style(text, dim=True)
    print(text, end=end, file=sys.stderr, flush=True)


def harmless(text: str) -> str:
    """With the characters that could steer a terminal spelt out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def _for(descriptor: int, text: str) -> str:
    """Not by the stream, which a progress bar replaces while it is drawn."""
    return harmless(text) if os.isatty(descriptor) else text


def is_live() -> bool:
    """Whether stderr is a terminal that can redraw a line."""
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def size(nbytes: float) -> str:
    return f"{nbytes / 2**30:,.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"


def rate(value: float) -> str:
    """Three significant digits or more, and never an exponent or a separator."""
    return f"{value:.{1 if value >= 10 else 2 if value >= 1 or not value else 3}f}"


class _Record(logging.LogRecord):
    """Every logger's, since libraries and the server have handlers of their own."""

    def getMessage(self) -> str:
        return _for(_STDERR, super().getMessage())


class _Handler(logging.Handler):
    """Skips a repeat of the last message, such as a long chat gives at every turn."""

    _last = ""

    def emit(self, record: logging.LogRecord) -> None:
        message = ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
        if message != self._last:
            tell(message)
        self._last = message


def show_log(verbose: bool) -> None:
    logger = logging.getLogger("ntransformer")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.DEBUG if verbose else logging.WARNING)
