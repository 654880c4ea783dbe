"""What one client can do to the others, on the real `serve` command.

    python bench/serving.py fairness -m MODEL [FLAG]...
    python bench/serving.py soak -m MODEL [--minutes 10] [--clients 200] [FLAG]...

`fairness` times a short request's first token, and `/health`, alone and beside each heavy request.
`soak` has clients come, stall and leave, and compares what the server holds before and after.
Other flags go to `serve`.
"""

import argparse
import asyncio
import json
import random
import re
import socket
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

TEXT, CHAT, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/messages"
STALL_SECONDS = 45
"""Longer than the server waits for a client."""

chance = random.Random(0)


def request(path: str, body: object = None) -> bytes:
    data = b"" if body is None else json.dumps(body).encode()
    head = f"{'POST' if data else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close"
    return f"{head}\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


def fresh(tokens: int) -> list[int]:
    """A prompt that the server cannot have cached."""
    return [chance.randrange(32, 256) for _ in range(tokens)]


class Server:
    def __init__(self, pid: int, port: int, log: list[str]) -> None:
        self.pid, self.port, self.log = pid, port, log

    @asynccontextmanager
    async def send(self, data: bytes) -> AsyncIterator[asyncio.StreamReader]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, limit=4096)
        try:
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
            writer.write(data)
            yield reader
        finally:
            writer.transport.abort()

    async def fetch(self, data: bytes) -> bytes:
        async with self.send(data) as reader:
            return await reader.read()

    async def metrics(self) -> dict[str, float]:
        text = (await self.fetch(request("/metrics"))).decode()
        pairs = re.findall(r"^(?:ntransformer|process)_(\w+) (\S+)$", text, re.MULTILINE)
        return {name: float(value) for name, value in pairs}

    async def until_idle(self) -> dict[str, float]:
        while (now := await self.metrics())["sequences_running"] + now["sequences_waiting"]:
            await asyncio.sleep(0.1)
        return now

    async def first_token(self) -> None:
        body = {"prompt": fresh(4), "max_tokens": 4, "stream": True, "logprobs": 0}
        async with self.send(request(TEXT, body)) as reader:
            await reader.readuntil(b"data: ")


@asynccontextmanager
async def serving(flags: list[str]) -> AsyncIterator[Server]:
    command = sys.executable, "-m", "ntransformer", "serve", "--port", "0", *flags
    process = await asyncio.create_subprocess_exec(*command, stderr=asyncio.subprocess.PIPE)
    assert process.stderr is not None
    errors, log = process.stderr, list[str]()

    async def keep_log() -> None:
        async for line in errors:
            log.append(line.decode().rstrip())

    while not (found := re.search(rb"http://[\d.]+:(\d+)", line := await errors.readline())):
        if not line:
            sys.exit("The server did not start.")
        print(line.decode(), end="", file=sys.stderr)
    keeper = asyncio.create_task(keep_log())
    try:
        yield Server(process.pid, int(found[1]), log)
    finally:
        process.terminate()
        await process.wait()
        await keeper


async def timed(work: Awaitable[object]) -> float:
    began = time.perf_counter()
    await work
    return time.perf_counter() - began


def heavy_requests(context: int) -> dict[str, bytes]:
    endless = {"ignore_eos": True, "max_tokens": 250, "prompt": fresh(16)}
    schema = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(12)}}
    agent = {
        "tools": [{"name": f"tool{n}", "input_schema": schema} for n in range(300)],
        "messages": [{"role": "user", "content": "Read this file. " * 125_000}],
    }
    return {
        "64 choices": request(TEXT, endless | {"n": 64}),
        "the whole context": request(TEXT, {"prompt": fresh(context - 2), "max_tokens": 1}),
        "128 choices, 20 scores": request(
            TEXT, endless | {"n": 128, "echo": True, "logprobs": 20, "max_tokens": 64}
        ),
        "counting 2 MB, 300 tools": request(f"{MESSAGES}/count_tokens", agent),
        "8 MB, refused": request(TEXT, {"prompt": "Read this file. " * 500_000}),
    }


