"""Removes a model of our cache, with what runs have derived from it."""

import contextlib
import os

from ntransformer.compression import calibration, disk_copy
from ntransformer.errors import StorageError
from ntransformer.formats.gguf.model_file import ModelFile
from ntransformer.sources import removal
from ntransformer.sources.catalog import Listed
from ntransformer.sources.store import glob
from ntransformer.stored import cache_folder, digest


def remove(model: Listed) -> int:
    """The bytes freed. `model` comes from `sources.removal.find_ours`."""
    cache, derived = cache_folder(), []
    # The file behind a link stays, so what was derived from it still serves.
    if not os.path.islink(model.path):  # noqa: PTH114
        derived += glob(cache / disk_copy.FOLDER, f"{digest(model.path.resolve())}-*")
        with contextlib.suppress(StorageError):
            key = calibration.identify(ModelFile(model.files, {}, {}))
            derived += glob(cache / calibration.FOLDER, f"{key}-*")
    return removal.remove(model) + removal.delete(derived)
