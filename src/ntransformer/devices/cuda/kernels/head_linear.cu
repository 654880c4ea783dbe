// dst = for each head, the end of its part of src, and the start of it times the head's own matrix.
// Split:  a block per head, HEAD_ROWS outputs and HEAD_TOKENS tokens, whose inputs lie in shared
//         memory. Four lanes share an output, and take turns at its units of 32 columns.
// Limit:  latency. Many tokens go to head_matmul.cu.
#include "head_linear.cuh"

constexpr int HEAD_ROWS = 64, HEAD_TOKENS = 8, THREADS = 4 * HEAD_ROWS;

// Of a unit's inputs, so that the four lanes read different banks.
constexpr int HEAD_UNIT_FLOATS = 260;
static_assert(HEAD_UNIT_FLOATS == 32 * HEAD_TOKENS + 4);

KERNEL(THREADS, 2) head_linear(BY_VALUE HeadLinear op) {
    const int units = op.columns / 32, first = blockIdx.z * HEAD_TOKENS, tokens = least(HEAD_TOKENS, op.tokens - first);
    float* inputs = (float*)shared_memory();
    const Head<THREADS> head(op, (u8*)(inputs + units * HEAD_UNIT_FLOATS));
    await_previous_kernel();
    allow_next_kernel();
    for (int column = threadIdx.x; column < op.columns + op.passed; column += THREADS) {
#pragma unroll
        for (int token = 0; token < HEAD_TOKENS; token++) {
            const float x = token < tokens ? head.src(first + token)[column] : 0;
            if (column < op.columns) inputs[column / 32 * HEAD_UNIT_FLOATS + column % 32 * HEAD_TOKENS + token] = x;
            else if (token < tokens && blockIdx.x == 0) head.dst(first + token)[column - op.columns] = x;
        }
    }
    sync_block();

    const int row = blockIdx.x * HEAD_ROWS + threadIdx.x / 4;
    float sums[HEAD_TOKENS] = {};
    for (int unit = threadIdx.x % 4; unit < units; unit += 4) {
#pragma unroll
        for (int eighth = 0; eighth < 4; eighth++) {
            float w[8];
            head.weights(w, row, unit, eighth);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                float x[HEAD_TOKENS];
                load_8(x, inputs + unit * HEAD_UNIT_FLOATS + (8 * eighth + i) * HEAD_TOKENS);
#pragma unroll
                for (int token = 0; token < HEAD_TOKENS; token++) sums[token] = fmaf(w[i], x[token], sums[token]);
            }
        }
    }
#pragma unroll
    for (int token = 0; token < HEAD_TOKENS; token++) {
        const float sum = sum_lanes<4>(sums[token]);
        if (threadIdx.x % 4 == token % 4 && token < tokens && row < op.rows) head.dst(first + token)[op.passed + row] = sum;
    }
}
