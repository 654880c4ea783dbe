import mmap
import re
from pathlib import Path

import pytest

from ntransformer.storage.memory import FAULT_PIECE, HostBuffer, fault_in


def resident_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.parametrize("skip", [0, 100])
def test_faulting_in_gives_pages_and_changes_no_byte(skip):
    buffer = HostBuffer(3 * FAULT_PIECE + mmap.PAGESIZE)
    buffer.array[:FAULT_PIECE] = 7
    before = resident_bytes()
    fault_in(buffer.address + skip, buffer.nbytes - skip)
    assert resident_bytes() - before > 1.5 * FAULT_PIECE
    assert (buffer.array[:FAULT_PIECE] == 7).all() and not buffer.array[FAULT_PIECE:].any()
