"""Standard streams: results on stdout, everything else on stderr."""

import io
import json
import logging
import os
import re
import sys

from ntransformer.errors import StorageError


def prepare_streams() -> None:
    """Makes the streams survive any locale, and exist even if the shell closed them."""
    for name, errors in ("stdin", "surrogateescape"), ("stdout", "replace"), ("stderr", "replace"):
        stream = getattr(sys, name)
        if stream is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)


def repair(text: str) -> str:
    """Reads as UTF-8 whatever bytes of an argument or of stdin the locale could not decode."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def write(text: str) -> None:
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


def tell(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def harmless(text: str) -> str:
    """With the characters that could steer a terminal spelt out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def dim(text: str) -> str:
    """For text on stderr that stands next to the model's."""
    return f"\x1b[2m{text}\x1b[0m" if is_live() and not os.environ.get("NO_COLOR") else text


def is_live() -> bool:
    """Whether stderr is a terminal that can redraw a line."""
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def size(nbytes: float) -> str:
    return f"{nbytes / 2**30:,.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"


def rate(value: float) -> str:
    """Three significant digits or more, and never an exponent or a separator."""
    return f"{value:.{1 if value >= 10 else 2 if value >= 1 or not value else 3}f}"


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
