"""Builds plain shared libraries: the CPU kernels and the read queue for ctypes, and the C library.

Each op is compiled once for each instruction set and chosen at run time, so the library runs on
any processor of its architecture. CC, CFLAGS and LDFLAGS are honoured.
"""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

DEVICES = Path("src/ntransformer/devices")
KERNELS = DEVICES / "cpu/kernels"
CAPI = Path("src/ntransformer/capi")
COMPILED_ONCE = ("grids.c", "isa.c", "mailbox.c", "pool.c", "read_queue.c", "engine.c", "worker.c")

# Without -ffp-contract=off, the compiler could fuse one copy of a formula and not another, and a
# row's result would depend on the size of its batch.
FLAGS = [
    *("-std=gnu11", "-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno"),
    *("-fPIC", "-fvisibility=hidden", "-pthread", "-Wall"),
]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"]


def find_compiler() -> list[str]:
    chosen = os.environ.get("CC") or next(filter(shutil.which, ("cc", "gcc", "clang")), None)
    if chosen is None:
        raise CompileError("No C compiler was found. Install gcc or clang, or name one in CC.")
    return shlex.split(chosen)


def buildable_isas(compiler: list[str]) -> dict[str, list[str]]:
    """Each instruction set's flags. An assembler from before 2021 does not know AVX-VNNI."""
    if platform.machine() != "x86_64":
        return {"plain": []}
    probe = subprocess.run(
        [*compiler, "-c", "-x", "assembler", "-", "-o", os.devnull],
        input=b"{vex} vpdpbusd %ymm0, %ymm1, %ymm2\n",
        capture_output=True,
    )
    vnni = {} if probe.returncode else {"avx_vnni": AVX2}
    return {"plain": [], "avx2": AVX2, **vnni, "avx512": AVX512}


def run(command: list[str]) -> None:
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise CompileError(f"{shlex.join(command)} failed: {error}") from error


def install(source: str | Path, target: Path) -> None:
    """Renames into place, since overwriting would crash a process that has the library loaded."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{os.getpid()}.{target.name}")
    shutil.copy(source, partial)
    partial.replace(target)


class AnyPython(bdist_wheel):
    """No library uses Python's C API."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class BuildLibraries(build_ext):
    def run(self) -> None:
        # In a checkout, the library's place does not tell which Python has the dependencies.
        checkout = self.inplace or self.editable_mode
        python = json.dumps(sys.executable, ensure_ascii=False)
        c_library.extra_compile_args = [f"-DCHECKOUT_PYTHON={python}"] if checkout else []
        super().run()

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_suffix(".so"))

    def copy_file(self, infile, outfile, *args, **kwargs):
        install(infile, Path(outfile))
        return outfile, True

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        newest = max(Path(path).stat().st_mtime for path in [*ext.sources, *ext.depends, __file__])
        fresh = not self.force and target.exists() and target.stat().st_mtime > newest
        # The C library is always built: it takes a second, and a checkout's must not reach a wheel.
        if fresh and ext is not c_library:
            return
        compiler = find_compiler()
        flags = [*FLAGS, *ext.extra_compile_args, *shlex.split(os.environ.get("CFLAGS", ""))]
        isas = buildable_isas(compiler)
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
            commands = [
                [*compiler, *flags, *isas[isa], f"-DISA_{isa}", "-c", str(source), "-o", output]
                for source in map(Path, ext.sources)
                for isa in (["plain"] if source.name in COMPILED_ONCE else isas)
                for output in [f"{folder}/{source.stem}.{isa}.o"]
            ]
            list(pool.map(run, commands))
            objects, linked = [command[-1] for command in commands], f"{folder}/{target.name}"
            link_flags = [*ext.extra_link_args, *shlex.split(os.environ.get("LDFLAGS", ""))]
            run([*compiler, "-shared", "-pthread", *objects, "-lm", *link_flags, "-o", linked])
            install(linked, target)


kernels = Extension(
    "ntransformer.devices.cpu.libkernels",
    sources=sorted(map(str, KERNELS.glob("*.c"))),
    depends=sorted(map(str, [*KERNELS.glob("*.h"), DEVICES / "codebooks.h"])),
)
read_queue = Extension(
    "ntransformer.storage.libread_queue", sources=["src/ntransformer/storage/read_queue.c"]
)
c_library = Extension(
    "ntransformer.capi.libntransformer",
    sources=sorted(map(str, CAPI.glob("library/*.c"))),
    depends=sorted(map(str, CAPI.glob("*/*.h"))),
    extra_link_args=["-ldl", "-Wl,-soname,libntransformer.so"],
)
setup(
    ext_modules=[kernels, read_queue, c_library],
    cmdclass={"build_ext": BuildLibraries, "bdist_wheel": AnyPython},
)
