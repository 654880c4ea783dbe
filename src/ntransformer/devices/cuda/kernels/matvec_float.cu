// matvec.cu for unquantized weights. x stays F32.
// Layout: W row-major in TYPE.
// Split:  a warp per pair of rows, lanes across runs of 8 values, x through L1.
//         Each row of the grid does that for TOKENS tokens, or for one choice.
// Needs:  K a multiple of 8.   Limit: VRAM bandwidth.
#include "float_formats.cuh"
#include "linear.cuh"

constexpr int WARPS = 4;

DEVICE void multiply(const Linear& op, const Part& part) {
    const int lane = threadIdx.x % 32, row_bytes = op.columns * TYPE::BYTES;
    const int tokens = TOKENS == 1 ? 1 : op.tokens;
    const Pair pair = adjacent_pair(part, (blockIdx.x - part.first_block) * WARPS + threadIdx.x / 32);
    const u8* rows[2] = {part.weights + row_offset(part, pair.first, row_bytes),
                         second_matrix(part) + row_offset(part, pair.second, row_bytes)};

    constexpr int UNROLL = TOKENS == 1 ? 4 : 1;
    float sums[TOKENS][2] = {}, squares[TOKENS] = {};
#pragma unroll UNROLL
    for (int column = 8 * lane; column < op.columns; column += 256) {
        float w[2][8], norm[8];
#pragma unroll
        for (int r = 0; r < 2; r++) TYPE::load(w[r], rows[r] + column * TYPE::BYTES);
        if (op.norm) load_8(norm, op.norm + column);
#pragma unroll
        for (int token = 0; token < TOKENS; token++) {
            if (token >= tokens) break;
            float x[8];
            load_8(x, op.src + (u64)token * op.columns + column);
            if (op.norm) weigh_8(x, norm, squares[token]);
#pragma unroll
            for (int i = 0; i < 16; i++) sums[token][i % 2] = fmaf(w[i % 2][i / 2], x[i / 2], sums[token][i % 2]);
        }
    }
#pragma unroll
    for (int token = 0; token < TOKENS; token++) {
        if (token >= tokens) break;
        const float factor = norm_factor(op, sum_lanes(squares[token]));
        const float first = sum_lanes(sums[token][0]), second = sum_lanes(sums[token][1]);
        if (lane == 0) store_pair(op, part, token, pair, first * factor, second * factor);
    }
}

KERNEL(32 * WARPS, 4) matvec_float(BY_VALUE Linear op) {
    await_previous_kernel();
    if (!EXPERTS) {
        Linear some = narrowed_to(op, TOKENS * blockIdx.y);
        some.tokens = least(TOKENS, op.tokens - TOKENS * (int)blockIdx.y);
        return multiply(some, part_of(op, blockIdx.x));
    }
    const Part part = part_of_expert(op, expert_of(op, blockIdx.y));
    if (part.weights) multiply(narrowed_to(op, blockIdx.y), part);
}
