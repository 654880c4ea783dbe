// The input of a many-row matmul as int8: written by stage.cu, copied as it lies by matmul.cu.
//
// It is cut into steps of 128 columns, which are four units. A step holds four planes, each in
// the order that the tensor cores' lanes want.
#pragma once
#include "linear.cuh"

constexpr int STEP_COLUMNS = 128;

// Bytes a token, and where each plane starts when a step holds one token.
constexpr int QUANT_BYTES = 128, PLANE_BYTES = 16;
constexpr int SCALE_PLANE = 128, SUM_PLANE = 144, HALF_SUM_PLANE = 160, STEP_BYTES = 176;

DEVICE u8* staged_step(const Linear& op, int step) { return op.staged + (u64)step * op.padded_tokens * STEP_BYTES; }

// Of 16 bytes. The XOR spreads the 8 rows of an ldmatrix over all banks.
DEVICE int quant_offset(int token, int piece) { return token * QUANT_BYTES + 16 * (piece ^ (token & 7)); }

// In floats. One 16-byte read gives a lane its four tokens out of 16.
DEVICE int scale_index(int token, int unit) {
    return token / 16 * 64 + unit * 16 + (token & 6) * 2 + (token >> 2 & 2) + (token & 1);
}

DEVICE int sum_index(int token, int unit) { return 4 * token + unit; }
