"""Writes devices/codebooks.h, the fixed tables of the IQ and MXFP4 types, from `gguf`'s copies.

Run it as `python scripts/make_codebooks.py`.
"""

import textwrap
from pathlib import Path

import numpy as np
from gguf import quants
from numpy.typing import ArrayLike

HEADER = Path(__file__).resolve().parents[1] / "src/ntransformer/devices/codebooks.h"

PREAMBLE = """\
// Written by scripts/make_codebooks.py: do not edit.
// The tables are part of the GGUF format, and are taken from the `gguf` package
// (MIT licence, copyright the ggml authors).
// For C and CUDA alike: the includer defines TABLE as the arrays' storage class.
// In every word, the first value is in the low byte.
#pragma once
"""

GRIDS = (
    ("iq2_xxs_grid", quants.IQ2_XXS, "8 unsigned magnitudes"),
    ("iq2_xs_grid", quants.IQ2_XS, "8 unsigned magnitudes"),
    ("iq2_s_grid", quants.IQ2_S, "8 unsigned magnitudes"),
    ("iq3_xxs_grid", quants.IQ3_XXS, "4 unsigned magnitudes"),
    ("iq3_s_grid", quants.IQ3_S, "4 unsigned magnitudes"),
    ("iq1_grid", quants.IQ1_S, "8 signed bytes, each -1, 0 or 1"),
)


def words(values: ArrayLike, word_bytes: int) -> list[str]:
    packed = np.asarray(values).astype(np.int8).ravel().view(f"<u{word_bytes}")
    return [f"0x{word:0{2 * word_bytes}x}" for word in packed.tolist()]


def macros(prefix: str, values: ArrayLike, meaning: str) -> str:
    lines = [f"#define {prefix}_{i} {word}u\n" for i, word in enumerate(words(values, 4))]
    return f"// {meaning}\n{''.join(lines)}"


def table(name: str, grid: ArrayLike, word_bytes: int, meaning: str) -> str:
    entries = words(grid, word_bytes)
    word = "unsigned long long" if word_bytes == 8 else "unsigned int"
    body = textwrap.fill(", ".join(entries) + ",", 200).replace(" ", "")
    return f"// An entry is {meaning}.\nTABLE {word} {name}[{len(entries)}] = {{\n{body}\n}};\n"


def render() -> str:
    parts = [
        PREAMBLE,
        macros("IQ4_VALUES", quants.IQ4_NL.kvalues, "IQ4_NL's and IQ4_XS's 16 signed bytes."),
        macros("MXFP4_VALUES", quants.MXFP4.kvalues, "E2M1's 16 values, doubled, as signed bytes."),
    ]
    for name, quant, meaning in GRIDS:
        quant.init_grid()
        assert quant.grid is not None
        parts.append(table(name, quant.grid, quant.grid_shape[1], meaning))
    return "\n".join(parts)


if __name__ == "__main__":
    HEADER.write_text(render())
