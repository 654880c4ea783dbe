"""Builds the runtime and the kernels as host libraries, cached on disk by content."""

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".emulation_cache"

COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-march=native", "-fno-exceptions")
RUNTIME_FLAGS = ("-O2", "-fcf-protection=none", "-pthread", "-Wl,--no-as-needed", "-lm", "-ldl")
KERNEL_FLAGS = (
    *("-Og", "-g1", "-fno-strict-aliasing", "-fno-math-errno", "-fvisibility=hidden"),
    *("-fsanitize=alignment,bounds,shift-exponent", "-Werror=return-type"),
    # The runtime, loaded first, brings the C library. Not linking it again saves time.
    *("-nostdlib", "-lgcc"),
)
ADDRESS_FLAGS = ("-fsanitize=address", "--param=asan-use-after-return=0")
INCLUDE = re.compile(r'^\s*#\s*include\s+"([^"]+)"', re.MULTILINE)


class BuildError(Exception):
    pass


def find_compiler():
    return shutil.which("g++")


def has_address_sanitizer():
    return hasattr(ctypes.CDLL(None), "__asan_init")


def build_runtime():
    return _build("runtime", '#include "runtime.cpp"\n', (HERE,), RUNTIME_FLAGS)


def build_kernel(kernel, folders):
    """Our folder is searched first, which is how our ptx.cuh replaces the shipped one."""
    defines = [*kernel.defines, ("EMULATED_KERNEL", kernel.name)]
    flags = [*KERNEL_FLAGS, *(f"-D{name}={value}" for name, value in defines)]
    if has_address_sanitizer():
        flags += ADDRESS_FLAGS
    main = f'#include "{kernel.name}.cu"\n#include "entry.h"\n'
    return _build(kernel.name, main, (HERE, *folders), flags)


@functools.cache
def _compiler_identity():
    """The predefined macros, which tell both the version and the processor."""
    command = [find_compiler(), *COMMON_FLAGS, "-dM", "-E", "-x", "c++", "-"]
    output = subprocess.run(command, input="", capture_output=True, text=True, check=True).stdout
    return sorted(output.splitlines())


def _gather(text, folders, found):
    for name in INCLUDE.findall(text):
        path = next((folder / name for folder in folders if (folder / name).is_file()), None)
        if path is not None and name not in found:
            found[name] = f'#line 1 "{path}"\n{path.read_text()}'
            _gather(found[name], folders, found)
    return found


def _build(name, main, folders, flags):
    sources = _gather(main, folders, {"main.cpp": main})
    digest = hashlib.sha256(repr((sources, flags, _compiler_identity())).encode()).hexdigest()
    library = CACHE / f"{name}-{digest[:20]}.so"
    if library.exists():
        return library
    CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        for file, text in sources.items():
            Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, file).write_text(text)
        command = [find_compiler(), *COMMON_FLAGS, "-I.", "main.cpp", "-o", "built.so", *flags]
        # A preloaded sanitizer would slow the compiler down.
        environment = {**os.environ, "LD_PRELOAD": ""}
        result = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, text=True
        )
        if result.returncode:
            defines = " ".join(flag for flag in flags if flag.startswith("-D"))
            raise BuildError(f"{name} does not build with {defines}:\n{result.stderr[:4000]}")
        Path(folder, "built.so").replace(library)
    return library
