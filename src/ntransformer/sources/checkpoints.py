"""Finds the checkpoint that `convert` is given: a folder, or a repository to fetch."""

import os
import re
from pathlib import Path

from ntransformer.errors import ModelError
from ntransformer.formats.convert.converter import check_output, convert
from ntransformer.formats.gguf.model_file import user_path
from ntransformer.progress import Progress, silent
from ntransformer.sources import hub
from ntransformer.sources.store import checkpoints_folder, models_folder, writing_to


def convert_checkpoint(
    source: str, out: str | Path, type: str, progress: Progress = silent, overwrite: bool = False
) -> Path:
    check_output(out, type, overwrite)
    folder = user_path(source)
    if os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises where access is denied)
        return convert(folder, out, type, progress, overwrite)
    if os.path.lexists(folder):
        raise ModelError(f"{folder} is a file. Pass the folder that holds the model's config.json.")
    if os.path.lexists(folder.parent) or not re.fullmatch(r"(hf:)?\w[\w.-]*/\w[\w.-]*", source):
        raise ModelError(f"{folder} does not exist. Pass a Hugging Face folder or OWNER/REPO.")
    fetched = fetch_checkpoint(source.removeprefix("hf:"), progress)
    return convert(fetched, out, type, progress, overwrite, name=folder.name)


def fetch_checkpoint(repo: str, progress: Progress = silent) -> Path:
    """It stays in the cache, for conversions to other types."""
    folder = checkpoints_folder(repo, models_folder())
    with writing_to(folder):
        return hub.fetch_safetensors(repo, folder, progress)
