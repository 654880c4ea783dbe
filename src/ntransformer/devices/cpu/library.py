"""The compiled kernels, and the structs of kernels/step.h."""

import ctypes
import functools
from ctypes import c_bool, c_double, c_float, c_int, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

from ntransformer.errors import DeviceError

PATH = Path(__file__).with_name("libkernels.so")
ISAS = ("plain", "avx2", "avx512")
"""From the slowest to the fastest."""


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Step(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "pool staging"),
        ("staging_bytes", c_int64),
        *_fields(c_void_p, "embeddings spans positions picked lists routing"),
        *_fields(c_int32, "span_count rows outputs"),
    )


class Call(ctypes.Structure):
    _fields_ = _fields(c_void_p, "kernel op")


class Cursor(ctypes.Structure):
    _fields_ = _fields(c_int32, "call loop task")


class Norm(ctypes.Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_float))


class Matrix(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "data bias"),
        ("row_bytes", c_int64),
        *_fields(c_int32, "type rows"),
    )


class Embed(ctypes.Structure):
    _fields_ = (
        ("dst", c_void_p),
        ("row_bytes", c_int64),
        *_fields(c_int32, "type width"),
        ("scale", c_float),
    )

    def __init__(self, dst: int, row_bytes: int, type: int, width: int, scale: float = 1) -> None:
        super().__init__(dst, row_bytes, type, width, scale)


class RopeTable(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "dst factors"),
        *_fields(c_double, "base scale ramp_start ramp_end magnitude"),
        ("dims", c_int32),
    )


class Linear(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "dst src residual"),
        ("norm", Norm),
        ("weights", ctypes.POINTER(Matrix)),
        *_fields(c_int32, "weight_count columns width gated per_output"),
        ("scale", c_float),
    )


class Kv(ctypes.Structure):
    _fields_ = (("pages", c_void_p), *_fields(c_int32, "heads head_size quantized"))


class Attention(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "dst qkv angles sinks"),
        ("kv", Kv),
        *_fields(c_int32, "heads rotated window"),
        ("scale", c_float),
    )


class QkNorm(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "dst src"),
        *_fields(Norm, "query_norm key_norm"),
        *_fields(c_int32, "heads kv_heads head_size halves gated"),
    )


class Gate(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "dst src gates"),
        *_fields(c_int32, "width gates_width head_size"),
    )


class Convolve(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "dst src weight states"),
        *_fields(c_int32, "channels src_width taps"),
    )


class DeltaRule(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "dst qkv gates decay decay_bias states"),
        ("norm", Norm),
        *_fields(c_int32, "key_heads heads head_size gates_width"),
    )


class Route(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "dst logits bias"),
        *_fields(c_int32, "experts used layer sigmoid normalized"),
        ("scale", c_float),
    )


class Experts(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "dst src choices directory"),
        ("norm", Norm),
        ("stacks", Matrix * 3),
        *_fields(c_int32, "count used limited"),
        ("limit", c_float),
    )


class CombineExperts(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "dst results choices shared shared_gate residual"),
        *_fields(c_int32, "width used"),
        ("scale", c_float),
    )


class GatherRows(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "dst src"), ("width", c_int32))


class Moves(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "layers slots"), *_fields(c_int32, "layer_count count"))


class Memory(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_int64))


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
    pointer = ctypes.POINTER
    library.nt_run.argtypes = (pointer(Step), pointer(Call), c_int, pointer(Cursor), c_int64)
    library.nt_run.restype = c_bool
    return library


def supported_isas() -> tuple[str, ...]:
    """The instruction sets that this machine can run, the fastest last."""
    checks = {isa: getattr(load(), f"nt_supports_{isa}", None) for isa in ISAS}
    return tuple(isa for isa, check in checks.items() if check is not None and check())
