"""A killed run leaves no partial file, at the latest after the next."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from ntransformer import stored
from ntransformer.stored import atomic_write

WRITER = """
import sys
from pathlib import Path
from ntransformer import stored
if sys.argv[2] == "named":
    stored._open_nameless = lambda *_: None
with stored.atomic_write(Path(sys.argv[1])) as file:
    file.write(b"theirs")
    print(flush=True)
    input()
"""
SYNTH = """
import os, sys
from ntransformer.cli.main import main
os.pwrite = lambda *_: os.kill(os.getpid(), int(os.environ["SIGNAL"]))
main()
"""


@contextmanager
def writing(path, manner):
    command = [sys.executable, "-c", WRITER, path, manner]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


def write(path):
    with atomic_write(path) as file:
        file.write(b"ours")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def nameless(tmp_path):
    if (descriptor := stored._open_nameless(tmp_path, 0o600)) is None:
        pytest.skip("this file system has no nameless files")
    os.close(descriptor)


def test_a_kill_leaves_only_the_earlier_file(tmp_path, nameless):
    write(tmp_path / "a")
    with writing(tmp_path / "a", "nameless"):
        pass
    assert names(tmp_path) == ["a"] and (tmp_path / "a").read_bytes() == b"ours"


def test_where_files_need_a_name_the_next_write_clears_the_dead_and_spares_the_living(tmp_path):
    with writing(tmp_path / "living", "named") as living:
        with writing(tmp_path / "dead", "named"):
            assert len(names(tmp_path)) == 2
        write(tmp_path / "next")
        living.communicate(b"\n")
    assert names(tmp_path) == ["living", "next"]
    assert (tmp_path / "living").read_bytes() == b"theirs"


def test_what_an_earlier_release_left_goes_and_other_programs_files_stay(tmp_path):
    others = ["film.0123abcd.partial", "m.gguf.part", "m.gguf.part1of2", "x.0123456789ab.part"]
    for name in ["m.gguf.0123abcd.partial", "m.0123456789ab.part", *others]:
        (tmp_path / name).touch()
    write(tmp_path / "m.gguf")
    assert names(tmp_path) == sorted(["m.gguf", *others])


@pytest.mark.load
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_synth(tmp_path, nameless, number):
    words = ["synth", "--shape", "smollm2-135m", "--layers", "1", "-o", tmp_path / "m.gguf"]
    environment = os.environ | {"SIGNAL": str(number.value)}
    assert subprocess.call([sys.executable, "-c", SYNTH, *words], env=environment) == -number
    assert names(tmp_path) == []
