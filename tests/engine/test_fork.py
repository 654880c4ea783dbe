"""A forked child gets an error from its parent's model, ends, and leaves that model working."""

import subprocess
import sys

import pytest

from tests.support.tiny import write_tiny

# In a process of its own, so that the child can end as programs do, by way of the exit handlers.
PROGRAM = """
import asyncio, os, signal, sys, threading
import ntransformer

path, ram = sys.argv[1:]
options = {"device": "cpu", "threads": 2, "ctx_size": 64, "spec": "off"}
model = ntransformer.load(path, ram=ram, **options)
print("streams" if model.plan.disk_bytes else "resident", flush=True)
expected = asyncio.run(model.agenerate("Hi", max_tokens=4)).tokens
stream = model.stream("Ho", max_tokens=40, ignore_eos=True)
next(stream)

# As if another thread were in the middle of a pass.
is_held, is_forked = threading.Event(), threading.Event()


def hold():
    with model._loop._lock, model._loop._stepper.device._pool._lock:
        is_held.set()
        is_forked.wait()


threading.Thread(target=hold).start()
is_held.wait()
if child := os.fork():
    is_forked.set()
    print("status", os.waitpid(child, 0)[1])
    print(model.generate("Hi", max_tokens=4).tokens == expected)
    sys.exit()

signal.alarm(60)
for call in (
    lambda: model.generate("Hi"),
    lambda: model.logits([1]),
    lambda: asyncio.run(model.agenerate("Hi")),
    lambda: next(stream),
):
    try:
        call()
    except ntransformer.InputError as error:
        print("forked" in str(error))
model.close()
with ntransformer.load(path, **options) as own:
    print(own.generate("Hi", max_tokens=4).tokens == expected, flush=True)
"""


@pytest.mark.parametrize(("ram", "tier"), [("5MiB", "streams"), ("64MiB", "resident")])
def test_a_child_neither_hangs_nor_harms_its_parent(tmp_path, cache_home, ram, tier):
    path = write_tiny(tmp_path / "m.gguf", layers=8)
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, path, ram], capture_output=True, text=True
    )
    assert done.stdout.splitlines() == [tier, *["True"] * 5, "status 0", "True"], done.stderr
