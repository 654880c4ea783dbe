"""The server's log, which never makes it wait: nobody may be reading stderr."""

import logging
import os
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_MOST_WAITING = 1000
_FLUSH_SECONDS = 0.25


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: queue.Queue[str | None] = queue.Queue(_MOST_WAITING)
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        line = ("Warning: " if record.levelno >= logging.WARNING else "") + self.format(record)
        if self._dropped:
            line = f"Warning: stderr was not read, so {self._dropped:,} lines are missing.\n{line}"
        try:
            self.lines.put_nowait(line)
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def write_all(self) -> None:
        """Not through `sys.stderr`, whose lock Python needs in order to exit."""
        while (line := self.lines.get()) is not None:
            data = f"{line}\n".encode(errors="backslashreplace")
            with suppress(OSError):
                while data:
                    data = data[os.write(2, data) :]


@contextmanager
def in_background(*, requests: bool) -> Iterator[None]:
    """Takes over our log, uvicorn's and asyncio's."""
    handler, ours, root = _Handler(), logging.getLogger("ntransformer"), logging.getLogger()
    writer = threading.Thread(target=handler.write_all, name="log", daemon=True)
    writer.start()
    level = logging.INFO if requests else logging.WARNING
    logging.getLogger("ntransformer.server").setLevel(level)
    before, ours.handlers = ours.handlers, []
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
        ours.handlers = before
        with suppress(queue.Full):
            handler.lines.put_nowait(None)
        writer.join(_FLUSH_SECONDS)
