"""Conversations that memory has no more room for, kept on the disk until their next turn."""

import logging
import shutil
from pathlib import Path

import numpy as np

from ntransformer.cache.sequence_cache import SequenceCache
from ntransformer.engine.saved_prompts import MOST_PROMPTS, SavedPrompts
from ntransformer.errors import StorageError
from ntransformer.program.batch import PAGE_SIZE

log = logging.getLogger(__name__)

FOLDER = "idle-v1"

FEWEST_TOKENS = 1024
"""A shorter text is computed again about as quickly as it is written and read."""

DISK_SHARE = 0.25
"""Of the room that the disk would have without them."""

LAST_CHECKPOINTS = 4
"""A next turn starts at the end of the last prompt or of the last reply."""


class IdlePrompts(SavedPrompts):
    """Nobody has asked for these, so the oldest make way and a failure costs only time."""

    is_durable = False

    def keep(self, cache: SequenceCache, text: list[int]) -> None:
        snapshot = cache.snapshot(text)
        length = snapshot.pages * PAGE_SIZE
        if length < FEWEST_TOKENS or ((best := self._best(text)) and best[0] >= length):
            return
        if self._sizes.checkpoint:
            snapshot = snapshot._replace(checkpoints=snapshot.checkpoints[-LAST_CHECKPOINTS:])
        tokens = np.array(text[:length], "<u4")
        outgrown = [p for p, old in self._files.items() if old.resumable(tokens) == len(old.tokens)]
        nbytes = snapshot.pages * self._sizes.page
        nbytes += len(snapshot.checkpoints) * self._sizes.checkpoint
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            if self._make_room(nbytes):
                self._write(tokens, snapshot, outgrown)
        except (OSError, StorageError) as error:
            log.warning("An idle conversation could not be kept on the disk. %s", error)

    def _make_room(self, nbytes: int) -> bool:
        """Other models' files count, since they share the folder."""
        files: dict[Path, tuple[int, int]] = {}
        for path in self._folder.glob("*.kv"):
            files[path] = (status := path.stat()).st_mtime_ns, status.st_size
        held = sum(size for _, size in files.values())
        most = DISK_SHARE * (shutil.disk_usage(self._folder).free + held)
        if nbytes > most:
            return False
        for count, path in enumerate(sorted(files, key=files.__getitem__)):
            if held + nbytes <= most and len(files) - count < MOST_PROMPTS:
                break
            self._files.pop(path, None)
            path.unlink(missing_ok=True)
            held -= files[path][1]
        return True
