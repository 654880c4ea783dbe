"""The former name of `shape`."""

from ntransformer.formats.shape import Shape

__all__ = ["Shape"]
