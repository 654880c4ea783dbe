"""Gives back to the system what a closed model has left behind."""

import ctypes
import gc

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None)


def sweep() -> None:
    """The next model is planned from the memory that is free, so none may be freed late.

    Weights go with the last reference to them, which cycles hold. A tokenizer is many small blocks
    of glibc's heap, which keeps them unless it is asked.
    """
    gc.collect()
    if _TRIM is not None:
        _TRIM(0)
