"""Makes Ctrl-C quick even while the main thread is in native code, where Python cannot see it."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ntransformer.cli import console

STATUS = 130
"""What a shell reports for a program that SIGINT has ended."""

GRACE_SECONDS = 0.5


@contextmanager
def ends_the_process() -> Iterator[None]:
    """For work that leaves nothing behind: one pass of a large model can take a minute."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    previous = signal.set_wakeup_fd(writing)
    threading.Thread(target=_watch, args=(reading,), name="interrupt", daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        os.close(writing)


def _watch(reading: int) -> None:
    while number := os.read(reading, 1):
        if number[0] == signal.SIGINT:
            time.sleep(GRACE_SECONDS)
            if console.is_live():
                # A progress bar may have hidden the cursor.
                os.write(2, b"\x1b[?25h\n")
            os._exit(STATUS)
    os.close(reading)
