// The input of a narrow matmul as int8: written by stage_narrow.cu, copied as it lies by matmul_narrow.cu.
//
// It is cut into steps of four slices. A step holds the four of each of `padded_tokens` in turn.
#pragma once
#include "linear.cuh"

constexpr int NARROW_STEP_COLUMNS = 1024, STAGE_NARROW_THREADS = 128, STAGE_NARROW_REGISTERS = 32;

// Eight units of one token, weighed by the norm but not yet divided. Past the last column or token, zeros.
// Its size is an odd multiple of 16 bytes, which spreads a step over the banks.
struct alignas(16) StagedSlice {
    u32 quants[64];
    float scale_and_sum[16];
    float squares[4];  // All the same.
};
