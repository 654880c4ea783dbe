"""How an op's matrices lie together in a tier or in a ring's slot."""

from collections.abc import Iterable

from ntransformer.formats.tensor import Tensor
from ntransformer.program.memory import align

BLOCK = 4096
"""Direct reads start and end on these boundaries, in the file and in memory."""


def lead(tensor: Tensor) -> int:
    """The bytes that a direct read brings along before the tensor's first."""
    return tensor.offset % BLOCK


def footprint(tensors: Iterable[Tensor]) -> int:
    """Room for each tensor's range of the file, rounded outward."""
    return sum(align(lead(tensor) + tensor.nbytes, BLOCK) for tensor in tensors)


def pack(tensors: Iterable[Tensor], base: int, *, on_host: bool) -> dict[str, int]:
    """Each tensor's address. On the host it keeps its place within a block, for direct reads."""
    addresses = {}
    for tensor in tensors:
        addresses[tensor.name] = base + (lead(tensor) if on_host else 0)
        base += footprint((tensor,))
    return addresses
