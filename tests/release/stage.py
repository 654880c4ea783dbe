"""A folder of models and stored data that reads the same wherever, and on whatever, it is unpacked.

scripts/record_release.py fills one with a release's code, and the tests open it with today's. So
this module imports only what both have.
"""

import hashlib
import json
import os
import time
from contextlib import contextmanager

import pytest

import ntransformer
from ntransformer.devices.cpu import device as cpu
from ntransformer.devices.cpu.device import CpuDevice
from ntransformer.devices.cuda import compiler
from ntransformer.devices.cuda.gpu import Kernel
from ntransformer.storage.nvme.raw_copy import Drive, RawCopy

MODIFIED = 1_700_000_000
RATES = "cache/ntransformer/rates-v1.json"
PROMPT = "A prompt of more than two pages, which is saved for later."
SAVED = {
    "dense": ("converted.gguf", {}),
    "dense-q8_0": ("converted.gguf", {"kv_type": "q8_0"}),
    "windowed": ("windowed.gguf", {}),
    "lossy": ("deep.gguf", {"skip_threshold": 0.5}),
}
NAMES = (None, "hf:Owner/M-GGUF:Q8_0", "checkpoint")
KERNEL = b'extern "C" __global__ void probe(int *out) { *out = N; }'
SHARDS = ("converted.gguf", "windowed.gguf")


@contextmanager
def staged(folder):
    """Keys are hashes of paths, inodes and the processor's name. Here they get fixed ones.

    Only what goes into a hash is swapped, so each version's own code still makes its keys.
    """
    sha256 = hashlib.sha256

    def portable(data=b"", **options):
        data = bytes(data).replace(bytes(folder), b"/stage")
        for path in filter(os.path.exists, (folder / name for name in SHARDS)):
            data = data.replace(b"(%d, " % path.stat().st_ino, b"(0, ")
        return sha256(data, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hashlib, "sha256", portable)
        patch.setattr(CpuDevice, "name", "A processor")
        # The logits were recorded with sums of eight lanes, and AVX-512 has sixteen.
        narrow = [isa for isa in cpu.supported_isas() if isa != "avx512"]
        patch.setattr(cpu, "supported_isas", lambda: narrow)
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        patch.chdir(folder)
        yield


def rewrite_rates(folder, *, portable):
    """Their keys name the host and the file in plain words, and they are kept for a week."""
    swaps = [(str(folder), "/stage"), (f": {os.uname().nodename},", ": HOST,")]
    text = (folder / RATES).read_text()
    for here, anywhere in swaps:
        text = text.replace(here, anywhere) if portable else text.replace(anywhere, here)
    when = 0 if portable else time.time()
    entries = {key: (when, rates) for key, (_, rates) in json.loads(text).items()}
    (folder / RATES).write_text(json.dumps(entries))


def load(model, **options):
    return ntransformer.load(model, device="cpu", threads=1, ctx_size=128, **options)


def last_logits(model):
    return model.logits(model.tokenize(PROMPT))[-1]


def continue_prompt(case, **settings):
    model, options = SAVED[case]
    with load(model, prompt_cache=f"prompts/{case}", **options) as loaded:
        return loaded.generate(PROMPT, max_tokens=8, temperature=0, **settings)


def load_streaming():
    return load("deep.gguf", ram="1536KiB")


def load_requantized(**options):
    """In the least RAM that will do, all layers stream, however a planner spends the rest."""
    for kibibytes in range(256, 8192, 32):
        try:
            return load("deep.gguf", requant_q4k=True, ram=kibibytes << 10, **options)
        except ntransformer.BudgetError:
            continue
    raise AssertionError("no budget is enough")


def raw_copy(folder):
    return RawCopy([folder / name for name in SHARDS], 24, Drive("SERIAL", 512, 4096))


def cubin(folder, source=KERNEL):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "_sources", lambda: {"probe.cu": source})
        kernels = compiler.Compiler(86, "CUDA 13", folder / "cache/ntransformer")
        return kernels.cubin(Kernel("probe", (("N", 7),)))
