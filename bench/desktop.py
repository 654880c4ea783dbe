"""Prints the desktop table: 8 threads, a gaming card's memory and link, and llama.cpp 1.0 beside.

    python bench/desktop.py FOLDER [--llama DIR] [--parts 70b,moe,uniform,27b] [--json FILE]

The files have random weights. Each is written to FOLDER unless it is there, and then removed, so
44 GB are enough. Acceptance is imposed on both sides. llama.cpp's link is never slowed, and it is
credited with the best of its settings.
"""

import argparse
import json
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import peer

from ntransformer.formats.gguf.model_file import open_model
from ntransformer.models import trace
from ntransformer.planning.experts import matrix_bytes

NT = (sys.executable, "-m", "ntransformer")
FAST, SLOW = "--link 26GB/s", "--link 6.5GB/s --cpu-kernels avx2"
LINKS = {"26 GB/s": FAST, "6.5 GB/s, AVX2": SLOW}
EXPERT_CACHE = "-ngl 99 -cmoe -lm none --moe-cache-cpu-share 0.5 --moe-cache-mib"
"""Its sizes, and the counts of layers, are those with which llama.cpp just fits the budget."""


def imposed(guesses: int, kept: int) -> str:
    """llama.cpp's flags. Its --spec-synth-len would keep that many only on average."""
    rates = ",".join("1" if place < kept else "0" for place in range(guesses))
    return f"--spec-draft-n-max {guesses} --spec-draft-p-min 0 --spec-synth-rates {rates}"


@contextmanager
def synthesized(folder: Path, shape: str, type: str, routing: str = "skewed") -> Iterator[Path]:
    path = folder / f"{shape}-{type}-{routing}.gguf"
    if is_new := not path.exists():
        flags = ["--shape", shape, "--type", type, "--routing", routing, "-o", path]
        subprocess.run([*NT, "synth", "-q", *flags], check=True)
    try:
        yield path
    finally:
        if is_new:
            path.unlink()


class Table:
    def __init__(self, given: argparse.Namespace) -> None:
        self._given, self._has_head, self._began = given, False, time.perf_counter()

    def model(self, shape: str, type: str, routing: str = "skewed") -> AbstractContextManager[Path]:
        return synthesized(self._given.folder, shape, type, routing)

    def ours(self, model: Path, flags: str) -> dict:
        command = [*NT, "bench", "-m", model, "--json", "-q", "--threads", str(self._given.threads)]
        done = subprocess.run([*command, *shlex.split(flags)], stdout=subprocess.PIPE, check=True)
        self._keep(model, flags, report := json.loads(done.stdout))
        if not self._has_head:
            self._has_head = True
            rate = report["host_read_bytes_s"] / 1e9
            print(f"{report['device']}; {report['processor']}, {report['threads']} threads")
            print(f"reading RAM at {rate:.0f} GB/s. Random weights; speeds in tok/s.\n")
            print("| Work | Ours | Predicted | llama.cpp | Ratio | |\n|---|---|---|---|---|---|")
        return report

    def theirs(
        self, model: Path, settings: list[str], tokens: int, repeat: int, *, prompt: bool = False
    ) -> float:
        best = 0.0
        for each in settings if self._given.llama else ():
            arguments = self._given.llama, model, f"-t {self._given.threads} {each}", tokens, repeat
            try:
                found = peer.prefill(*arguments) if prompt else peer.decode(*arguments)
            except RuntimeError as error:
                print(f"llama.cpp failed with {each}: {error}", file=sys.stderr)
                continue
            self._keep(model, each, found)
            best = max(best, found if prompt else found["predicted_per_second"])
        return best

    def row(self, work: str, test: dict, theirs: float = 0, note: str = "") -> None:
        ours = test["tok_s"]
        beside = f"{theirs:.4g} | {ours / theirs:.2f}" if theirs else " | "
        print(
            f"| {work} | {ours:.4g} | {test['predicted_tok_s']:.4g} | {beside} | {note} |",
            flush=True,
        )

    def _keep(self, model: Path, flags: str, found: object) -> None:
        if self._given.json:
            line = {"model": model.name, "flags": flags, "found": found}
            with self._given.json.open("a") as file:
                print(json.dumps(line | {"at": time.perf_counter() - self._began}), file=file)


