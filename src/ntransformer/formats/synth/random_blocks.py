"""Random tensors of any type, made as blocks so that no quantizer is needed."""

from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from ntransformer.formats import quant
from ntransformer.formats.quant import QuantType


@dataclass(frozen=True, slots=True)
class _Scales:
    """Apart from its scales, any bytes make a valid block."""

    spread: float
    """The RMS of the decoded values when the scale is 1 and all other bits are random."""
    at: int = 0
    """The offset of the F16 scale."""
    signed: bool = False
    """Quantizers give these scales either sign, which also centres their lopsided ranges."""
    minimum: float = 0.0
    """The second F16, which follows the scale, as the multiple of it that centres the values."""


_SCALES = MappingProxyType(
    {
        quant.Q1_0: _Scales(1.0),
        quant.Q2_0: _Scales(1.22, signed=True),
        quant.Q4_0: _Scales(4.64, signed=True),
        quant.Q4_1: _Scales(4.61, minimum=-7.5),
        quant.Q5_0: _Scales(9.25, signed=True),
        quant.Q5_1: _Scales(9.23, minimum=-15.5),
        quant.Q8_0: _Scales(73.9),
        quant.Q2_K: _Scales(13.9, at=80, minimum=1.5),
        quant.Q3_K: _Scales(43.3, at=108, signed=True),
        quant.Q4_K: _Scales(259.0, minimum=7.5),
        quant.Q5_K: _Scales(527.0, minimum=15.5),
        quant.Q6_K: _Scales(1365.0, at=208, signed=True),
        quant.IQ1_S: _Scales(7.2),
        quant.IQ1_M: _Scales(7.2),
        quant.IQ2_XXS: _Scales(53.1),
        quant.IQ2_XS: _Scales(55.8),
        quant.IQ2_S: _Scales(56.4),
        quant.IQ3_XXS: _Scales(142.0),
        quant.IQ3_S: _Scales(140.0),
        quant.IQ4_NL: _Scales(67.5, signed=True),
        quant.IQ4_XS: _Scales(1246.0, signed=True),
        quant.MXFP4: _Scales(2.93),
        quant.NVFP4: _Scales(2.93),
    }
)

# Scales vary from block to block, so that a kernel which takes the wrong one is caught.
_JITTER = (0.48, 1.44)
_F16_MAX = 65504.0


def random_rows(
    type: QuantType, rows: int, columns: int, rng: np.random.Generator, std: float = 1.0
) -> NDArray[np.uint8]:
    """Bytes of shape [rows, row_bytes] that decode to values of mean about 0 and about `std`."""
    if columns % type.block_size:
        raise ValueError(f"{columns} columns are not whole blocks of {type.name}")
    count = rows * columns // type.block_size
    data = _floats(type, count, rng, std) if type.is_float else _blocks(type, count, rng, std)
    return data.reshape(rows, type.row_bytes(columns))


def _floats(type: QuantType, count: int, rng: np.random.Generator, std: float) -> NDArray[np.uint8]:
    values = rng.standard_normal(count, np.float32)
    values *= std
    if type == quant.BF16:
        return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    return (_f16(values) if type == quant.F16 else values).view(np.uint8)


def _blocks(type: QuantType, count: int, rng: np.random.Generator, std: float) -> NDArray[np.uint8]:
    nbytes = count * type.block_bytes
    words = rng.integers(0, 1 << 64, -(-nbytes // 8), np.uint64)
    blocks = words.view(np.uint8)[:nbytes].reshape(count, type.block_bytes)
    layout = _SCALES[type]
    scales = rng.uniform(*_JITTER, count) * (std / layout.spread)
    if type == quant.MXFP4:
        # Its scale is a power of two, so round up just often enough to keep the variance.
        fraction, exponent = np.frexp(np.maximum(scales, 2.0**-125))
        up = rng.random(count) < (4 * fraction**2 - 1) / 3
        blocks[:, 0] = np.minimum(exponent + 126 + up, 250)
        return blocks

    if type == quant.NVFP4:
        # Unsigned E4M3, whose bits are the top ones of an F16 that is 256 times less.
        scales = rng.uniform(*_JITTER, (count, 4)) * (std / layout.spread)
        blocks[:, :4] = np.clip((_f16(scales / 256).view(np.uint16) + 64) >> 7, 1, 126)
        return blocks

    halves = blocks.view(np.uint16)
    bits = _f16(scales).view(np.uint16)
    if type == quant.IQ1_M:
        # Its scale is scattered over the top nibbles of the last four 16-bit words.
        for nibble, word in enumerate(halves[:, -4:].T):
            word[:] = word & 0x0FFF | bits >> 4 * nibble << 12
        return blocks

    at = layout.at // 2
    halves[:, at] = bits | halves[:, at] & 0x8000 if layout.signed else bits
    if layout.minimum:
        minimums = scales * layout.minimum * rng.uniform(0.9, 1.1, count)
        halves[:, at + 1] = _f16(minimums).view(np.uint16)
    return blocks


def _f16(values: NDArray[np.floating]) -> NDArray[np.float16]:
    return np.asarray(np.clip(values, -_F16_MAX, _F16_MAX), np.float16)
