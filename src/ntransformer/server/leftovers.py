"""Gives back to the system what a closed model has left behind."""

import ctypes
import gc
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8


def use_one_heap() -> None:
    """To be called before any thread starts.

    glibc gives threads heaps of their own, and `sweep` cannot shorten those. Each would grow to
    the most that a load ever took in it. Under the interpreter's lock, sharing one costs little.
    """
    if _GLIBC is not None:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def sweep() -> None:
    """The next model is planned from the memory that is free, so none may be freed late.

    An engine's parts refer to each other, and a tokenizer is many small blocks, which glibc keeps
    unless it is asked.
    """
    gc.collect()
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)
