"""Says from a model's header whether it loads."""

import contextlib
import os

from ntransformer.engine.draft_files import is_side_file
from ntransformer.engine.loading import Source
from ntransformer.errors import Error
from ntransformer.formats.gguf.model_file import UnsupportedTypesError
from ntransformer.progress import Progress
from ntransformer.sources.outlines import Outlines


def why_not(path: str | os.PathLike[str]) -> str | None:
    """None if it loads, given the memory. Nothing is converted, and no weight is read."""
    try:
        Source(path, opener=Outlines().open).check_tokenizer()
    except Error as error:
        return str(error)
    return None


def check_worth_fetching(name: str, progress: Progress) -> None:
    """Raises why it would not load. A draft head passes, since it loads beside its model."""
    outlines = Outlines(progress)
    # A conversion refuses what it cannot make before it fetches the weights.
    if outlines.is_published(name):
        with contextlib.suppress(UnsupportedTypesError):
            if is_side_file(outlines.open(name)):
                return
        Source(name, progress, outlines.open).check_tokenizer()
