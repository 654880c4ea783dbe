"""Prints the newer families beside llama.cpp 1.0, in each budget that they do not fit.

    python bench/families.py FOLDER [--llama DIR] [--shapes NAME,...] [--disk FOLDER] [--json FILE]

The method is desktop.py's. llama.cpp's settings follow from the file's sizes, and the VRAM that it
took with each is kept in the JSON. With --disk, a folder on a real drive, Flash-Next also runs
with some of its experts there.
"""

import argparse
import math
import os
from operator import mul
from pathlib import Path
from typing import NamedTuple

import peer
from desktop import EXPERT_CACHE, FAST, Table, synthesized

from ntransformer.formats.architectures.shape import role
from ntransformer.formats.synth.shapes import describe
from ntransformer.models import trace
from ntransformer.planning.experts import matrix_bytes
from ntransformer.program.states import KvState

FLASH_NEXT = "qwen3.8-flash-next"
TYPES = {
    "qwen4-35b-a3b": "q4_k_m",
    FLASH_NEXT: "q2_0",
    "gemma4-26b-a4b": "q8_0",
    "gemma4-31b": "q6_k",
    "glm-4.7-flash": "q8_0",
    "inkling-2-mini": "q8_0",
    "qwen3next-80b-a3b": "q4_k_m",
    "muse-glimmer-30b": "q8_0",
}
BUDGETS, PROMPT_TOKENS = (11, 23), 4096
DECODE_MIB, PREFILL_MIB = 950, 2800
"""What llama.cpp is taken to need beside the weights and the KV."""


class Sizes(NamedTuple):
    """In MiB, without the tables that stay in RAM."""

    movable: float
    """The experts, or else the FFNs."""
    rest: float
    output: float
    """Of the rest."""
    layers: int
    has_experts: bool
    states: tuple[KvState, ...]

    @classmethod
    def of(cls, shape: str) -> "Sizes":
        model = describe(shape, TYPES[shape])
        sizes = {name: tensor.nbytes / 2**20 for name, tensor in model.tensors.items()}
        tables = ["per_layer_token_embd.weight", *["token_embd.weight"] * (not model.shape.tied)]
        head = f"blk.{model.shape.layers}."
        sizes = {n: size for n, size in sizes.items() if n not in tables and not n.startswith(head)}
        ending = ("_exps",) if model.shape.experts else ("ffn_gate", "ffn_up", "ffn_down")
        movable = sum(size for name, size in sizes.items() if role(name).endswith(ending))
        rest = sum(sizes.values()) - movable
        states = trace(model.metadata, model.tensors)[1].states
        output = sizes["token_embd.weight" if model.shape.tied else "output.weight"]
        return cls(movable, rest, output, model.shape.layers, bool(model.shape.experts), states)

    def kv(self, context: int, rows: int) -> float:
        """llama.cpp gives a windowed layer room for its window and one batch."""
        held = (min(context, (state.window or context) + rows) for state in self.states)
        each = (state.token_bytes("f16") for state in self.states)
        return sum(map(mul, held, each)) / 2**20

    def overridden(self, room: float) -> str:
        """With the first layers' FFNs or experts in RAM, or if that is not enough, their weights.
        All KV stays in VRAM. llama-bench has no -ncffn, so this spells it out."""
        count, tensors = self._in_ram(room, self.movable), r"ffn_(up|down|gate)\."
        if self.has_experts:
            return f"-ngl 99 -ncmoe {count}"
        if count > self.layers:
            count, tensors = self._in_ram(room, self.movable + self.rest - self.output), ""
        return rf"-ngl 99 -ot 'blk\.({'|'.join(map(str, range(count)))})\.{tensors}=CPU'"

    def by_layers(self, room: float, kv: float) -> str:
        """A layer on the CPU takes its KV along, and -ngl counts the output as one."""
        in_ram = self._in_ram(room, self.movable + self.rest - self.output + kv)
        return f"-ngl {self.layers + 1 - in_ram}"

    def _in_ram(self, room: float, of_all_layers: float) -> int:
        return math.ceil(self.layers * (self.movable + self.rest - room) / of_all_layers)


