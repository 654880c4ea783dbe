"""Slow work, kept off the event loop."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ntransformer.protocol.bodies import dump_json

T = TypeVar("T")

_SLICE, _DEEPEST = 256, 5


class Workers:
    """So many jobs at once, each in a thread that ends with it, and so keeps nothing of it."""

    def __init__(self, name: str, most: int) -> None:
        self._name, self._room = name, asyncio.Semaphore(most)

    async def run(self, job: Callable[[], T]) -> T:
        async with self._room:
            thread = ThreadPoolExecutor(1, self._name)
            result = thread.submit(job)
            thread.shutdown(wait=False)
            return await asyncio.wrap_future(result)


def json_pieces(value: object, depth: int = 0) -> Iterator[bytes]:
    """`dump_json` in many calls, since no other thread of Python runs during one.

    An answer is large only through its choices and its long lists of scores.
    """
    if isinstance(value, list) and len(value) > _SLICE:
        for start in range(0, len(value), _SLICE):
            yield (b", " if start else b"[") + dump_json(value[start : start + _SLICE])[1:-1]
        yield b"]"
    elif depth < _DEEPEST and isinstance(value, list) and _any_nested(value):
        for index, item in enumerate(value):
            yield b", " if index else b"["
            yield from json_pieces(item, depth + 1)
        yield b"]"
    elif depth <= _DEEPEST and isinstance(value, dict) and _any_nested([*value.values()]):
        for index, (key, item) in enumerate(value.items()):
            yield (b", " if index else b"{") + dump_json(key) + b": "
            yield from json_pieces(item, depth + 1)
        yield b"}"
    else:
        yield dump_json(value)


def _any_nested(items: list[object]) -> bool:
    return any(isinstance(item, list | dict) for item in items)
