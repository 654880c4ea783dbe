"""How far a right kernel may be from float64, worked out from the roundings it is allowed.

Independent roundings add as variances. A sum of uniform errors strays beyond SIGMAS deviations
with a chance below 2·exp(-SIGMAS² / 2), which is 5e-11.
"""

import numpy as np

from ntransformer.formats import quant
from ntransformer.program.ops import Activation
from tests.support import reference

SIGMAS = 7
F32_ROUNDING = 2.0**-24
F16_ROUNDING = 2.0**-11
TF32_TRUNCATION = 2.0**-10

TF32_FROM_ROWS = 2
"""With fewer rows than this, the GPU must multiply in full F32."""

OFFSET_TYPES = (quant.Q4_1, quant.Q5_1, quant.Q2_K, quant.Q4_K, quant.Q5_K, quant.IQ1_S)
"""Their product has a second term: each block's offset times the sum of its activations."""


def activation_block(target, type):
    """The most activations that may share one int8 scale."""
    return 32 if target.is_cuda else max(32, type.block_size)


def block_peaks(values, block):
    """For each value, the largest magnitude in its block."""
    return np.abs(values).reshape(len(values), -1, block).max(-1).repeat(block, axis=1)


def int8_variance(values, block):
    return (block_peaks(values, block) / 127) ** 2 / 12


def product(target, type, x, w, exact=False):
    """For x @ w.T. `exact` says that int8 holds x without loss."""
    # Where there is an offset, the terms that are summed are as large as the block's peak.
    peaks = np.abs(w) if type.is_float else block_peaks(w, 32)
    summing = (16 + np.sqrt(w.shape[1])) * F32_ROUNDING * (np.abs(x) @ peaks.T)
    variance = np.zeros_like(summing)
    if not type.is_float and not exact:
        variance += int8_variance(x, activation_block(target, type)) @ (w * w).T
    if target.is_cuda and len(x) >= TF32_FROM_ROWS:
        both_factors = 2 * TF32_TRUNCATION**2 / 3
        if type.is_float:
            variance += both_factors * ((x * x) @ (w * w).T)
        elif type in OFFSET_TYPES:
            block = 16 if type == quant.Q2_K else 32
            sums = x.reshape(len(x), -1, block).sum(-1)
            variance += both_factors * (sums**2 @ (peaks[:, ::block] ** 2).T)
    return summing + SIGMAS * np.sqrt(variance)


def combined(op, products, tolerances, result):
    """For `reference.combine`, from the tolerances of the products."""
    if not op.activation:
        return np.hstack(tolerances) * op.scale + 2 * F32_ROUNDING * np.abs(result)
    return activated(op.activation, products, tolerances) + 16 * F32_ROUNDING * np.abs(result)


def activated(activation, products, tolerances):
    """For `reference.activate`, from the tolerances of the gate and its value."""
    (gate, up), (gate_error, up_error) = products, tolerances
    steepest = 1.13 if activation == Activation.GELU else 1.1
    added = activation == Activation.CLAMPED
    opened = np.abs(reference.activate(activation, gate, 1 - added))
    return steepest * gate_error * (np.abs(up) + added + up_error) + opened * up_error


def attention(kv_type, queries, keys, values, seen, scale, sinks=-np.inf):
    """For `reference.attend`. Q, K, V and the weights may be F16, and with q8_0 Q, K and V int8."""
    weights = reference.attention_weights(queries, keys, seen, scale, sinks)
    out = weights @ values
    q_variance, k_variance = ((F16_ROUNDING * x) ** 2 / 3 for x in (queries, keys))
    variance = np.zeros_like(out)
    if kv_type == "q8_0":
        q_variance += int8_variance(queries, 32)
        k_variance += int8_variance(keys, 32)
        variance += weights**2 @ int8_variance(values, 32)
    # An error e in token j's score moves the result by e · weight[j] · (values[j] - out).
    pull = weights**2 * scale**2 * (queries**2 @ k_variance.T + q_variance @ (keys**2).T)
    variance += np.abs(pull @ values**2 - 2 * out * (pull @ values) + out**2 * pull.sum(1)[:, None])
    # Equal values round alike, so these count in full: V, its scale and the weight.
    rounding = 3 * F16_ROUNDING * (weights @ np.abs(values))
    # Below F16's normal range the error is absolute.
    underflow = 2.0**-25 * (1 + weights.max(1)[:, None] * (seen @ np.abs(values)))
    return SIGMAS * np.sqrt(variance) + rounding + underflow


def assert_within(actual, expected, tolerance, case=""):
    """Says which rows and columns are wrong, since their pattern points to the bug."""
    __tracebackhide__ = True
    assert actual.shape == expected.shape, case
    wrong = ~(np.abs(actual - expected) <= tolerance)
    if not wrong.any():
        return
    tolerance = np.broadcast_to(tolerance, wrong.shape)
    examples = "".join(
        f"\n  [{row}, {column}] is {actual[row, column]:.7g}, "
        f"not {expected[row, column]:.7g} ± {tolerance[row, column]:.2g}"
        for row, column in np.argwhere(wrong)[:6]
    )
    raise AssertionError(
        f"{case}: {wrong.sum()} of {wrong.shape} wrong, {(~np.isfinite(actual)).sum()} not finite"
        f"\n  rows {_runs(wrong.any(1))}\n  columns {_runs(wrong.any(0))}{examples}"
    )


def _runs(flags):
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    runs = [f"{start}-{stop - 1}" if stop > start + 1 else f"{start}" for start, stop in edges]
    return " ".join(runs[:20]) + (" ..." if len(runs) > 20 else "")
