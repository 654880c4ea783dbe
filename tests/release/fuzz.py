"""Mutates the headers of every family, and loads and chats with each file that is accepted.

python -m tests.release.fuzz 10000 [FIRST_SEED]
"""

import logging
import random
import resource
import struct
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

import ntransformer
from ntransformer.errors import Error
from ntransformer.formats.gguf.header import read_header
from ntransformer.models import FAMILIES
from tests.support.tiny import write_tiny

EDGES = (0, 1, 2, 3, 7, 8, 16, 31, 32, 64, 255, 256, 1023, 2**15, 2**24, 2**31 - 1, 2**31)
FLOATS = (0.0, -1.0, 1e-45, 0.5, 3e38, float("inf"), float("nan"))
PEAK_BYTES = 200e6

_PIECES = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.merges": None}


class Subject:
    """A sound file, and where the fields after its keys and its tensors' names lie."""

    def __init__(self, path):
        header = read_header(path)
        self.path, self.header = path, path.read_bytes()[: header.end]
        self.keys = [self._after(key) for key in header.metadata]
        self.tensors = [self._after(entry.name) for entry in header.entries]

    def _after(self, name):
        field = struct.pack("<Q", len(name)) + name.encode()
        return self.header.index(field) + len(field)

    def mutate(self, rng):
        """Most changes keep the framing, so that they get past the parser."""
        data = bytearray(self.header)
        for _ in range(rng.choice((1, 1, 1, 2, 4))):
            key, tensor = rng.choice(self.keys), rng.choice(self.tensors)
            anywhere, number = rng.randrange(len(data)), rng.choice(EDGES)
            place, new = rng.choice(
                [
                    *[(key + 4, struct.pack("<I", number))] * 3,
                    (key + 4, struct.pack("<f", rng.choice(FLOATS))),
                    (key, struct.pack("<If", 6, rng.choice(FLOATS))),
                    (key, struct.pack("<Ii", 5, -number)),
                    (key, struct.pack("<I", rng.randrange(14))),
                    (key - 1, b"?"),
                    (key + rng.randrange(12, 40), rng.randbytes(1)),
                    (tensor - 1, b"?"),
                    (tensor + rng.choice((4, 12, 20)), struct.pack("<I", number)),
                    (tensor + rng.choice((12, 20, 28)), struct.pack("<I", rng.randrange(42))),
                    (anywhere, rng.randbytes(1)),
                    (anywhere, struct.pack("<Q", rng.choice((number, 2**60, 2**64 - 1)))),
                ]
            )
            data[place : place + len(new)] = new
        if rng.random() < 0.03:
            del data[rng.randrange(len(data))]
        with self.path.open("r+b") as file:
            file.write(bytes(data[: len(self.header)]).ljust(len(self.header), b"\0"))


def subjects(folder):
    small = {"width": 64, "ffn": 64, "expert_ffn": 32, "heads": 2, "kv_heads": 1}
    variants = [{"family": family} for family in FAMILIES]
    variants += [{"experts": 4}, {"rope_factors": True, "tied": True, "metadata": _PIECES}]
    paths = [write_tiny(folder / f"{n}.gguf", **small, **each) for n, each in enumerate(variants)]
    for path in paths:
        use(path)
    return [Subject(path) for path in paths]


def use(path):
    with ntransformer.load(path, device="cpu", threads=1) as model:
        logits = model.logits(model.tokenize("Wörld 🦙 <|im_end|>"))
        assert np.isfinite(logits).all()
        model.detokenize(range(logits.shape[1]))
        model.chat([{"role": "user", "content": "Hello"}], max_tokens=2)


def fuzz(folder, seeds):
    """Counts the outcomes. Anything but an `Error` is raised, with its seed."""
    outcomes, files, slowest = Counter(), subjects(folder), 0.0
    for seed in seeds:
        subject = files[seed % len(files)]
        subject.mutate(random.Random(seed))
        began = time.thread_time()
        try:
            use(subject.path)
            outcomes["model"] += 1
        except Error as error:
            assert len(str(error).splitlines()) <= 2, f"seed {seed}: {error}"
            outcomes[type(error).__name__] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        slowest = max(slowest, time.thread_time() - began)
    return outcomes, slowest


def peak_bytes():
    """Unlike `getrusage`, this does not count the process that started this one."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


if __name__ == "__main__":
    count, first = map(int, [*sys.argv[1:], 0][:2])
    logging.disable()
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    with tempfile.TemporaryDirectory() as scratch:
        outcomes, slowest = fuzz(Path(scratch), range(first, first + count))
    print(f"{dict(outcomes)}, slowest {slowest * 1000:.0f} ms, peak {peak_bytes() / 1e6:.0f} MB")
    sys.exit(peak_bytes() > PEAK_BYTES)
