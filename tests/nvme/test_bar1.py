"""The search for the ring, in a window whose pages are in another order than CUDA's addresses."""

import ctypes

import numpy as np
import pytest

from ntransformer.errors import StorageError
from ntransformer.storage.nvme import bar1
from ntransformer.storage.nvme.bar1 import Bar1, open_bar1
from tests.nvme.fake_host import GPU, gaming_pc

PAGE, GPU_PAGE, START = 4096, 64 << 10, 0x7C_0000_0000


class Card:
    def __init__(self):
        self.vram = np.zeros(64 * GPU_PAGE, np.uint8)
        self.table = np.random.default_rng(0).permutation(64)
        self.window = Bar1(self.vram.view(np.uint64), START, self.upload)
        self.after_upload = lambda: None

    def physical(self, address):
        return int(self.table[address // GPU_PAGE]) * GPU_PAGE + address % GPU_PAGE

    def upload(self, target, source, nbytes):
        for skip in range(0, nbytes, PAGE):
            ctypes.memmove(
                self.vram.ctypes.data + self.physical(target + skip), source + skip, PAGE
            )
        self.after_upload()


@pytest.mark.parametrize("address", [0, 3 * GPU_PAGE + 5 * PAGE])
def test_every_page_is_found(monkeypatch, address):
    monkeypatch.setattr(bar1, "PAGES_AT_ONCE", 100)
    monkeypatch.setattr(bar1, "SEARCH_STEP", 128)
    card, nbytes = Card(), 20 * GPU_PAGE + 3 * PAGE
    expected = [START + card.physical(at) for at in range(address, address + nbytes, PAGE)]
    assert card.window.locate(address, nbytes).tolist() == expected


def test_a_page_that_the_window_does_not_show_is_refused():
    card = Card()
    card.after_upload = lambda: card.vram[card.physical(7 * PAGE) :][:8].fill(0)
    with pytest.raises(StorageError, match="Not every page"):
        card.window.locate(0, 2 * GPU_PAGE)


def test_a_stale_copy_is_not_taken_for_the_ring():
    card = Card()
    card.after_upload = lambda: card.table.put(0, card.table[50])
    with pytest.raises(StorageError, match="Not every page"):
        card.window.locate(0, 2 * GPU_PAGE)


def test_the_window_must_cover_vram_and_stand_still(tmp_path):
    host = gaming_pc(tmp_path)
    gpu = host.device(GPU)
    with pytest.raises(StorageError, match=r"256 of its 24,576 MiB.*Resizable BAR"):
        open_bar1(gpu, 24 << 30, None)
    with pytest.raises(StorageError, match="RMForceStaticBar1=1"):
        open_bar1(gpu, 1 << 20, None)

    host.put("proc/driver/nvidia/params", 'RegistryDwords: "A=2;RMForceStaticBar1=1"')
    (gpu.path / "resource").write_text("0x0 0x0 0x0\n0xe0000000 0xe00fffff 0x0\n")
    vram = np.memmap(gpu.path / "resource1", np.uint8, "w+", shape=1 << 20)
    window = open_bar1(gpu, 1 << 20, lambda to, *rest: ctypes.memmove(vram.ctypes.data + to, *rest))
    assert window.locate(GPU_PAGE, 2 * PAGE).tolist() == [0xE001_0000, 0xE001_1000]
