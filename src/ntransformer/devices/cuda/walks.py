"""The paths along which the recurrent kernels take a tree: see `Walk` in step.cuh."""

from functools import lru_cache
from typing import NamedTuple


class Path(NamedTuple):
    nodes: list[int]
    """From a root to a leaf."""
    journaled: int
    """So many are from earlier steps."""
    borrowed: int
    """So many are from earlier steps or earlier paths."""


@lru_cache(256)
def paths(parents: tuple[int, ...], first_new: int) -> tuple[Path, ...]:
    """Each node from `first_new` on is beyond `borrowed` in exactly one."""
    found = []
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
        found.append(Path(nodes[::-1], len(nodes) - len(new), len(nodes) - len(own)))
    return tuple(found)


def most_path_nodes(nodes: int) -> int:
    """In all paths of trees with so many nodes together. The worst is a stem with a fan on top."""
    return nodes**2 // 4 + nodes
