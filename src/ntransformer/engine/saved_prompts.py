"""The state of prompts, kept in a folder so that a later process need not compute it again."""

import hashlib
import logging
import os
import struct
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ntransformer.cache.sequence_cache import SequenceCache
from ntransformer.cache.snapshots import Snapshot
from ntransformer.compression.calibration import identify
from ntransformer.decoding.loop import Loop
from ntransformer.decoding.sequence import Sequence
from ntransformer.engine.prompt_file import VERSION, PromptFile, Sizes, write_prompt
from ntransformer.errors import StorageError
from ntransformer.formats.gguf.model_file import ModelFile, user_path
from ntransformer.options.loading import Options
from ntransformer.program.batch import PAGE_SIZE
from ntransformer.program.memory import RecurrentLayout
from ntransformer.stored import atomic_write

if TYPE_CHECKING:
    from ntransformer.runtime.runner import Runner

log = logging.getLogger(__name__)

MOST_PROMPTS = 64
"""For one model. A server's clients must not be able to fill the disk."""

STATE_LAYOUT = "0.1.0"
"""Names how devices lay out pages and checkpoints, after the release that first did so. Changing it
orphans every saved prompt."""


class SavedPrompts:
    """`identity` tells of everything that the bytes of a state depend on, bar the tokens."""

    is_durable = True

    def __init__(self, folder: Path, identity: str, loop: Loop, sizes: Sizes) -> None:
        # The loop refers to this, and an unclosed model should go once it is dropped.
        self._folder, self._loop, self._sizes = folder, weakref.proxy(loop), sizes
        self._key = hashlib.sha256(f"{PAGE_SIZE} {identity}".encode()).digest()
        self._stem = self._key.hex()[:16]
        self._files: dict[Path, PromptFile] = {}
        for path in sorted(folder.glob(f"{self._stem}-v*.kv")):
            with self._reading(path):
                self._files[path] = PromptFile.read(path, self._key)
        loop.scheduler.recalls.append(self.recall)
        if self.is_durable and not self._files and any(folder.glob("*.kv")):
            log.warning("No prompt in %s was saved with this model, device and KV type.", folder)

    def recall(self, sequence: Sequence) -> Callable[[SequenceCache], None] | None:
        """The scheduler's `Recall`. A damaged file only costs time."""
        best = self._best(sequence.tokens[: sequence.wanted])
        if best is None or best[0] <= sequence.state.computed:
            return None
        length, path, saved = best

        def restore(cache: SequenceCache) -> None:
            with self._reading(path), path.open("rb") as file:
                snapshot = saved.snapshot(file, length // PAGE_SIZE, self._sizes)
                cache.restore(sequence.tokens, snapshot)

        return restore

    def save(self, tokens: list[int]) -> None:
        """Keeps what can be resumed of a prompt that has just been computed."""
        self._loop.between_steps(lambda cache: self._save(tokens, cache.snapshot(tokens)))

    def _save(self, prompt: list[int], snapshot: Snapshot) -> None:
        length = snapshot.pages * PAGE_SIZE
        if (best := self._best(prompt)) and best[0] >= length:
            return
        if not length:
            log.warning(
                "The prompt was not saved, since none of it can be resumed: it is too short, or "
                "--ram has no room for a checkpoint."
            )
            return
        tokens = np.array(prompt[:length], "<u4")
        outgrown = [
            path
            for path, old in list(self._files.items())
            if old.resumable(tokens) == len(old.tokens)
            and set(old.checkpoints[-1:]) <= set(snapshot.checkpoints)
        ]
        if len(self._files) - len(outgrown) >= MOST_PROMPTS:
            raise StorageError(
                f"The prompt cache already holds {MOST_PROMPTS} prompts for this model. "
                "Delete some of its files, and start again."
            )
        # A prompt that was resumed from a file has only the last of that file's checkpoints.
        for old in outgrown:
            with self._reading(old), old.open("rb") as file:
                pages = len(self._files[old].tokens) // PAGE_SIZE
                start = self._files[old].snapshot(file, pages, self._sizes)
                self._write(tokens, snapshot.inheriting(start), outgrown)
                return
        self._write(tokens, snapshot, outgrown)

    def _write(self, tokens: NDArray[np.uint32], snapshot: Snapshot, outgrown: list[Path]) -> None:
        name = hashlib.sha256(tokens.tobytes()).hexdigest()[:16]
        path = self._folder / f"{self._stem}-v{VERSION}-{name}.kv"
        try:
            with atomic_write(path, durable=self.is_durable, mode=0o600) as file:
                write_prompt(file, self._key, tokens, snapshot, self._sizes)
            self._files[path] = PromptFile.read(path, self._key)
            for old in outgrown:
                self._files.pop(old, None)
                old.unlink(missing_ok=True)
        except OSError as error:
            raise StorageError(
                f"Cannot save the prompt in {self._folder}: {error.strerror}. "
                "Make room, or give --prompt-cache another folder."
            ) from None

    def _best(self, prompt: list[int]) -> tuple[int, Path, PromptFile] | None:
        """The file that spares most of the prompt's tokens, after their number."""
        wanted = np.array(prompt if self._files else [], "<u4")
        found = [
            (saved.resumable(wanted), path, saved) for path, saved in list(self._files.items())
        ]
        return max((each for each in found if each[0]), key=lambda each: each[0], default=None)

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, struct.error) as error:
            reason = "it is damaged" if isinstance(error, struct.error) else error
            log.warning("Not using %s: %s.", path, getattr(error, "strerror", None) or reason)
            self._files.pop(path, None)


def identify_state(file: ModelFile, options: Options, runner: "Runner") -> tuple[str, Sizes]:
    # What a lossy mode computes depends on the placement too, which its description gives.
    lossy = (options.skip_threshold, options.early_exit, runner.plan.losses)
    facts = (STATE_LAYOUT, identify(file), runner.device.name, options.kv_type, lossy)
    layout = RecurrentLayout.of(runner.plan.placement.program)
    sizes = Sizes(runner.executor.pages.layout.page_bytes, layout.slot_bytes)
    return repr(facts), sizes


def prepare_folder(folder: str | os.PathLike[str]) -> Path:
    path = user_path(folder)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(
            f"Cannot use {path} as a folder: {error.strerror}. Give --prompt-cache another."
        ) from None
    return path
