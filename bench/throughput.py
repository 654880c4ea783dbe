"""Total speed and GPU energy with many sequences at once, through the real scheduler.

    python bench/throughput.py -m 70b.gguf --vram 23GiB --ram 42GiB

The terms are llama-batched-bench's. All prompts are read first, which is the prefill. Then every
sequence takes -n passes together, and the decode rate is sequences × passes over their time. The
prompts are distinct random tokens; nothing is speculated or reused. Each batch size has its own
load, as a job of that size would.

Energy is NVML's counter for the whole card, idle draw included. The host's is not counted.
"""

import argparse
import json
import random
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from time import perf_counter

from ntransformer import Error
from ntransformer.decoding.sampling import Sampling
from ntransformer.decoding.sequence import Request, Sequence
from ntransformer.engine.loading import Source
from ntransformer.options.loading import Options
from ntransformer.planning.batching import Workload


@dataclass(frozen=True)
class Reading:
    seconds: float
    joules: float
    passes: int
    streamed_bytes: int


def energy_meter(index: int) -> Callable[[], float]:
    """Joules so far, or NaN where NVML has no counter."""
    try:
        import pynvml

        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByIndex(index)
        pynvml.nvmlDeviceGetTotalEnergyConsumption(card)
    except Exception as error:  # no package, no driver, or a card without the counter
        print(f"No energy counter: {error}", file=sys.stderr)
        return lambda: float("nan")
    return lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(card) / 1000


def measure(source, arguments, count, joules):
    prompt_tokens, passes = arguments.prompt_tokens, arguments.n
    options = Options(
        device=arguments.device,
        vram=arguments.vram,
        ram=arguments.ram,
        threads=arguments.threads,
        cpu_assist=arguments.cpu_assist,
        kv_type=arguments.kv_type,
        spec="off",
        # The prefill draws one token more, and the last one drawn needs no KV.
        ctx_size=prompt_tokens + passes + 1,
    )
    began = perf_counter()
    options = source.for_batch(options, Workload(count, prompt_tokens, passes), count)
    with closing(source.start(options)) as engine:
        loop, planned, load_seconds = engine.loop, engine.plan, perf_counter() - began
        if loop.capacity.sequences < count:
            raise Error(f"The budget has room for only {loop.capacity.sequences} sequences.")
        chance = random.Random(count)

        def sequences(number, length, new):
            prompts = (chance.choices(range(source.vocabulary), k=length) for _ in range(number))
            settings = {"max_tokens": new, "sampling": Sampling(temperature=0)}
            requests = (Request(prompt=each, reuse_prefix=False, **settings) for each in prompts)
            return [Sequence(request, loop.context) for request in requests]

        def read():
            stats = loop.stats()
            return Reading(perf_counter(), joules(), stats.passes, stats.streamed_bytes)

        # Two passes of the timed shape, so that their graphs and routes exist.
        for _ in loop.run(sequences(count, 1, 2)):
            pass
        timed = sequences(count, prompt_tokens, passes + 1)
        steps, waiting, start = loop.run(timed), count, read()
        while waiting:
            for update in next(steps):
                if update.tokens:
                    update.sequence.pause()
                    waiting -= 1
        middle = read()
        for sequence in timed:
            sequence.resume()
        tokens = sum(len(update.tokens) for updates in steps for update in updates)
        end = read()
        if (tokens, end.passes - middle.passes) != (count * passes, passes):
            raise Error("The sequences did not share every pass, so the figures would mislead.")
        return {
            "sequences": count,
            "decode_tok_s": tokens / (end.seconds - middle.seconds),
            "predicted_tok_s": count / planned.seconds(count, prompt_tokens + passes // 2, count),
            "prefill_tok_s": count * prompt_tokens / (middle.seconds - start.seconds),
            "decode_j_per_token": (end.joules - middle.joules) / tokens,
            "prefill_j_per_token": (middle.joules - start.joules) / (count * prompt_tokens),
            "streamed_gb_per_pass": (end.streamed_bytes - middle.streamed_bytes) / passes / 1e9,
            "kv_gb": engine.plan.kv_bytes / 1e9,
            "load_seconds": load_seconds,
        }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-m", "--model", required=True)
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 64, 256])
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("-n", type=int, default=32)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--vram")
    parser.add_argument("--ram")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--cpu-assist", default="auto")
    parser.add_argument("--kv-type", default="f16")
    parser.add_argument("--nvml-index", type=int, default=0, help="the card, as nvidia-smi counts")
    arguments = parser.parse_args()
    joules = energy_meter(arguments.nvml_index)
    try:
        source = Source(arguments.model)
        for count in arguments.sequences:
            row = measure(source, arguments, count, joules)
            known = {name: round(x, 4) if x == x else None for name, x in row.items()}
            print(json.dumps(known), flush=True)
    except Error as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
