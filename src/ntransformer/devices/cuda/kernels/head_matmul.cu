// head_linear.cu for many tokens, on the tensor cores in TF32.
// Layout: a lane takes 8 adjacent columns of a unit, as in matmul_float.cu.
// Split:  a block per head, HEAD_MATMUL_ROWS outputs and HEAD_MATMUL_TOKENS tokens. Each warp has 32
//         of the outputs, and reads the inputs through L1.
// Needs:  a head's part of src to start on a 16-byte boundary.   Limit: decoding the weights.
#include "head_linear.cuh"

constexpr int HEAD_MATMUL_ROWS = 128, HEAD_MATMUL_TOKENS = 64;
constexpr int THREADS = HEAD_MATMUL_ROWS, ROW_TILES = 2, TOKEN_TILES = HEAD_MATMUL_TOKENS / 8;

KERNEL(THREADS, 3) head_matmul(BY_VALUE HeadLinear op) {
    const Head<THREADS> head(op, shared_memory());
    await_previous_kernel();
    sync_block();
    const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
    const int first_row = blockIdx.x * HEAD_MATMUL_ROWS + 32 * warp_index(), first = blockIdx.z * HEAD_MATMUL_TOKENS;
    const int tokens = least(HEAD_MATMUL_TOKENS, op.tokens - first);
#pragma unroll 4
    for (int at = threadIdx.x; blockIdx.x == 0 && at < tokens * op.passed; at += THREADS)
        head.dst(first + at / op.passed)[at % op.passed] = head.src(first + at / op.passed)[op.columns + at % op.passed];
    if (first_row >= op.rows) return;

    float sums[ROW_TILES][TOKEN_TILES][4] = {};
    for (int unit = 0; unit < op.columns / 32; unit++) {
        u32 a[ROW_TILES][4][4];
#pragma unroll
        for (int half = 0; half < 2 * ROW_TILES; half++) {
            float w[8];
            head.weights(w, first_row + 8 * half + g, unit, t);
#pragma unroll
            for (int i = 0; i < 8; i++) a[half / 2][i / 2][i % 2 * 2 + half % 2] = round_to_tf32(w[i]);
        }
#pragma unroll
        for (int n = 0; n < TOKEN_TILES; n++) {
            float x[8];
            load_8(x, head.src(first + least(8 * n + g, tokens - 1)) + 32 * unit + 8 * t);
#pragma unroll
            for (int k = 0; k < 4; k++) {
                const u32 b[2] = {round_to_tf32(x[2 * k]), round_to_tf32(x[2 * k + 1])};
#pragma unroll
                for (int m = 0; m < ROW_TILES; m++) mma_tf32_m16n8k8(sums[m][n], a[m][k], b[0], b[1]);
            }
        }
    }
#pragma unroll
    for (int n = 0; n < TOKEN_TILES; n++)
#pragma unroll
        for (int i = 0; i < 4 * ROW_TILES; i++) {
            const int token = 8 * n + 2 * t + i % 2, row = first_row + i / 2 * 8 + g;
            if (token < tokens && row < op.rows) head.dst(first + token)[op.passed + row] = sums[i / 4][n][i % 4];
        }
}
