"""Speed against quality for the lossy modes, all in one memory budget.

    python bench/lossy.py MODEL --ram 768MiB [--skip-layers 1 3 6] [--early-exit 0.95]

Quality is scored as by `ntransformer perplexity`, but the exact model runs only once. The text is
the language reference that ships with Python, unless --text names another. Speed is that of plain
greedy decoding of chat replies, since early exit depends on the text.
"""

import argparse
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from prompts import PROMPTS

from ntransformer.compression.calibration import Calibrator
from ntransformer.engine.loading import Source
from ntransformer.engine.model import Model
from ntransformer.engine.wiring import plan_model
from ntransformer.options.loading import Options
from ntransformer.stored import cache_folder
from ntransformer.tools.perplexity import split

CONTEXT = 512


def modes(
    source: Source, exact: Options, given: argparse.Namespace
) -> Iterator[tuple[str, Options]]:
    yield "exact", exact
    yield "--requant-q4k", replace(exact, requant_q4k=True)
    # A threshold that drops nothing makes it calibrate, and leaves the whole program.
    program = plan_model(source.file, replace(exact, skip_threshold=1)).placement.program
    cosines = Calibrator(source.file, program, CONTEXT, cache_folder()).recall()
    ranked = sorted(list(cosines.cosines.values())[1:-1], reverse=True)
    for count in given.skip_layers:
        threshold = math.floor(ranked[count - 1] * 1e4) / 1e4
        yield f"--skip-threshold {threshold}", replace(exact, skip_threshold=threshold)
    for threshold in given.early_exit:
        yield f"--early-exit {threshold}", replace(exact, early_exit=threshold)


def log_probabilities(model: Model, chunks: list[list[int]]) -> np.ndarray:
    logits = np.concatenate([model.logits(chunk[:-1])[CONTEXT // 2 :] for chunk in chunks])
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True, dtype=np.float64))
    return logits


def quality(found: np.ndarray, exact: np.ndarray, chunks: list[list[int]]) -> str:
    targets = [token for chunk in chunks for token in chunk[CONTEXT // 2 + 1 :]]
    perplexity = math.exp(-found[range(len(targets)), targets].mean())
    divergence = (np.exp(exact) * (exact - found)).sum(axis=1, dtype=np.float64).mean()
    agreement = (found.argmax(axis=1) == exact.argmax(axis=1)).mean()
    return f"  perplexity {perplexity:7.2f}  KL {divergence:.4f}  top-1 {agreement:6.1%}"


def speed(model: Model, given: argparse.Namespace) -> str:
    runs = [
        model.chat(
            [{"role": "user", "content": text}], max_tokens=given.n, temperature=0, ignore_eos=True
        ).stats
        for _, text in PROMPTS[: given.prompts]
    ]
    rate = sum(run.decode_tokens for run in runs) / sum(run.decode_seconds for run in runs)
    streamed = sum(run.streamed_bytes for run in runs) / sum(run.passes for run in runs)
    return f"  {rate:6.2f} tok/s  {streamed / 1e6:6,.0f} MB streamed a pass"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--vram")
    parser.add_argument("--ram")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--skip-layers", type=int, nargs="*", default=[1, 3, 6], metavar="COUNT")
    parser.add_argument("--early-exit", type=float, nargs="*", default=[0.99, 0.95])
    parser.add_argument("--only", choices=("speed", "quality"))
    parser.add_argument("--text", type=Path)
    parser.add_argument("--chunks", type=int, default=2)
    parser.add_argument("--prompts", type=int, default=1)
    parser.add_argument("-n", type=int, default=24, help="tokens of each reply")
    given = parser.parse_args()
    logging.basicConfig(format="    %(message)s")

    source = Source(given.model)
    machine = {name: getattr(given, name) for name in ("device", "vram", "ram", "threads")}
    reference = topics["execmodel"] + topics["objects"] + topics["specialnames"]
    text = given.text.read_text() if given.text else " ".join(reference.split())
    tokenizer = source.prompter(pre=None).tokenizer
    bos = tokenizer.bos if tokenizer.adds_bos else None
    chunks = split(tokenizer.encode(text), CONTEXT, given.chunks, bos)
    exact = None
    for name, options in modes(source, Options(ctx_size=CONTEXT, spec="off", **machine), given):
        row = f"{name:<24}"
        with source.load(options) as model:
            if given.only != "quality":
                row += speed(model, given)
            if given.only != "speed":
                found = log_probabilities(model, chunks)
                exact = found if exact is None else exact
                row += quality(found, exact, chunks)
        print(row, flush=True)


if __name__ == "__main__":
    main()
