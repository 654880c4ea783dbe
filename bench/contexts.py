"""Prints what long contexts cost, with no -c: speed by depth, and chats that take turns.

    python bench/contexts.py FOLDER [--llama DIR] [--parts 70b,70b-q8,moe,27b,chats]

The files have random weights, and are written to FOLDER as desktop.py does. "Prompt" is the speed
of reading all tokens up to the depth, and "Prefill" that of the last pass alone. The predictions
are what `plan` prints, at the rates known before the first pass. Speeds are in tok/s.
"""

import argparse
import asyncio
import json
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from multiprocessing import get_context
from multiprocessing.managers import BaseManager
from pathlib import Path
from statistics import harmonic_mean
from time import perf_counter

import peer
from desktop import EXPERT_CACHE, synthesized
from serving import CHAT, chance, request, serving

from ntransformer.cache.recurrent import SLACK
from ntransformer.cli.plan import at_depth
from ntransformer.decoding import sequence as decoding
from ntransformer.engine.core import Engine
from ntransformer.engine.loading import Source
from ntransformer.hardware.machine import process_vram
from ntransformer.options.loading import Options
from ntransformer.tools.bench import LEAD_IN, SETTLING_PASSES, WANDERING

TURNS = 3
CHATS, CHAT_TOKENS, TURN_CHARACTERS = 8, 16_384, 32
LETTERS = "etaoinshrdlucmfwyp    "

Settings = Callable[[int], tuple[str, ...]]
"""llama.cpp's for a depth: those that it reads with, and any others that it may decode with."""


def tokens(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(1000, 30_000), k=count)


def reply(engine: Engine, prompt: list[int], new: int) -> tuple[decoding.Sequence, list[float]]:
    """With the seconds until each new token."""
    asked = decoding.Request(prompt=prompt, max_tokens=new, sampling=WANDERING)
    sequence, began = decoding.Sequence(asked, engine.loop.context), perf_counter()
    steps = engine.loop.run([sequence])
    times = [perf_counter() - began for updates in steps if any(u.tokens for u in updates)]
    return sequence, times


class Chat:
    """One conversation, which only grows. Its last token has not been read yet."""

    def __init__(self, model: Path, options: Options) -> None:
        self._engine = Source(model).start(options)
        self._plan, self._text, self._seconds = self._engine.plan, tokens(1), 0.0
        settling = SETTLING_PASSES if self._plan.placement.experts else LEAD_IN
        reply(self._engine, tokens(512, 1), settling)

    def read_to(self, depth: int) -> dict[str, float]:
        # A hybrid may read a few tokens again, and they are to fit in the same pass.
        capacity = self._plan.placement.capacity
        rows = min(depth, capacity.rows - SLACK * bool(capacity.states))
        if depth > rows:
            self._read(depth - rows)
        prefill = self._read(depth)
        return {"rows": rows, "prompt": depth / self._seconds, "prefill": prefill}

    def decode(self, new: int) -> float:
        sequence, times = reply(self._engine, self._text, 1 + LEAD_IN + new)
        self._text = list(sequence.tokens)
        return new / (times[-1] - times[LEAD_IN])

    def facts(self, depth: int) -> dict[str, float]:
        held = {"weights": self._engine.plan.vram_bytes, "vram": process_vram() or 0}
        return at_depth(self._plan, depth) | held

    def close(self) -> None:
        self._engine.close()

    def _read(self, depth: int) -> float:
        """Returns the speed."""
        prompt = self._text + tokens(depth - len(self._text), depth)
        sequence, (seconds,) = reply(self._engine, prompt, 1)
        self._text, self._seconds = list(sequence.tokens), self._seconds + seconds
        return (depth - sequence.stats.cached_tokens) / seconds


class Processes(BaseManager):
    """Each chat has its own, so that two can be loaded at once and each held to its budget."""


Processes.register("Chat", Chat)


@contextmanager
def chat_on(model: Path, options: Options) -> Iterator[Chat]:
    with Processes(ctx=get_context("spawn")) as process, closing(process.Chat(model, options)) as c:
        yield c


def measure(chats: Sequence[Chat], depth: int, new: int) -> list[dict[str, float]]:
    """They decode in turns, since a shared host's RAM changes its speed by the minute."""
    read = [chat.read_to(depth) for chat in chats]
    turns = [[chat.decode(new) for chat in chats] for _ in range(TURNS)]
    return [
        found | {"decode": harmonic_mean(rates)} | chat.facts(depth)
        for chat, found, *rates in zip(chats, read, *turns, strict=True)
    ]


def show(name: str, ours: dict[str, float], theirs: Sequence[float] = ()) -> None:
    speeds = [ours[key] for key in ("prompt", "prefill", "prefill_tok_s", "decode", "decode_tok_s")]
    cells = [name, f"{ours['depth']:,}", *(f"{speed:.5g}" for speed in speeds)]
    cells += [f"{ours['weights'] / 1e9:.1f}", f"{ours['vram'] / 2**30:.2f}" * bool(ours["vram"])]
    cells += [f"{figure:.5g}" for figure in theirs] or [""] * 5
    print(f"| {' | '.join(cells)} |", flush=True)


def usual(given: argparse.Namespace, **more: str) -> Options:
    return Options(threads=given.threads, spec="off", **more)


