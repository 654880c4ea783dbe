// The arguments of `HeadLinear`, and its weights as floats.
#pragma once
#if IS_FLOAT
#include "float_formats.cuh"
#else
#include "formats.cuh"
#endif

struct HeadLinear {
    const float* src;
    const u8* weight;
    float* dst;
    int rows;  // Of a head's matrix.
    int columns;
    int passed;
    int tokens;
};

// The block's head, which is its y in the grid.
template <int THREADS>
struct Head {
    const HeadLinear& op;
#if IS_FLOAT
    DEVICE Head(const HeadLinear& op, u8*) : op(op) {}
#else
    const Table table;
    DEVICE Head(const HeadLinear& op, u8* shared) : op(op), table(fill_table<TYPE, THREADS>(shared)) {}
#endif

    DEVICE const float* src(int token) const { return op.src + ((u64)token * gridDim.y + blockIdx.y) * (op.columns + op.passed); }
    DEVICE float* dst(int token) const { return op.dst + ((u64)token * gridDim.y + blockIdx.y) * (op.passed + op.rows); }

    // Eight of a unit's 32. Past the last row it repeats.
    DEVICE void weights(float (&w)[8], int row, int unit, int eighth) const {
        const int at = (blockIdx.y * op.rows + least(row, op.rows - 1)) * (op.columns / 32) + unit;
#if IS_FLOAT
        TYPE::load(w, op.weight + ((u64)at * 32 + 8 * eighth) * TYPE::BYTES);
#else
        const TYPE::Block block{op.weight, at / TYPE::UNITS * TYPE::BYTES};
        const Scales scales = TYPE::scales(block, unit % TYPE::UNITS);
        const float scale = eighth < 2 ? scales.scale[0] : scales.scale[1], offset = eighth < 2 ? scales.offset[0] : scales.offset[1];
#pragma unroll
        for (int i = 0; i < 8; i++)
            w[i] = fmaf((i8)(TYPE::word(block, unit % TYPE::UNITS, 2 * eighth + i / 4, table) >> i % 4 * 8), scale, offset);
#endif
    }
};