def in_budget(table: Table, shape: str, model: Path, gib: int) -> None:
    sizes, room = Sizes.of(shape), gib * 1024
    kv = sizes.kv(peer.DECODE_CONTEXT, 512)
    for_decoding = room - DECODE_MIB - kv
    if sizes.movable + sizes.rest <= for_decoding:
        return
    tokens, work = 192 if sizes.has_experts else 12, f"{shape} {TYPES[shape]} in {gib} GiB"
    # Only a cache needs many tokens, to settle. It is far ahead where few whole layers fit.
    decoding = {}
    if sizes.rest + sizes.has_experts * sizes.movable / 4 <= for_decoding:
        decoding[f"{sizes.overridden(for_decoding)} --no-host"] = min(tokens, 32)
    if sizes.has_experts:
        decoding[f"{EXPERT_CACHE} {int(for_decoding - sizes.rest)}"] = tokens
    else:
        decoding[f"{sizes.by_layers(for_decoding, kv)} --no-host"] = tokens
    rows = PROMPT_TOKENS if sizes.has_experts else PROMPT_TOKENS // 2
    for_reading = room - PREFILL_MIB - sizes.kv(PROMPT_TOKENS, rows)
    reading = [f"{sizes.overridden(for_reading)} -lm none -b {rows} -ub {rows}"]
    flags = f"--vram {gib}GiB {FAST} --spec off --routing own --repeat 2"
    prompt = f"--prompt-tokens {PROMPT_TOKENS}"
    # Dense weights step down for a prompt, and coming back would be most of so short a reply.
    apart = [f"{prompt} -n 0", f"--prompt-tokens 0 -n {tokens} -c {peer.DECODE_CONTEXT}"]
    loads = [f"{prompt} -n {tokens}"] if sizes.has_experts else apart
    prefill, decode = (
        test for each in loads for test in table.ours(model, f"{flags} {each}")["tests"]
    )
    theirs = max(table.theirs(model, [each], count, 2) for each, count in decoding.items())
    table.row(f"{work}: decode", decode, theirs)
    theirs = table.theirs(model, reading, PROMPT_TOKENS, 2, prompt=True)
    table.row(f"{work}: prefill {PROMPT_TOKENS}", prefill, theirs)


def from_the_disk(table: Table, folder: Path) -> None:
    """24 GiB leave so few experts there that reading them bounds nothing. With 12 it does."""
    described = describe(FLASH_NEXT, TYPES[FLASH_NEXT])
    experts = trace(described.metadata, described.tensors)[1].experts
    used = sum(op.used * sum(matrix_bytes(op)) for op in experts)
    with synthesized(folder, FLASH_NEXT, TYPES[FLASH_NEXT]) as model:
        # The n-gram table is read through the page cache, which a file just written would fill.
        with model.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for gib, routing, tokens in ((24, "own", 128), (12, "own", 64), (12, "uniform", 16)):
            flags = f"--vram 11GiB --ram {gib}GiB {FAST} --spec off --routing {routing} -n {tokens}"
            report = table.ours(model, f"{flags} --prompt-tokens 0")
            (test,) = report["tests"]
            reading = report["expert_hits"]["disk"] * used / report["ceilings"]["disk"]
            note = f"a token takes {1e3 / test['tok_s']:.1f} ms, and its reads {1e3 * reading:.1f}"
            work = f"{FLASH_NEXT} in 11 GiB and {gib} of RAM, {routing} routing: decode"
            table.row(work, test, note=note)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the models; tmpfs is quickest")
    parser.add_argument("--llama", type=Path, help="folder of llama-server and llama-bench")
    parser.add_argument("--shapes", default=",".join(TYPES))
    parser.add_argument("--disk", type=Path, help="a folder on the drive to time")
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--json", type=Path, help="append every figure to this file")
    given = parser.parse_args()
    shapes = list(filter(None, given.shapes.split(",")))
    if unknown := set(shapes) - TYPES.keys():
        parser.error(f"there is no shape {unknown.pop()}; choose from {', '.join(TYPES)}")
    table = Table(given)
    for shape in shapes:
        with table.model(shape, TYPES[shape]) as model:
            for gib in BUDGETS:
                in_budget(table, shape, model, gib)
    if given.disk:
        from_the_disk(table, given.disk)


if __name__ == "__main__":
    main()
