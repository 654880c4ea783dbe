"""Generations for `async` callers. One thread takes the steps for all of them."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator

from ntransformer.engine.core import Engine
from ntransformer.engine.dispatch import Dispatcher, StoppedError
from ntransformer.engine.generation import Delta, Generation
from ntransformer.errors import closed_model


class Background:
    """Any number of event loops may share it. Making it waits for the step under way."""

    def __init__(self, engine: Engine) -> None:
        self._dispatcher = Dispatcher(engine)
        # The thread holds the engine, so a model that is dropped unclosed would never be freed.
        weakref.finalize(self, _abandon, self._dispatcher, os.getpid())

    async def deltas(self, generation: Generation) -> AsyncGenerator[Delta, None]:
        """The work runs ahead of the reader, until it is done or this is closed or cancelled."""
        loop = asyncio.get_running_loop()
        news: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        process = os.getpid()

        def listen(item: Delta | Exception) -> None:
            try:
                loop.call_soon_threadsafe(news.put_nowait, item)
            except RuntimeError:  # the event loop has been closed
                self._dispatcher.cancel([generation])

        try:
            self._dispatcher.submit([generation], listen)
            while not isinstance(item := await news.get(), Exception):
                yield item
                if item.finish_reason:
                    return
            raise item
        except StoppedError:
            raise closed_model() from None
        finally:
            if os.getpid() == process:
                self._dispatcher.cancel([generation])

    def close(self) -> None:
        self._dispatcher.close()


def _abandon(dispatcher: Dispatcher, process: int) -> None:
    """At exit the last step must end before its memory goes. Elsewhere waiting is not safe: the
    collector may run on a thread that the step waits for."""
    if os.getpid() != process:
        return
    if threading.current_thread() is threading.main_thread():
        dispatcher.close()
    else:
        dispatcher.stop()
