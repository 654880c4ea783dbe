import numpy as np
import pytest

from ntransformer.formats.quant import NVFP4, Q4_K, SUPPORTED
from ntransformer.formats.synth.random_blocks import random_rows
from tests.support.reference import decode

each_type = pytest.mark.parametrize("type", SUPPORTED, ids=lambda type: type.name)


@each_type
@pytest.mark.parametrize("std", [0.005, 1.0])
def test_values_have_the_mean_and_spread_asked_for(type, std):
    if type == NVFP4:
        std = max(std, 0.03)  # Its least scale is 2^-9, and files have a multiplier for less.
    data = random_rows(type, 512, 1024, np.random.default_rng(0), std)
    assert (data.dtype, data.shape) == (np.uint8, (512, type.row_bytes(1024)))
    values = decode(type, data)
    assert abs(values.mean()) < 0.03 * std
    assert values.std() == pytest.approx(std, rel=0.05)


@pytest.mark.parametrize("type", [t for t in SUPPORTED if not t.is_float], ids=lambda t: t.name)
def test_every_byte_but_the_scales_takes_every_value(type):
    blocks = random_rows(type, 8192, type.block_size, np.random.default_rng(0))
    variety = np.array([len(np.unique(column)) for column in blocks.T])
    # Only the high bytes of scales are limited; IQ1_M spreads those over two, and NVFP4 has four.
    assert (variety < 256).sum() <= (4 if type == NVFP4 else 2)
    assert variety.min() > 1


def test_rows_must_be_whole_blocks():
    with pytest.raises(ValueError, match="not whole blocks"):
        random_rows(Q4_K, 2, 128, np.random.default_rng(0))