def dense_70b(given: argparse.Namespace) -> None:
    options = usual(given, vram="23GiB", ram="64GiB")
    with ExitStack() as held:
        model = held.enter_context(synthesized(given.folder, "llama-70b", "q4_k_m"))
        free = held.enter_context(chat_on(model, options))
        for context, depth in ((4096, 512), (33_000, 32_768)):
            with chat_on(model, replace(options, ctx_size=context)) as capped:
                found = measure([free, capped], depth, 6)
            # In a container, NVML's figure is known to be a process's only while it is alone.
            found[0] |= free.facts(depth)
            for name, each in zip(("70B", f"70B, -c {context}"), found, strict=True):
                show(name, each)


def dense_70b_q8(given: argparse.Namespace) -> None:
    options = usual(given, vram="23GiB", ram="64GiB", kv_type="q8_0")
    with synthesized(given.folder, "llama-70b", "q4_k_m") as model, chat_on(model, options) as chat:
        show("70B, Q8_0 KV", *measure([chat], 120_000, 3))


def beside_llama(
    given: argparse.Namespace, name: str, model: Path, vram: str, new: int, settings: Settings
) -> None:
    with chat_on(model, usual(given, vram=vram)) as chat:
        found = [each for depth in given.depths for each in measure([chat], depth, new)]
    for depth, ours in zip(given.depths, found, strict=True):
        theirs: Sequence[float] = ()
        if given.llama:
            flags = [f"-t {given.threads} {each}" for each in settings(depth)]
            try:
                theirs = peer.at_depth(given.llama, model, flags, tokens(depth), ours["rows"], new)
            except RuntimeError as error:
                print(f"llama.cpp failed with {flags}: {error}", file=sys.stderr)
        show(name, ours, theirs)


def moe(given: argparse.Namespace) -> None:
    def settings(depth: int) -> tuple[str, ...]:
        """The cache and the KV fill the budget, so the room for wide batches is a gift."""
        return (f"{EXPERT_CACHE} {7900 - depth * 20 // 1024} -b 8192 -ub 8192",)

    with synthesized(given.folder, "qwen35-35b-a3b", "q8_0") as model:
        beside_llama(given, "35B MoE", model, "11GiB", 256, settings)


def hybrid_27b(given: argparse.Namespace) -> None:
    def settings(depth: int) -> tuple[str, ...]:
        """It decodes best with small batches' buffers and with the CPU's weights repacked."""
        reads, decodes = (max(0, -(-(depth // 16 - mib) // 160)) for mib in (6400, 7300))
        others = [f"-ngl 99 -ncffn {decodes} --no-host"] * (reads > 0)
        return f"-ngl 99 -ncffn {reads} -lm none -b 2048 -ub 2048", *others

    with synthesized(given.folder, "qwen35-27b", "q4_k_m") as model:
        beside_llama(given, "27B", model, "23GiB", 16, settings)


def chats(given: argparse.Namespace) -> None:
    """VRAM holds the weights of an 8B and the KV of two chats."""
    flags = f"--vram 10GiB --ram 24GiB --threads {given.threads} --spec off".split()
    with synthesized(given.folder, "llama-8b", "q4_k_m") as model:
        asyncio.run(take_turns(["-m", str(model), *flags]))


async def take_turns(flags: list[str]) -> None:
    """Each wait is a whole request for one token, with its HTTP, template and tokenizing."""

    def said(characters: int, role: str = "user") -> dict[str, str]:
        return {"role": role, "content": "".join(chance.choices(LETTERS, k=characters))}

    async def ask(messages: list[dict[str, str]]) -> tuple[float, int]:
        data, began = request(CHAT, {"messages": messages, "max_tokens": 1}), perf_counter()
        body = (await server.fetch(data)).partition(b"\r\n\r\n")[2]
        return perf_counter() - began, json.loads(body)["usage"]["prompt_tokens"]

    async with serving(flags) as server:
        sample = CHAT_TOKENS // 2
        short, long = [(await ask([said(n * sample)]))[1] for n in (1, 2)]
        histories = [[said(sample * CHAT_TOKENS // (long - short))] for _ in range(CHATS)]
        for turn in range(TURNS):
            waits, lengths = zip(*[await ask(messages) for messages in histories], strict=True)
            print(f"Turn {turn}, {max(lengths):,} tokens: {min(waits):.3f} to {max(waits):.3f} s.")
            for messages in histories:
                messages += said(TURN_CHARACTERS, "assistant"), said(TURN_CHARACTERS)


PARTS = {"70b": dense_70b, "70b-q8": dense_70b_q8, "moe": moe, "27b": hybrid_27b, "chats": chats}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the models; tmpfs is quickest")
    parser.add_argument("--llama", type=Path, help="folder of llama-server")
    parser.add_argument("--parts", default=",".join(PARTS))
    parser.add_argument("--depths", default="32768,131072", help="for the MoE and the 27B")
    parser.add_argument("--threads", type=int, default=8)
    given = parser.parse_args()
    given.depths = [int(depth) for depth in given.depths.split(",")]
    if unknown := set(given.parts.split(",")) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    ours = "Prompt | Prefill | Predicted | Decode | Predicted | Weights in VRAM, GB | NVML, GiB"
    theirs = "llama.cpp: prompt | Prefill | GiB | Decode | GiB"
    print(f"| Model | Depth | {ours} | {theirs} |\n{'|---' * 14}|")
    for part in given.parts.split(","):
        PARTS[part](given)


if __name__ == "__main__":
    main()
