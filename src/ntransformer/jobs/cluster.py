"""Answers rows on a Ray cluster, with an engine for each GPU, or for each node if there are none.

Only the driver reads the input and writes the output, so a row that runs twice is written once.
"""

import asyncio
import importlib
import logging
import os
import re
import secrets
import socket
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any
from unittest.mock import patch

from ntransformer.engine.dispatch import Dispatcher
from ntransformer.engine.generation import Delta
from ntransformer.engine.loading import Source
from ntransformer.errors import Error, InputError, first_line
from ntransformer.jobs.rows import Record, Row, Task
from ntransformer.jobs.setup import Setup
from ntransformer.planning.batching import Workload
from ntransformer.protocol.request_parser import RequestParser

log = logging.getLogger(__name__)

RESTARTS = 2
"""Of an engine whose process dies on a node that lives."""

_STORE_BYTES = 256 << 20
"""Only rows pass through Ray's store, which would otherwise claim 30% of the RAM."""

_CONNECT_SECONDS = 10
_GATHER_SECONDS = 0.1
_RAM_SHARE = 80
"""Percent of a node's RAM, for its engines to divide."""


class Worker:
    """The actor. Its calls overlap, so that all the rows it has been sent share its passes."""

    def __init__(self, setup: Setup, workload: Workload) -> None:
        self._error: Error | None = None
        try:
            engine = setup.start(Source(setup.model), workload)
        except Error as error:  # Ray would bury the message in a traceback
            self._error = error
            return
        self._parser = RequestParser.of(engine, setup.defaults)
        self._dispatcher = Dispatcher(engine)
        self._room = engine.loop.capacity.sequences

    async def room(self) -> int | Exception:
        return self._error or self._room

    async def answer(self, row: Row) -> Record | Exception:
        if self._error is not None:
            return self._error
        task = Task(row, self._parser)
        if task.record is not None:
            return task.record
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Delta | Exception] = asyncio.Queue()

        def listen(event: Delta | Exception) -> None:
            loop.call_soon_threadsafe(events.put_nowait, event)

        self._dispatcher.submit(task.generations, listen)
        try:
            while not isinstance(event := await events.get(), Exception):
                if record := task.absorb(event):
                    return record
            return event
        except Error as error:
            return error
        finally:
            self._dispatcher.cancel(task.generations)


@dataclass(slots=True, eq=False)
class _Replica:
    actor: Any
    node: str
    room: int = 0
    """For more rows."""
    lost: bool = False


def import_ray(local: bool) -> ModuleType:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if local:
        # Despite its name, this is what keeps a cluster on loopback, on any system.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # Ray would otherwise leave a token in the user's home folder.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    try:
        return importlib.import_module("ray")
    except ImportError:
        raise InputError(
            '--ray needs Ray. In the project\'s folder, run: pip install ".[ray]"'
        ) from None


@contextmanager
def without_dashboard() -> Iterator[None]:
    """For starting a head node. Even with the dashboard and usage reports off, Ray starts the
    dashboard's process, which asks the clouds' metadata addresses where it is."""
    with patch("ray._private.node.Node.start_api_server"):
        yield


def answer(
    address: str, setup: Setup, workload: Workload, rows: Iterable[Row]
) -> Generator[list[Record], None, None]:
    """Yields records as they come. A lost engine's rows go to the others."""
    ray = import_ray(local=address == "local")
    settings: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == "local":
        settings |= {"include_dashboard": False, "object_store_memory": _STORE_BYTES}
    try:
        if place := re.fullmatch(r"\[?([\w.:-]+?)\]?:(\d+)", address):
            # Ray would keep trying for minutes.
            socket.create_connection((place[1], int(place[2])), _CONNECT_SECONDS).close()
        with without_dashboard():
            ray.init(address, **settings)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise InputError(
            f"Cannot use Ray at {address}: {first_line(error)}. "
            "Give --ray the head node's HOST:PORT, or local."
        ) from None
    try:
        yield from _distribute(ray, _hire(ray, setup, workload), iter(rows))
    finally:
        ray.shutdown()


def _hire(ray: ModuleType, setup: Setup, workload: Workload) -> list[_Replica]:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    with_gpus = [node for node in nodes if node["Resources"].get("GPU", 0) >= 1]
    gpus = bool(with_gpus) and setup.options.device != "cpu"
    places = [
        node
        for node in (with_gpus if gpus else nodes)
        for _ in range(int(node["Resources"]["GPU"]) if gpus else 1)
    ]
    if not places:
        raise InputError("The Ray cluster has no node with a CPU. Start a worker node.")
    on_host = Counter(node["NodeManagerHostname"] for node in places)
    share = replace(workload, sequences=-(-workload.sequences // len(places)))
    replicas = []
    for node in places:
        options = setup.options
        if (engines := on_host[node["NodeManagerHostname"]]) > 1:
            threads = max(1, int(node["Resources"]["CPU"]) // engines)
            ram = f"{_RAM_SHARE / engines:.2f}%" if options.ram is None else options.ram
            options = replace(options, threads=options.threads or threads, ram=ram)
        if gpus:
            options = replace(options, device=options.device.partition(":")[0])
        actor = ray.remote(Worker).options(
            num_cpus=0,
            num_gpus=int(gpus),
            max_restarts=RESTARTS,
            max_task_retries=-1,
            max_concurrency=8192,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        )
        replicas.append(
            _Replica(
                actor.remote(replace(setup, options=options), share), node["NodeManagerAddress"]
            )
        )
    return replicas


def _distribute(
    ray: ModuleType, replicas: list[_Replica], rows: Iterator[Row]
) -> Generator[list[Record], None, None]:
    calls: dict[Any, tuple[_Replica, Row | None]] = {
        s.actor.room.remote(): (s, None) for s in replicas
    }
    returned: deque[Row] = deque()
    while True:
        while roomy := [replica for replica in replicas if replica.room and not replica.lost]:
            row = returned.popleft() if returned else next(rows, None)
            if row is None:
                break
            replica = max(roomy, key=lambda each: each.room)
            calls[replica.actor.answer.remote(row)] = (replica, row)
            replica.room -= 1
        if roomy and not any(row for replica, row in calls.values()):
            return
        records, last_error = [], None
        ready, _ = ray.wait(list(calls), num_returns=len(calls), timeout=_GATHER_SECONDS)
        for call in ready:
            replica, row = calls.pop(call)
            try:
                outcome = ray.get(call)
            except ray.exceptions.RayError as error:
                outcome = error
            if isinstance(outcome, Exception):
                returned.extend([row] if row else [])
                if not replica.lost:
                    last_error = _dismiss(ray, replica, outcome, replicas)
            elif row is None:
                # Twice what it runs, so that no pass waits for the driver.
                replica.room = 2 * outcome
            else:
                records.append(outcome)
                replica.room += 1
        yield records
        if last_error is not None:
            raise last_error


def _dismiss(
    ray: ModuleType, replica: _Replica, error: Exception, replicas: list[_Replica]
) -> Error | None:
    """Returns the job's error if that was the last engine."""
    replica.lost = True
    ray.kill(replica.actor)
    message = f"Lost the engine on {replica.node}: {first_line(error)}."
    if any(not each.lost for each in replicas):
        log.warning("%s Its rows go to the others.", message)
        return None
    return Error(f"{message}\nNone is left. Mend that, then run the same command to resume.")
