"""The library inside a process that is a Python already."""

import contextlib
import ctypes
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_float, c_int, c_void_p
from pathlib import Path

import pytest

import ntransformer
from ntransformer import capi

CALLBACK = ctypes.CFUNCTYPE(c_int, c_char_p, c_void_p)
SAMPLING = (c_char_p, c_int, c_float, c_int, c_float)
SIZES = ("vocab_size", "n_layers", "hidden_size")
SIGNATURES = {
    "destroy": (None,),
    "set_option": (c_int, c_char_p, c_char_p),
    "load": (c_int, c_char_p),
    "generate": (c_void_p, *SAMPLING),
    "stream": (c_int, *SAMPLING, CALLBACK, c_void_p),
    "error": (c_char_p,),
    **dict.fromkeys(SIZES, (c_int,)),
}


class Engine:
    """`engine.load(...)` is `nt_engine_load(engine, ...)`."""

    def __init__(self):
        self._library = ctypes.CDLL(str(Path(capi.__file__).with_name("libntransformer.so")))
        self._library.nt_engine_create.restype = c_void_p
        self.handle = self._library.nt_engine_create()

    def __getattr__(self, name):
        function = self._library[f"nt_engine_{name}"]
        function.restype, *arguments = SIGNATURES[name]
        function.argtypes = [c_void_p, *arguments]
        return lambda *given: function(self.handle, *given)

    def text(self, prompt=b"Hi", max_tokens=8, temperature=0.7, top_k=40, top_p=0.9):
        pointer = self.generate(prompt, max_tokens, temperature, top_k, top_p)
        text = pointer and ctypes.string_at(pointer).decode()
        self._library.nt_free(c_void_p(pointer))
        return text

    def sizes(self):
        return [getattr(self, name)() for name in SIZES]


def children():
    found = set()
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if b"\nPPid:\t%d\n" % os.getpid() in status.read_bytes():
                found.add(status.parent.name)
    return found


def start(engine, path):
    """Returns the id of the engine's process."""
    others = children()
    assert engine.set_option(b"device", b"cpu") == engine.set_option(b"threads", b"1") == 0
    assert engine.load(bytes(path)) == 0, engine.error()
    (pid,) = children() - others
    return int(pid)


@pytest.fixture
def fresh(cache_home):
    engine = Engine()
    yield engine
    engine.destroy()


@pytest.fixture(scope="module")
def engine(tiny, cache_home):
    engine = Engine()
    engine.pid = start(engine, tiny)
    yield engine
    engine.destroy()
    assert not Path(f"/proc/{engine.pid}").exists()


@pytest.fixture(scope="module")
def expect(tiny, cache_home):
    with ntransformer.load(tiny, device="cpu", threads=1) as model:
        yield lambda prompt, **settings: model.generate(prompt, max_tokens=8, **settings).text


def test_text_and_sizes_are_those_of_the_python_api(engine, expect):
    assert engine.text("日本 🦙".encode()) == expect("日本 🦙")
    assert engine.text(b"", 8, 1.5, 5, 0.8) == expect("", temperature=1.5, top_k=5, top_p=0.8)
    assert (engine.sizes(), engine.error()) == ([300, 2, 256], b"")


def test_an_option_holds_until_it_is_restored(engine, expect):
    engine.set_option(b"seed", b"5"), engine.set_option(b"chat", b"true")
    assert engine.text() == expect([{"role": "user", "content": "Hi"}], seed=5)
    engine.set_option(b"seed", None), engine.set_option(b"chat", None)
    assert engine.text() == expect("Hi") != expect("Hi", seed=5)


def test_a_callback_can_stop_the_text_but_not_use_its_engine(engine, expect):
    seen = []

    def take(piece, user):
        seen.append((piece.decode(), user, engine.text(), engine.error()))
        return 1

    assert engine.stream(b"Hi", 50_000, 0.7, 40, 0.9, CALLBACK(take), 1234) == 0
    ((piece, user, inner, error),) = seen
    assert piece and expect("Hi").startswith(piece) and (user, inner) == (1234, None)
    assert b"callback" in error and engine.text() == expect("Hi")


def test_threads_take_turns(engine, expect):
    prompts = [f"Thread {number}" for number in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(engine.text, map(str.encode, prompts))) == list(map(expect, prompts))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (("text", None), b"NULL"),
        (("text", b"caf\xe9"), b"UTF-8"),
        (("text", b"?" * 70000), b"70000 tokens"),
        (("text", b"Hi", -1), b"0 or more"),
        (("text", b"Hi", 8, float("nan")), b"temperature"),
        (("text", b"Hi", 8, 0.7, -1), b"Top-k"),
        (("stream", b"Hi", 8, 0.7, 40, 0.9, CALLBACK(), None), b"NULL"),
        (("load", None), b"NULL"),
        (("set_option", None, b"1"), b"NULL"),
        (("set_option", b"colour", b"red"), b"ctx_size"),
        (("set_option", b"vram", b"lots"), b"23GiB"),
        (("set_option", b"threads", b"1.5"), b"a number"),
        (("set_option", b"chat", b"maybe"), b"0 or 1"),
    ],
)
def test_a_bad_call_says_why_and_changes_nothing(engine, expect, call, cause):
    assert getattr(engine, call[0])(*call[1:]) in (None, -1)
    assert cause in engine.error()
    assert (engine.text(), engine.error()) == (expect("Hi"), b"")


def test_a_null_engine_is_refused(fresh):
    fresh.destroy()
    fresh.handle = None
    assert (fresh.load(b"m.gguf"), fresh.text(), fresh.sizes()) == (-1, None, [0, 0, 0])
    assert b"NULL" in fresh.error()


def test_the_host_outlives_the_engines_process(fresh, tiny, expect, monkeypatch):
    # Settings of the host's that would stop any other Python from starting.
    monkeypatch.setenv("PYTHONHOME", "/absent")
    os.kill(start(fresh, tiny), signal.SIGKILL)
    assert fresh.text() is None and b"signal 9" in fresh.error() and fresh.sizes() == [0, 0, 0]
    assert fresh.text() is None and b"No model is loaded" in fresh.error()
    assert fresh.load(bytes(tiny.parent)) == -1 and b"is a folder" in fresh.error()
    monkeypatch.chdir(tiny.parent)
    assert fresh.load(tiny.name.encode()) == 0 and fresh.text() == expect("Hi")


@pytest.mark.parametrize("python", ["/absent/python", "false"])
def test_a_python_that_cannot_run_the_engine_is_named(fresh, tiny, python, monkeypatch):
    monkeypatch.setenv("NTRANSFORMER_PYTHON", python)
    assert fresh.load(bytes(tiny)) == -1 and b"NTRANSFORMER_PYTHON" in fresh.error()


def test_the_engines_process_does_not_grow(engine):
    def resident_after(calls):
        assert all(engine.text(b"%d" % number) is not None for number in calls)
        return int(Path(f"/proc/{engine.pid}/status").read_text().split("VmRSS:")[1].split()[0])

    before = resident_after(range(20))
    assert resident_after(range(20, 120)) - before < 512
