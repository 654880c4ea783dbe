"""Answers rows with an engine in this process."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from ntransformer.engine.core import Engine
from ntransformer.engine.generation import Generation
from ntransformer.jobs.rows import Record, Row, Task
from ntransformer.protocol.request_parser import RequestParser

_MOST_HELD = 1024
"""Records of bad rows, which take no step and so would pile up without one."""


def answer(
    engine: Engine, defaults: Mapping[str, Any], rows: Iterable[Row]
) -> Generator[list[Record], None, None]:
    """Yields the records that each step completes. Rows are read only as there is room."""
    parser, unread = RequestParser.of(engine, defaults), iter(rows)
    tasks: dict[Generation, Task] = {}
    finished: list[Record] = []
    paused = True

    def generations() -> Iterator[Generation]:
        nonlocal paused
        for row in unread:
            task = Task(row, parser)
            for generation in task.generations:
                if task.record is None:
                    tasks[generation] = task
                    yield generation
            if not task.generations and task.record is not None:
                finished.append(task.record)
                if paused := len(finished) >= _MOST_HELD:
                    return

    while paused:
        paused = False
        with closing(engine.run(generations())) as steps:
            for deltas in steps:
                finished += filter(None, (tasks[d.generation].absorb(d) for d in deltas))
                for generation in [each for each in tasks if each.sequence.cancelled]:
                    del tasks[generation]
                yield finished.copy()
                finished.clear()
        yield finished.copy()
        finished.clear()
