"""The wheel and the sdist hold what an installed package needs."""

import json
import re
import shlex
import shutil
import site
import subprocess
import sys
import tarfile
import tomllib
import zipfile

import pytest

from tests.release.examples import ROOT, Reader, examples

PACKAGE = ROOT / "src/ntransformer"
COMPILED = re.compile(r"capi/library/.*|storage/.*\.c|devices/cpu/kernels/(?!arguments\.h).*")
"""Sources that the wheel holds only as libraries. Python reads its structs from arguments.h."""


def needed_at_run_time():
    files = (file for file in PACKAGE.rglob("*") if file.is_file())
    names = (str(file.relative_to(PACKAGE)) for file in files if file.suffix not in (".pyc", ".so"))
    return {name for name in names if not COMPILED.fullmatch(name)}


def test_every_data_file_is_declared():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    declared = {
        str(file.relative_to(PACKAGE))
        for package, patterns in settings["package-data"].items()
        for pattern in patterns
        for file in PACKAGE.parent.joinpath(*package.split(".")).glob(pattern)
    }
    assert declared == {name for name in needed_at_run_time() if not name.endswith(".py")}
    assert all(module.with_name("__init__.py").exists() for module in PACKAGE.rglob("*.py"))


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_runs_the_readme_and_c(tiny, tmp_path, cache_home, hub):
    def run(*words, cwd=tmp_path):
        return subprocess.run(words, cwd=cwd, check=True, stdout=subprocess.PIPE).stdout.decode()

    def build(kind, source):
        code = f"from setuptools import build_meta; build_meta.build_{kind}({str(tmp_path)!r})"
        # Optimizing the kernels would take a minute more, and only their packaging is at stake.
        run("env", "CFLAGS=-O0", sys.executable, "-c", code, cwd=source)

    ignored = shutil.ignore_patterns(".*", "*.egg-info", "build", "dist", "*.gguf")
    build("sdist", shutil.copytree(ROOT, tmp_path / "checkout", ignore=ignored))
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith(".so")]
    run("tar", "xf", sdist)
    build("wheel", tmp_path / sdist.name.removesuffix(".tar.gz"))
    (wheel,) = tmp_path.glob("*-py3-none-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {name.removeprefix("ntransformer/") for name in archive.namelist()}
    built = {"capi/libntransformer.so", "devices/cpu/libkernels.so", "storage/libread_queue.so"}
    assert held >= needed_at_run_time() | built

    # The dependencies are borrowed. A folder named in a .pth file does not bring its own, so the
    # checkout stays out of reach.
    new = tmp_path / "café"
    run(sys.executable, "-m", "venv", "--without-pip", new)
    pip = (sys.executable, "-m", "pip", "--python", new / "bin/python")
    run(*pip, "install", "--no-index", "--no-deps", wheel)
    (packages,) = new.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    command = new / "bin/ntransformer"
    flags = ("-p", "Hi", "-n", "32", "-t", "0", "--repeat-penalty", "1", "--json")
    result = json.loads(run(command, "-m", tiny, *flags))
    compiler_flags = run(command, "c-api", "--cflags", "--libs")
    assert str(packages) in compiler_flags and len(result["tokens"]) == 32
    run("cc", ROOT / "examples/generate.c", *shlex.split(compiler_flags))
    assert run(tmp_path / "a.out", tiny, "Hi") == result["text"].replace("\0", "\ufffd") + "\n"

    reader = Reader(tmp_path / "reader", new / "bin", hub)
    for example in examples():
        if example.page == "README.md" and example.language == "python":
            assert reader.python(example.text).strip()
        elif example.page == "README.md" and not example.text.startswith("make"):
            for line in example.commands:
                reader.run(line)
