"""Prints what long contexts cost, with no -c: speed by depth, and chats that take turns.

    python bench/contexts.py FOLDER [--llama DIR] [--parts 70b,70b-q8,moe,27b,chats]

The files have random weights, and are written to FOLDER as desktop.py does. A prefill is of the
tokens from the depth before to the one given. Speeds are in tok/s.
"""

import argparse
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from time import perf_counter

import peer
from desktop import EXPERT_CACHE, synthesized

from ntransformer.decoding import sequence as decoding
from ntransformer.decoding.shares import prompt_seconds
from ntransformer.engine.core import Engine
from ntransformer.engine.loading import Source
from ntransformer.hardware.machine import process_vram
from ntransformer.options.loading import Options
from ntransformer.tools.bench import WANDERING

WARM_UP_TOKENS = 4
CHATS, CHAT_TOKENS, TURN_TOKENS = 8, 16_384, 32


def tokens(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(1000, 30_000), k=count)


def steps(engine: Engine, prompt: list[int], new: int) -> Iterator[float]:
    """The seconds until each new token."""
    request = decoding.Request(prompt=prompt, max_tokens=new, sampling=WANDERING)
    began = perf_counter()
    for updates in engine.loop.run([decoding.Sequence(request, engine.loop.context)]):
        if any(update.tokens for update in updates):
            yield perf_counter() - began


def by_depth(
    name: str,
    model: Path,
    options: Options,
    depths: Sequence[int],
    new: int,
    theirs: Callable[[int, int], tuple[float, float]] | None = None,
) -> None:
    rows, text = [], tokens(max(depths))
    with closing(Source(model).start(options)) as engine:
        # Long enough for an expert cache to settle.
        list(steps(engine, tokens(512, 1), 2 * new))
        for before, depth in zip((0, *depths), depths, strict=False):
            times = list(steps(engine, text[:depth], 1 + WARM_UP_TOKENS + new))
            plan, read = engine.plan, depth - before
            predicted = prompt_seconds(read, plan.placement.capacity, plan.seconds, before)
            decode = new / (times[-1] - times[WARM_UP_TOKENS]), 1 / plan.cost(1, depth).seconds
            held = f"{plan.vram_bytes / 1e9:.1f} | {(process_vram() or 0) / 2**30:.2f}"
            rows.append((before, depth, (read / times[0], read / predicted, *decode), held))
            if theirs is None:
                show(name, *rows.pop()[1:])
    for before, depth, speeds, held in rows:
        show(name, depth, (*speeds, *theirs(before, depth)), held)


def show(name: str, depth: int, speeds: Sequence[float], held: str) -> None:
    cells = [f"{speed:.4g}" for speed in speeds]
    cells += [""] * (6 - len(cells))
    print(f"| {name} | {depth:,} | {' | '.join(cells)} | {held} |", flush=True)


def beside(
    given: argparse.Namespace, model: Path, settings: Callable[[int], list[str]]
) -> Callable[[int, int], tuple[float, float]] | None:
    """llama.cpp's best prefill and its best decode, among the settings that fit each depth."""

    def best(before: int, depth: int) -> tuple[float, float]:
        found = [
            peer.at_depth(given.llama, model, f"-t {given.threads} {each}", tokens(depth), before)
            for each in settings(depth)
        ]
        prefill, decode = (
            max(t[f"{k}_per_second"] for t in found) for k in ("prompt", "predicted")
        )
        return prefill, decode

    return best if given.llama else None


def dense_70b(given: argparse.Namespace) -> None:
    usual = {"vram": "23GiB", "ram": "64GiB", "threads": given.threads, "spec": "off"}
    with synthesized(given.folder, "llama-70b", "q4_k_m") as model:
        by_depth("70B, -c 4096", model, Options(ctx_size=4096, **usual), [512], 12)
        by_depth("70B", model, Options(**usual), [512, 32_768], 12)
        by_depth("70B, -c 33000", model, Options(ctx_size=33_000, **usual), [32_768], 12)


def dense_70b_q8(given: argparse.Namespace) -> None:
    options = Options(vram="23GiB", ram="64GiB", threads=given.threads, spec="off", kv_type="q8_0")
    with synthesized(given.folder, "llama-70b", "q4_k_m") as model:
        by_depth("70B, Q8_0 KV", model, options, [120_000], 4)


def moe(given: argparse.Namespace) -> None:
    def settings(depth: int) -> list[str]:
        cache = 7900 - depth * 20 // 1024
        return [f"{EXPERT_CACHE} {cache}", "-ngl 99 -ncmoe 99 -b 8192 -ub 8192 -lm none"]

    options = Options(vram="11GiB", threads=given.threads, spec="off")
    with synthesized(given.folder, "qwen35-35b-a3b", "q8_0") as model:
        by_depth("35B MoE", model, options, given.depths, 128, beside(given, model, settings))


def hybrid_27b(given: argparse.Namespace) -> None:
    def settings(depth: int) -> list[str]:
        on_cpu = max(0, -(-(depth // 16 - 6400) // 160))
        return [f"-ngl 99 -ncffn {on_cpu} --no-host -b 2048 -ub {rows}" for rows in (512, 2048)]

    options = Options(vram="23GiB", threads=given.threads, spec="off")
    with synthesized(given.folder, "qwen35-27b", "q4_k_m") as model:
        by_depth("27B", model, options, given.depths, 32, beside(given, model, settings))


def chats(given: argparse.Namespace) -> None:
    """VRAM holds the weights of an 8B and the KV of two chats."""
    options = Options(vram="10GiB", ram="24GiB", threads=given.threads, spec="off")
    with synthesized(given.folder, "llama-8b", "q4_k_m") as model:
        source = Source(model)
        with closing(source.start(source.for_server(options))) as engine:
            list(steps(engine, tokens(4096, CHATS), 1))
            for turn in range(3):
                texts = (tokens(CHAT_TOKENS + turn * TURN_TOKENS, chat) for chat in range(CHATS))
                waits = [min(steps(engine, text, 8)) for text in texts]
                print(f"Turn {turn}: the first token takes {min(waits):.3f} to {max(waits):.3f} s.")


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
    names = "Prefill | Predicted | Decode | Predicted | llama.cpp's prefill | Its decode"
    print(f"| Model | Depth | {names} | Weights in VRAM, GB | NVML, GiB |\n{'|---' * 10}|")
    for part in given.parts.split(","):
        PARTS[part](given)


if __name__ == "__main__":
    main()