async def beside(server: Server, heavy: bytes, alone: float) -> str:
    """Steps differ widely in length, so each is timed, by watching the count of passes."""
    work = asyncio.create_task(server.fetch(heavy))
    firsts: list[float] = []
    healths, steps = [], []

    async def watch() -> None:
        passes, began = 0.0, time.perf_counter()
        while not (firsts and work.done()):
            healths.append(await timed(server.fetch(request("/health"))))
            seen, now = await server.metrics(), time.perf_counter()
            if passes and seen["passes_total"] > passes:
                steps.append((now - began) / (seen["passes_total"] - passes))
            is_idle = not seen["sequences_running"] + seen["sequences_waiting"]
            if is_idle or seen["passes_total"] > passes:
                passes, began = seen["passes_total"], now
            await asyncio.sleep(0.02)

    watcher = asyncio.create_task(watch())
    while not (firsts and work.done()):
        await asyncio.sleep(chance.uniform(0, 3 * alone))
        firsts.append(await timed(server.first_token()))
        await asyncio.wait([work], timeout=10 * alone)
    await watcher
    await server.until_idle()
    step = max(steps, default=0)
    times = median(firsts), max(firsts), step, 3 * alone + 2 * step, max(healths)
    cells = (f"{1000 * each:,.0f}" for each in times)
    return " | ".join([work.result()[9:12].decode(), str(len(firsts)), *cells])


async def fairness(server: Server) -> None:
    models = (await server.fetch(request("/v1/models"))).partition(b"\r\n\r\n")[2]
    context = json.loads(models)["data"][0]["max_model_len"]
    await server.fetch(
        request(CHAT, {"messages": [{"role": "user", "content": "Hi"}], "n_predict": 1})
    )
    times = []
    for _ in range(9):
        times.append(await timed(server.first_token()))
        await server.until_idle()
    print(f"Context {context:,}. Alone, the first token takes {1000 * median(times):.0f} ms.\n")
    print("| Beside | Status | Tries | Median, ms | Worst | Longest step | Bound | /health |")
    print("|---" * 8 + "|")
    for name, heavy in heavy_requests(context).items():
        print(f"| {name} | {await beside(server, heavy, median(times))} |", flush=True)


async def misbehave(server: Server) -> str:
    """One visit, of a kind that it returns."""
    kind = chance.choice(
        ["stays", "leaves at once", "leaves midway", "never reads", "never ends", "says nothing"]
    )
    turns = [{"role": "user", "content": bytes(c % 95 + 32 for c in fresh(40)).decode()}]
    path, body = chance.choice(
        [
            (TEXT, {"prompt": fresh(chance.choice([4, 200])), "n": 2, "logprobs": 5}),
            (CHAT, {"messages": turns, "grammar": "root ::= [a-z ]+"}),
            ("/v1/responses", {"input": turns}),
            (MESSAGES, {"messages": turns}),
        ]
    )
    stream = kind != "stays" or chance.random() < 0.5
    more: dict[str, Any] = {"ignore_eos": True, "stream": stream}
    data = request(path, body | more | {"max_tokens": 8 if kind == "stays" else 600})
    data = {"never ends": data[: chance.randrange(1, len(data))], "says nothing": b""}.get(
        kind, data
    )
    async with server.send(data) as reader:
        if kind == "stays":
            return f"{kind}: {(await reader.read())[9:12].decode()}"
        if kind == "leaves midway":
            await reader.read(1000)
        if kind != "leaves at once":
            await asyncio.sleep(chance.uniform(0, 2 if kind == "leaves midway" else STALL_SECONDS))
    return kind


async def soak(server: Server, minutes: float, clients: int) -> None:
    visits: Counter[str] = Counter()

    async def client(until: float) -> None:
        while time.monotonic() < until:
            with suppress(ConnectionError):
                visits[await misbehave(server)] += 1

    print("| After visits | Pages | Threads | Open files | MiB |\n" + "|---" * 5 + "|")
    for part in range(6):
        if part:
            until = time.monotonic() + 60 * minutes / 5
            await asyncio.gather(*(client(until) for _ in range(clients)))
        await asyncio.sleep(1)
        held = await server.until_idle()
        threads = len(list(Path(f"/proc/{server.pid}/task").iterdir()))
        figures = visits.total(), held["kv_pages_used"], threads, held["open_fds"]
        cells = " | ".join(f"{each:,.0f}" for each in figures)
        print(f"| {cells} | {held['resident_memory_bytes'] / 2**20:.1f} |", flush=True)
    print("", *(f"{count:6} {kind}" for kind, count in sorted(visits.items())), sep="\n")
    print(*(line for line in server.log if not line.startswith("POST ")), sep="\n")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("test", choices=["fairness", "soak"])
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=200)
    given, flags = parser.parse_known_args()
    async with serving(flags) as server:
        if given.test == "soak":
            await soak(server, given.minutes, given.clients)
        else:
            await fairness(server)


if __name__ == "__main__":
    asyncio.run(main())
