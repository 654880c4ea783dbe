"""The tensor types of GGUF, as block geometry."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class QuantType:
    """A row of a tensor is a run of blocks, each holding `block_size` values in `block_bytes`."""

    name: str
    code: int
    block_size: int
    block_bytes: int

    @property
    def is_float(self) -> bool:
        return self.block_size == 1

    def row_bytes(self, columns: int) -> int:
        return columns // self.block_size * self.block_bytes


F32 = QuantType("F32", 0, 1, 4)
F16 = QuantType("F16", 1, 1, 2)
Q4_0 = QuantType("Q4_0", 2, 32, 18)
Q4_1 = QuantType("Q4_1", 3, 32, 20)
Q5_0 = QuantType("Q5_0", 6, 32, 22)
Q5_1 = QuantType("Q5_1", 7, 32, 24)
Q8_0 = QuantType("Q8_0", 8, 32, 34)
Q2_K = QuantType("Q2_K", 10, 256, 84)
Q3_K = QuantType("Q3_K", 11, 256, 110)
Q4_K = QuantType("Q4_K", 12, 256, 144)
Q5_K = QuantType("Q5_K", 13, 256, 176)
Q6_K = QuantType("Q6_K", 14, 256, 210)
IQ2_XXS = QuantType("IQ2_XXS", 16, 256, 66)
IQ2_XS = QuantType("IQ2_XS", 17, 256, 74)
IQ3_XXS = QuantType("IQ3_XXS", 18, 256, 98)
IQ1_S = QuantType("IQ1_S", 19, 256, 50)
IQ4_NL = QuantType("IQ4_NL", 20, 32, 18)
IQ3_S = QuantType("IQ3_S", 21, 256, 110)
IQ2_S = QuantType("IQ2_S", 22, 256, 82)
IQ4_XS = QuantType("IQ4_XS", 23, 256, 136)
IQ1_M = QuantType("IQ1_M", 29, 256, 56)
BF16 = QuantType("BF16", 30, 1, 2)
MXFP4 = QuantType("MXFP4", 39, 32, 17)
NVFP4 = QuantType("NVFP4", 40, 64, 36)
Q1_0 = QuantType("Q1_0", 41, 128, 18)
Q2_0 = QuantType("Q2_0", 42, 64, 18)
F8_E4M3 = QuantType("F8_E4M3", 43, 1, 1)
"""Only for a table whose rows the host looks up."""

SUPPORTED = (
    *(F32, F16, BF16),
    *(Q1_0, Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0),
    *(Q2_K, Q3_K, Q4_K, Q5_K, Q6_K),
    *(IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS),
    *(MXFP4, NVFP4),
)
"""The types that both devices multiply."""
