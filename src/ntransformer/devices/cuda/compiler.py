"""Turns kernels into machine code with NVRTC, and keeps the results on disk.

We ask for cubin, not PTX, because a driver rejects PTX from a compiler newer than itself.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ntransformer.devices.cuda.gpu import INCLUDE_FOLDERS, KERNEL_FOLDER, Kernel
from ntransformer.errors import DeviceError
from ntransformer.progress import Progress
from ntransformer.stored import atomic_write

CACHE_FOLDER = "kernels-v1"
MOST_THREADS = 6
"""Each compilation takes some 150 MB."""

OPTIONS = ("--std=c++17", "--device-as-default-execution-space")
DIGEST_BYTES = hashlib.sha256().digest_size


def _sources() -> dict[str, bytes]:
    paths = (path for folder in INCLUDE_FOLDERS for path in sorted(folder.iterdir()))
    return {path.name: path.read_bytes() for path in paths if path.suffix in (".cu", ".cuh", ".h")}


def compile_kernel(kernel: Kernel, arch: int) -> bytes:
    """Needs no GPU. `arch` is 86 for sm_86."""
    from cuda.bindings import nvrtc

    # Headers go in by name, so that where the package is installed cannot matter.
    sources, name = _sources(), f"{kernel.name}.cu"
    names = [header.encode() for header in sources]
    options = [*OPTIONS, f"--gpu-architecture=sm_{arch}"]
    options += [f"-D{macro}={value}" for macro, value in kernel.defines]
    try:
        _, program = nvrtc.nvrtcCreateProgram(
            sources[name], b"main.cu", len(names), list(sources.values()), names
        )
    except Exception as error:
        raise DeviceError(
            "The NVRTC compiler could not be loaded. Reinstall ntransformer with its dependencies."
        ) from error
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status:
            log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(
                f"Compiling {KERNEL_FOLDER / name} for sm_{arch} failed. Try a newer NVRTC."
                f"\n{log.decode(errors='replace').rstrip(chr(0)).strip()}"
            )
        cubin = b" " * int(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Compiler:
    """`toolchain` names whatever else a stored cubin depends on."""

    def __init__(self, arch: int, toolchain: str, cache: Path | None) -> None:
        self._arch = arch
        self._folder = None if cache is None else cache / CACHE_FOLDER
        self._base = hashlib.sha256(repr((arch, toolchain, OPTIONS)).encode())
        for source in _sources().values():
            self._base.update(source)
        self._cubins: dict[Kernel, bytes] = {}

    def prepare(self, kernels: Iterable[Kernel], progress: Progress) -> None:
        missing = [kernel for kernel in kernels if self._stored(kernel) is None]
        if not missing:
            return
        progress("compile", 0, len(missing))
        pool = ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1))
        try:
            for done, _ in enumerate(pool.map(self.cubin, missing), 1):
                progress("compile", done, len(missing))
        finally:
            pool.shutdown(cancel_futures=True)

    def cubin(self, kernel: Kernel) -> bytes:
        cubin = self._stored(kernel)
        if cubin is None:
            cubin = self._cubins[kernel] = compile_kernel(kernel, self._arch)
            if path := self._path(kernel):
                # The cache only saves time, so a read-only or full disk is no reason to stop.
                with contextlib.suppress(OSError), atomic_write(path) as file:
                    file.write(hashlib.sha256(cubin).digest() + cubin)
        return cubin

    def _stored(self, kernel: Kernel) -> bytes | None:
        if kernel not in self._cubins and (path := self._path(kernel)):
            with contextlib.suppress(OSError):
                stored = path.read_bytes()
                if hashlib.sha256(stored[DIGEST_BYTES:]).digest() == stored[:DIGEST_BYTES]:
                    self._cubins[kernel] = stored[DIGEST_BYTES:]
        return self._cubins.get(kernel)

    def _path(self, kernel: Kernel) -> Path | None:
        key = self._base.copy()
        key.update(repr(kernel).encode())
        return self._folder and self._folder / f"{kernel.name}-{key.hexdigest()[:24]}.bin"
