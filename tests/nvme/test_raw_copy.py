from contextlib import closing

import pytest

from ntransformer.errors import StorageError
from ntransformer.progress import silent
from ntransformer.storage.nvme.raw_copy import Drive, RawCopy
from tests.nvme.drive import SoftDrive, open_reader


def test_every_byte_is_compared_once_and_a_sample_at_each_load(noise, tmp_path):
    with SoftDrive(noise, lba=3, mdts=0) as drive, closing(open_reader(drive)) as reader:
        copy, fetched = RawCopy(noise, 3, Drive("S", 512, drive.state.blocks)), []

        def check():
            fetched.clear()
            copy.check(lambda at, n: fetched.append(n) or reader.fetch(at, n), tmp_path, silent)
            return sum(fetched)

        def check_with_a_flipped_bit(at, shard):
            drive.disk[at] ^= 1
            with pytest.raises(StorageError, match=f"does not match {noise[shard]}"):
                check()
            drive.disk[at] ^= 1

        check_with_a_flipped_bit(4096 + 17, 0)
        assert check() > copy.nbytes > 20 * check()
        check_with_a_flipped_bit((copy.block(1, 0) - 3) * 512 + 70_000, 1)
        copy.forget(tmp_path)
        assert check() > copy.nbytes


def test_a_model_must_fit_with_its_last_page_whole(noise):
    assert RawCopy(noise[1:], 10, Drive("S", 512, 154)).end == 154
    with pytest.raises(StorageError, match="blocks 11 to 154, and the drive has only 154"):
        RawCopy(noise[1:], 11, Drive("S", 512, 154))