def dense_70b(table: Table) -> None:
    with table.model("llama-70b", "q4_k_m") as model, table.model("llama-1b", "q4_k_m") as draft:
        plain = table.theirs(model, ["-ngl 44 --no-host", "-ngl 99 -ncffn 44 --no-host"], 8, 1)
        drafted = f"-md {draft} -ngld 99 --spec-type draft-simple {imposed(7, 4)}"
        guessing = table.theirs(model, [f"-ngl 99 -ncffn 47 --no-host {drafted}"], 21, 1)
        for name, link in LINKS.items():
            usual = f"--vram 23GiB --prompt-tokens 0 --repeat 1 {link}"
            (token,) = table.ours(model, f"{usual} -n 8")["tests"]
            table.row(f"70B, link {name}: plain", token, plain)
            for what in ("--draft-k 7", *["--draft-nodes 8"] * (link == SLOW), "--draft-nodes 16"):
                flags = f"{usual} -n 20 --draft-model {draft} {what} --accept 4"
                (test,) = table.ours(model, flags)["tests"]
                seconds, is_chain = test["rounds"]["seconds"], "-k" in what
                work = "7 guesses" if is_chain else f"{what.split()[1]} nodes"
                note = f"a round of {seconds:.3f} s is {seconds * token['tok_s']:.2f} plain tokens"
                table.row(f"70B, link {name}: {work}, 4 kept", test, guessing * is_chain, note)


def moe_decode(table: Table, model: Path, routing: str) -> None:
    usual = "--prompt-tokens 0 --routing own"
    report = table.ours(model, f"{usual} -n 192 --vram 11GiB {FAST}")
    (test,), hits, file = report["tests"], report["expert_hit_rate"], open_model(model)
    used = sum(
        op.used * sum(matrix_bytes(op)) for op in trace(file.metadata, file.tensors)[1].experts
    )
    missed = (1 - hits) * used / report["host_read_bytes_s"]
    note = f"{hits:.0%} hits; a token takes {1e3 / test['tok_s']:.2f} ms"
    note += f", and reading its misses would take {1e3 * missed:.2f}"
    table.row(
        f"35B MoE, {routing}: plain",
        test,
        table.theirs(model, [f"{EXPERT_CACHE} 7900"], 128, 3),
        note,
    )


def moe(table: Table) -> None:
    with table.model("qwen35-35b-a3b", "q8_0") as model:
        moe_decode(table, model, "skewed")
        (test,) = table.ours(model, "--prompt-tokens 0 --routing own -n 64")["tests"]
        note = f"a token takes {1e3 / test['tok_s']:.2f} ms"
        table.row("35B MoE, with all of this card's memory", test, note=note)
        head = "--spec mtp --draft-k 3 --accept 2"
        flags = f"--prompt-tokens 0 --routing own -n 192 --vram 11GiB {FAST} {head}"
        theirs = table.theirs(
            model, [f"{EXPERT_CACHE} 7300 --spec-type draft-mtp {imposed(3, 2)}"], 128, 3
        )
        table.row("35B MoE, skewed: head, 2 of 3 kept", *table.ours(model, flags)["tests"], theirs)
        tests = table.ours(model, "--prompt-tokens 512,8192 -n 0 --routing own --vram 11GiB")[
            "tests"
        ]
        for test, settings in zip(tests, ("-ncmoe 33", "-ncmoe 99 -b 8192 -ub 8192"), strict=True):
            theirs = table.theirs(model, [f"{settings} -lm none"], test["tokens"], 2, prompt=True)
            table.row(f"35B MoE, full link: prefill {test['tokens']}", test, theirs)


def uniform_moe(table: Table) -> None:
    with table.model("qwen35-35b-a3b", "q8_0", "uniform") as model:
        moe_decode(table, model, "uniform")


def hybrid_27b(table: Table) -> None:
    with table.model("qwen35-27b", "q4_k_m") as model:
        usual = f"--prompt-tokens 0 -n 24 --repeat 1 --vram 11GiB {FAST}"
        theirs = table.theirs(model, ["-ngl 99 -ncffn 34 --no-host"], 16, 1)
        table.row("27B: plain", *table.ours(model, usual)["tests"], theirs)
        theirs = table.theirs(
            model, [f"-ngl 99 -ncffn 40 --no-host --spec-type draft-mtp {imposed(3, 2)}"], 37, 1
        )
        report = table.ours(model, f"{usual} --spec mtp --draft-k 3 --accept 2")
        table.row("27B: head, 2 of 3 kept", *report["tests"], theirs)


PARTS = {"70b": dense_70b, "moe": moe, "uniform": uniform_moe, "27b": hybrid_27b}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="for the models; tmpfs is quickest")
    parser.add_argument("--llama", type=Path, help="folder of llama-server and llama-bench")
    parser.add_argument("--parts", default=",".join(PARTS))
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--json", type=Path, help="append every figure to this file")
    given = parser.parse_args()
    if unknown := set(given.parts.split(",")) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    table = Table(given)
    for part in given.parts.split(","):
        PARTS[part](table)


if __name__ == "__main__":
    main()
