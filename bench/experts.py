"""How often the expert cache hits on a real model's own routing.

    python bench/experts.py MODEL -f TEXT [-f TEXT]... [--tokens 600] [--link 6.5GB/s]

The model reads each text on the CPU while its routers' choices are recorded. Those are then played,
a token at a time, to the policy that trades experts with VRAM: from a cold start, with the swap
limit that the planner gives, and with each swap taking effect a pass late, as in the engine.
"""

import argparse
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from ntransformer.engine.prompts import Prompter
from ntransformer.engine.wiring import plan_model, start
from ntransformer.errors import BudgetError
from ntransformer.formats.gguf.model_file import ModelFile, open_model
from ntransformer.options.loading import Options
from ntransformer.planning.frequencies import ONE_TOKEN, Frequencies
from ntransformer.planning.plan import Plan
from ntransformer.program.batch import PAGE_SIZE, Batch, Span
from ntransformer.program.ops import Experts
from ntransformer.text.files import read_text


class Recorder:
    def __init__(self, plan: Plan) -> None:
        ops = plan.placement.program.ops
        self.cuts = {index + 1: op for index, op in enumerate(ops) if isinstance(op, Experts)}
        self.chosen: dict[int, list[np.ndarray]] = {index: [] for index in self.cuts}

    def before(self, op: int, executor) -> tuple[()]:
        self.chosen[op].append(executor.read(self.cuts[op].choices)[:, : self.cuts[op].used])
        return ()


def record(file: ModelFile, texts: list[str], tokens: int) -> np.ndarray:
    """[layers, tokens, used]."""
    tokenizer = Prompter(file.metadata, pre=None, chat_template=None).tokenizer
    with closing(start(file, Options(device="cpu", ctx_size=tokens, spec="off"))) as runner:
        recorder = runner.interpreter.hook = Recorder(runner.plan)
        pages, rows = tuple(range(-(-tokens // PAGE_SIZE))), runner.capacity.rows
        for ids in (tokenizer.encode(text)[:tokens] for text in texts):
            for first in range(0, len(ids), rows):
                span = Span(
                    tuple(ids[first : first + rows]), first, pages, earlier=tuple(ids[:first])
                )
                runner.step(Batch((span,)))
    return np.array([np.vstack(parts) for parts in recorder.chosen.values()], np.intp)


def plan_for(file: ModelFile, share: float, link: str) -> Plan:
    """The plan of the largest `--vram` that holds no more than that share of the experts."""
    options, best = Options(ctx_size=512), None
    low, high = 0, 1 << 40
    while high - low > 1 << 20:
        middle = (low + high) // 2
        try:
            plan = plan_model(file, replace(options, vram=middle), link)
        except BudgetError:
            low = middle
            continue
        pools = plan.placement.experts
        if sum(pool.vram for pool in pools) <= share * sum(pool.count for pool in pools):
            low, best = middle, plan
        else:
            high = middle
    return best


def replay(plan: Plan, chosen: np.ndarray) -> tuple[float, float]:
    """The share of uses that hit, and the swaps in a pass."""
    layers, tokens, _ = chosen.shape
    pools, count = plan.placement.experts, plan.placement.program.experts[0].count
    homes = [op.home for op in plan.placement.program.experts[:layers]]
    frequencies, near = Frequencies(layers, count, homes), np.zeros(layers * count, bool)
    members = [pool.members() for pool in pools]
    for pool, own in zip(pools, members, strict=True):
        near[own[: pool.vram]] = True
    hits, swapped, under_way = 0, 0, []
    for token in range(tokens):
        hits += near[chosen[:, token] + count * np.array(homes)[:, None]].sum()
        if token:  # A pass's swaps are chosen while it runs, before its own choices are known.
            frequencies.record(0, chosen[:, token - 1 : token], ONE_TOKEN)
        for coming, going in under_way:
            near[coming], near[going] = True, False
        is_time = frequencies.time_to_swap()
        under_way = [
            swap
            for pool, own in zip(pools, members, strict=True)
            if is_time
            for swap in frequencies.swaps(
                own[~near[own]], own[near[own]], plan.most_swaps(pool), pool.swapping
            )
        ]
        swapped += len(under_way)
    return hits / chosen.size, swapped / tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("-f", "--file", action="append", required=True)
    parser.add_argument("--tokens", type=int, default=600, help="of each text")
    parser.add_argument("--link", default="6.5GB/s")
    parser.add_argument("--keep", type=Path, help="a .npy file for the choices; used if it exists")
    given = parser.parse_args()
    file = open_model(given.model)
    if given.keep and given.keep.exists():
        chosen = np.load(given.keep)
    else:
        chosen = record(file, [read_text(path) for path in given.file], given.tokens)
        if given.keep:
            np.save(given.keep, chosen)
    count = file.metadata[f"{file.metadata['general.architecture']}.expert_count"]
    uses = np.sort([np.bincount(layer.ravel(), minlength=count) for layer in chosen])
    third = uses[:, -round(count / 3) :].sum() / chosen.size
    print(f"{chosen.shape[1]} tokens. The busiest third of each layer's experts takes {third:.1%}.")
    print(f"{'cached':>7}{'hits':>8}{'swap limit':>12}{'swaps a pass':>14}")
    for share in (0.25, 0.5):
        plan = plan_for(file, share, given.link)
        pools = plan.placement.experts
        cached = sum(pool.vram for pool in pools) / sum(pool.count for pool in pools)
        hits, swaps = replay(plan, chosen)
        print(f"{cached:>7.1%}{hits:>8.1%}{sum(map(plan.most_swaps, pools)):>12}{swaps:>14.1f}")


if __name__ == "__main__":
    main()
