// matmul.cu for unquantized weights, in TF32: as precise as F16, with the range of F32.
// Layout: W row-major in TYPE; X row-major in F32. A lane takes 8 adjacent columns of both, which
//         reorders the sum but lets every load be 16 bytes.
// Split:  2 x 2 warps, each with 64 rows and 32 tokens, reading through L1.
// Needs:  K a multiple of 32.   Limit: L1 bandwidth.
#include "float_formats.cuh"
#include "linear.cuh"

constexpr int ROW_TILES = 4, TOKEN_TILES = 4;

KERNEL(128, 2) matmul_float(BY_VALUE Linear op) {
    await_previous_kernel();
    const Part& part = part_of(op, blockIdx.y);
    const int lane = threadIdx.x % 32, warp = warp_index(), g = lane / 4, t = lane % 4;
    const int row_bytes = op.columns * TYPE::BYTES;
    const int first_fragment = (2 * (blockIdx.y - part.first_block) + warp % 2) * ROW_TILES;
    const int first_token = (2 * blockIdx.x + warp / 2) * 8 * TOKEN_TILES;
    if (first_token >= op.tokens) return;

    float sums[ROW_TILES][TOKEN_TILES][4] = {}, squares[TOKEN_TILES] = {};
    for (int column = 8 * t; column < op.columns; column += 32) {
        float norm[8];
        if (op.norm) load_8(norm, op.norm + column);
        u32 b[TOKEN_TILES][8];
#pragma unroll
        for (int n = 0; n < TOKEN_TILES; n++) {
            float x[8];
            load_8(x, op.src + (u64)least(first_token + 8 * n + g, op.tokens - 1) * op.columns + column);
            if (op.norm) weigh_8(x, norm, squares[n]);
#pragma unroll
            for (int i = 0; i < 8; i++) b[n][i] = round_to_tf32(x[i]);
        }
#pragma unroll
        for (int m = 0; m < ROW_TILES; m++) {
            const Pair pair = fragment_pair(part, first_fragment + m, g);
            float w[2][8];
            TYPE::load(w[0], part.weights + row_offset(part, pair.first, row_bytes) + column * TYPE::BYTES);
            TYPE::load(w[1], second_matrix(part) + row_offset(part, pair.second, row_bytes) + column * TYPE::BYTES);
#pragma unroll
            for (int k = 0; k < 8; k += 2) {
                u32 a[4];
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const float weight = w[i % 2][k + i / 2];
                    a[i] = TYPE::BYTES == 4 ? round_to_tf32(weight) : as_bits(weight);
                }
#pragma unroll
                for (int n = 0; n < TOKEN_TILES; n++) mma_tf32_m16n8k8(sums[m][n], a, b[n][k], b[n][k + 1]);
            }
        }
    }

#pragma unroll
    for (int n = 0; n < TOKEN_TILES; n++) {
        const u32 factor = as_bits(norm_factor(op, sum_lanes<4>(squares[n])));
#pragma unroll
        for (int side = 0; side < 2; side++) {
            const float of_token = as_float(shuffle(factor, 4 * (2 * t + side)));
#pragma unroll
            for (int m = 0; m < ROW_TILES; m++) sums[m][n][side] *= of_token, sums[m][n][2 + side] *= of_token;
        }
    }
#pragma unroll
    for (int m = 0; m < ROW_TILES; m++)
        store_fragments(op, part, first_token + 2 * t, fragment_pair(part, first_fragment + m, g), sums[m]);
}
