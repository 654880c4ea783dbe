"""Says from a model's header whether it loads."""

import os

from ntransformer.engine.loading import Source
from ntransformer.errors import Error


def why_not(path: str | os.PathLike[str]) -> str | None:
    """None if it loads, given the memory."""
    if os.path.isdir(path):  # noqa: PTH112
        return "It is a folder."
    try:
        Source(path)
    except Error as error:
        return str(error)
    return None
