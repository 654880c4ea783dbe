"""Opens a model by its name without downloading or converting its weights."""

import contextlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from ntransformer.errors import ModelError
from ntransformer.formats.gguf.model_file import (
    MAX_SHARDS,
    ModelFile,
    from_headers,
    metadata_of,
    open_model,
    read_metadata,
)
from ntransformer.progress import Progress, silent
from ntransformer.sources import hub_names, resolve, store
from ntransformer.sources.resolve import Name

if TYPE_CHECKING:
    from ntransformer.sources.hub import Revision

AT_ONCE = 8
"""A header takes several round trips, so the time is the hub's latency and not its rate."""


@dataclass(frozen=True, slots=True)
class _Published:
    revision: "Revision"
    shards: list[str]


@dataclass(frozen=True, slots=True)
class _Unconverted:
    checkpoint: "Path | Revision"
    type: str


class Outlines:
    """A model that is on the disk is opened as it is. The hub is asked once for each repository."""

    def __init__(self, progress: Progress = silent) -> None:
        self._progress, self._models = progress, store.models_folder()
        self._revisions: dict[str, Revision] = {}
        self._faults: dict[tuple[str, str], ModelError] = {}

    def open(self, model: Name) -> ModelFile:
        match self._locate(model):
            case _Published(revision, shards):
                from ntransformer.sources.hub_headers import gguf_header, kept_header

                self.fetch_headers(revision, shards)
                for shard in shards:
                    if fault := self._faults.get((revision.repo, shard)):
                        raise fault
                headers = (gguf_header(revision, shard) for shard in shards)
                file = from_headers(headers, tuple(kept_header(revision, n) for n in shards))
                return replace(file, outline_of=PurePosixPath(shards[0]).name)
            case _Unconverted(checkpoint, type):
                from ntransformer.sources import conversion_outline

                if isinstance(checkpoint, Path):
                    return conversion_outline.outline_of_folder(checkpoint, type)
                return conversion_outline.outline_of_repository(checkpoint, type)
            case path:
                return open_model(path)

    def vocabulary(self, model: Name) -> Mapping[str, object]:
        """Metadata with the tokenizer's keys, even if the tensors are of no use."""
        match self._locate(model):
            case _Published(revision, shards):
                from ntransformer.sources.hub_headers import gguf_header

                return metadata_of(gguf_header(revision, shards[0]))
            case _Unconverted(checkpoint):
                from ntransformer.sources.conversion_outline import vocabulary_of

                return vocabulary_of(checkpoint)
            case path:
                return read_metadata(path)

    def is_on_disk(self, model: Name) -> bool:
        """And needs no conversion."""
        return isinstance(self._locate(model), Path)

    def is_published(self, model: Name) -> bool:
        """As a GGUF that is yet to be downloaded."""
        return isinstance(self._locate(model), _Published)

    def revision(self, repo: str) -> "Revision":
        if repo not in self._revisions:
            from ntransformer.sources.hub import Revision
            from ntransformer.sources.hub_headers import drop_old_headers

            self._revisions[repo] = Revision(repo)
            drop_old_headers(keeping=repo)
        return self._revisions[repo]

    def fetch_headers(self, revision: "Revision", names: list[str]) -> None:
        """Several at once, into the cache. A fault is kept for when its model is opened."""
        from ntransformer.sources.hub_headers import gguf_header, kept_header

        def fetch(name: str) -> None:
            try:
                gguf_header(revision, name)
            except ModelError as error:
                self._faults[revision.repo, name] = error.with_traceback(None)

        names = [name for name in names if (revision.repo, name) not in self._faults]
        names = [name for name in names if not os.path.lexists(kept_header(revision, name))]
        threads = ThreadPoolExecutor(AT_ONCE, "headers")
        try:
            self._progress("headers", 0, len(names))
            for done, _ in enumerate(threads.map(fetch, names), 1):
                self._progress("headers", done, len(names))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _locate(self, model: Name) -> Path | _Published | _Unconverted:
        if model is None:
            model = store.DEFAULT_NAME
        if not (name := resolve.on_the_hub(model)):
            return self._local(resolve.local_path(model))
        if found := resolve.on_disk(*name, self._models):
            return found
        try:
            return self._on_the_hub(*name)
        except ModelError as error:
            return self._local(resolve.kept_instead(error, *name, self._models))

    def _local(self, path: Path) -> Path | _Unconverted:
        if not resolve.is_checkpoint(path):
            return path
        target = resolve.conversion_of_folder(path, self._models)
        return target if resolve.is_whole(target) else _Unconverted(path, "q8_0")

    def _on_the_hub(self, repo: str, quant: str) -> Path | _Published | _Unconverted:
        revision = self.revision(repo)
        if not (shards := hub_names.choose_files(repo, quant, revision.files)):
            type = resolve.type_to_convert(repo, quant)
            target = resolve.conversion_of(repo, quant, self._models)
            return target if resolve.is_whole(target) else _Unconverted(revision, type)
        if len(shards) > MAX_SHARDS:
            raise ModelError(f"{shards[0]} has {len(shards)} shards; the limit is {MAX_SHARDS}.")
        ours = store.repository_folder(repo, self._models)
        for paths in ([ours / shard for shard in shards], list(map(revision.cached, shards))):
            with contextlib.suppress(OSError):
                sizes = [path and path.stat().st_size for path in paths]
                if paths[0] and sizes == [revision.file(shard).size for shard in shards]:
                    return paths[0]
        return _Published(revision, shards)
