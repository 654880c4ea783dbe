"""The compiled kernels, and the structs and limits that they declare."""

import ctypes
import functools
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

from ntransformer.devices.structs import Structs
from ntransformer.errors import DeviceError

PATH = Path(__file__).with_name("libkernels.so")
ISAS = ("plain", "avx2", "avx-vnni", "avx512")
"""From the slowest to the fastest."""

HEADER = Path(__file__).with_name("kernels") / "arguments.h"
C = Structs([HEADER])


@functools.cache
def load(path: Path = PATH) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise DeviceError(
            f"The CPU kernels cannot be loaded ({error}). Install the package again with gcc or "
            "clang at hand, or run `python setup.py build_ext --inplace` in a checkout."
        ) from error
    library.nt_pool_open.argtypes = (c_int, c_size_t)
    library.nt_pool_open.restype = c_void_p
    library.nt_pool_close.argtypes = (c_void_p,)
    library.nt_pool_close.restype = None
    step, call, cursor = map(ctypes.POINTER, (C.Step, C.Call, C.Cursor))
    library.nt_run.argtypes = (step, call, c_int, cursor, c_int64)
    library.nt_run.restype = c_bool
    library.nt_serve.argtypes = (step, ctypes.POINTER(C.Server), ctypes.POINTER(C.Served))
    library.nt_serve.restype = ctypes.c_uint32
    return library


def symbol(name: str, isa: str) -> str:
    return f"nt_{name}_{isa.replace('-', '_')}"


def supported_isas() -> tuple[str, ...]:
    """The instruction sets that were built and that this machine can run, the fastest last."""
    built = (isa for isa in ISAS if hasattr(load(), symbol("linear", isa)))
    return tuple(isa for isa in built if getattr(load(), symbol("supports", isa))())
