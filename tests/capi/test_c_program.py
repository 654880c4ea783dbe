"""Plain C programs, built with the flags that `c-api` prints."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

import ntransformer
from tests.cli.test_oracle import f16  # noqa: F401 - a fixture

HOST = Path(__file__).with_name("host.c")
EXAMPLE = Path(__file__).parents[2] / "examples/generate.c"
PROMPT = "The capital of France is"


@pytest.fixture(scope="module")
def build(cli, tmp_path_factory):
    flags = shlex.split(cli("c-api", "--cflags", "--libs")[0])

    def build(source, *compiler):
        program = tmp_path_factory.mktemp("build") / source.stem
        warnings = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
        subprocess.run([*compiler, *warnings, source, "-o", program, *flags], check=True)
        return program

    return build


def run(*words, status=0):
    """With no cache of freed blocks, glibc's count of the bytes in use is exact."""
    env = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    done = subprocess.run(words, capture_output=True, env=env, cwd="/")
    assert done.returncode == status, done.stderr
    return done.stdout.decode(), done.stderr.decode()


def hundred_rounds(build, model):
    out, err = run(build(HOST, "cc"), model)
    growth, *text, left = out.removesuffix("\n").split("\n")
    assert (growth, left, err) == ("0", "0 0", "")
    return "\n".join(text)


def test_a_hundred_rounds_of_calls_leak_nothing(build, tiny):
    with ntransformer.load(tiny, device="cpu", threads=1) as model:
        expected = model.generate(PROMPT, max_tokens=4, temperature=0).text
    assert hundred_rounds(build, tiny) == expected != ""


def test_the_example_reports_an_error_and_builds_as_c_plus_plus(build, tmp_path):
    out, err = run(build(EXAMPLE, "c++", "-x", "c++"), tmp_path / "absent.gguf", "Hi", status=1)
    assert out == "" and err.startswith("Error: ") and "absent.gguf does not exist" in err


@pytest.mark.oracle
def test_a_real_model(build, f16):  # noqa: F811
    assert "Paris" in hundred_rounds(build, f16)
    assert "Paris" in run(build(EXAMPLE, "cc", "-std=c99"), f16, PROMPT)[0]


def test_the_pkg_config_file_gives_the_same_flags(cli):
    folder = cli("c-api", "--libdir")[0].strip()
    text = (Path(folder) / "ntransformer.pc").read_text()
    for name, value in ("libdir", folder), ("includedir", f"{folder}/include"):
        text = text.replace(f"${{{name}}}", value)
    fields = dict(line.split(": ") for line in text.splitlines() if ": " in line)
    assert fields["Version"] == ntransformer.__version__
    printed = shlex.split(cli("c-api", "--cflags", "--libs")[0])
    assert " ".join(printed) == f"{fields['Cflags']} {fields['Libs']}"
