"""The paths along which the recurrent kernels take a tree: see `Walk` in step.cuh."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Path(NamedTuple):
    nodes: list[int]
    """From a root to a leaf."""
    journaled: int
    """So many are from earlier steps."""
    borrowed: int
    """So many are from earlier steps or earlier paths."""


def paths(parents: Sequence[int], first_new: int) -> Iterator[Path]:
    """Each node from `first_new` on is beyond `borrowed` in exactly one."""
    taken: set[int] = set()
    for leaf in reversed(range(first_new, len(parents))):
        if leaf in taken:
            continue
        nodes = [leaf]
        while parents[nodes[-1]] >= 0:
            nodes.append(parents[nodes[-1]])
        new = [node for node in nodes if node >= first_new]
        own = [node for node in new if node not in taken]
        taken.update(own)
        yield Path(nodes[::-1], len(nodes) - len(new), len(nodes) - len(own))


def most_path_nodes(nodes: int) -> int:
    """In all paths of trees with so many nodes together. The worst is a stem with a fan on top."""
    return nodes**2 // 4 + nodes
