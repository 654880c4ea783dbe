"""Learns the size of a file's vocabulary without the tenths of a second that its header takes."""

import struct
from pathlib import Path

PEEK_BYTES = 64 << 10

_KEY = b"tokenizer.ggml.tokens"
_ARRAY_OF_STRINGS = struct.pack("<Q", len(_KEY)) + _KEY + struct.pack("<II", 9, 8)


def vocabulary_size(path: Path) -> int | None:
    """A hint for sorting files out, which nothing has checked. None if it is not near the start."""
    with path.open("rb") as file:
        count = file.read(PEEK_BYTES).partition(_ARRAY_OF_STRINGS)[2][:8]
    return int.from_bytes(count, "little") if len(count) == 8 else None
