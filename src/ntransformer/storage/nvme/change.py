"""A change to the machine, which can be shown before it is made."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ntransformer.errors import StorageError


class Change(NamedTuple):
    description: str
    make: Callable[[], None]


def make_all(changes: Iterable[Change]) -> None:
    """Stops at the first that fails."""
    for change in changes:
        try:
            change.make()
        except OSError as error:
            raise StorageError(f"{change.description}: failed ({error}).") from error
