"""Runs the shipped CUDA kernels on the host, more strictly than a card would.

This checks indexing, arithmetic and the placing of barriers and waits. It says nothing of speed,
nor of memory ordering between blocks, which run one after the other.
"""

from tests.emulation.build import find_compiler
from tests.emulation.gpu import SMALL_CARD, EmulatedGpu, KernelFault

__all__ = ["SMALL_CARD", "EmulatedGpu", "KernelFault", "find_compiler"]
