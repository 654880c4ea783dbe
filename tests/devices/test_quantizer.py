"""Our quantizers, read back by `gguf`."""

from contextlib import closing

import numpy as np
import pytest

from ntransformer.devices.base import READ_PAST_END
from ntransformer.devices.cpu.library import supported_isas
from ntransformer.devices.cpu.quantizer import TARGETS, Quantizer
from ntransformer.formats.quant import F32, Q2_K, Q3_K, Q4_0, Q4_K, SUPPORTED
from ntransformer.formats.synth.random_blocks import random_rows
from ntransformer.formats.tensor import Tensor
from tests.support import reference

# Of normal values, as a share of their square. Rounding between each group's extremes gives
# 0.0061, 0.029, 0.108 and 0.0074.
MOST_ERROR = {Q4_K: 0.0054, Q3_K: 0.0245, Q2_K: 0.088, Q4_0: 0.0069}
each_target = pytest.mark.parametrize("type", TARGETS, ids=lambda type: type.name)


def decode(blocks, type):
    return reference.decode(type, blocks)


def quantize(stored, source_type, type, importance=None, threads=2, isa=None):
    data = np.ascontiguousarray(stored).view(np.uint8)
    columns = data.shape[1] // source_type.block_bytes * source_type.block_size
    memory = np.concatenate([data.ravel(), np.zeros(READ_PAST_END, np.uint8)])
    source = Tensor("m", source_type, (len(data), columns))
    with closing(Quantizer(threads, isa)) as quantizer:
        return quantizer.quantize(source, memory.ctypes.data, type, importance)


def normal(rows, columns):
    return np.random.default_rng(0).standard_normal((rows, columns), np.float32) / 50


def error(found, expected):
    return np.square(found - expected).sum() / np.square(expected).sum()


@each_target
@pytest.mark.parametrize("isa", supported_isas())
def test_the_search_beats_plain_rounding(type, isa):
    values = normal(133, 768)
    assert error(decode(quantize(values, F32, type, isa=isa), type), values) < MOST_ERROR[type]


@pytest.mark.parametrize("source", SUPPORTED, ids=lambda type: type.name)
def test_any_type_can_be_the_source(source):
    stored = random_rows(source, 19, 512, np.random.default_rng(0), 0.05)
    values = decode(stored, source)
    assert error(decode(quantize(stored, source, Q4_K), Q4_K), values) < 0.01


@each_target
def test_a_row_does_not_depend_on_the_others_or_on_the_threads(type):
    values = normal(100, 256)
    together = quantize(values, F32, type, threads=3)
    np.testing.assert_array_equal(quantize(values[37:42], F32, type, threads=1), together[37:42])


@each_target
def test_important_columns_get_the_smaller_errors(type):
    values, importance = normal(64, 512), np.ones(512, np.float32)
    importance[::16] = 100
    plain, weighted = (
        decode(quantize(values, F32, type, given), type)[:, ::16] for given in (None, importance)
    )
    assert error(weighted, values[:, ::16]) < 0.5 * error(plain, values[:, ::16])


@each_target
def test_awkward_rows(type):
    values = normal(8, 256)
    values[0] = 0
    values[1], values[2] = 0.25, -0.25
    values[3], values[4] = np.abs(values[3]), -np.abs(values[4])
    values[5, 77] = 30
    values[6, :128] = 0
    values[7] *= 1e-30
    found = decode(quantize(values, F32, type), type)
    assert not found[0].any() and np.abs(found[7]).max() < 1e-6
    for row in range(1, 7):
        assert error(found[row], values[row]) < 1.5 * MOST_ERROR[type], row


def test_a_width_that_does_not_divide_is_refused():
    with pytest.raises(ValueError, match="576 columns"):
        quantize(normal(2, 576), F32, Q4_K)
