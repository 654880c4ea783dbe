// dst = for each head, the end of its part of src, and the start of it times the head's own matrix.
// Split:  a block per head, HEAD_ROWS outputs and HEAD_TOKENS tokens, whose inputs lie in shared
//         memory. Four lanes share an output, and take turns at its units of 32 columns.
// Limit:  latency for a few tokens, and F32 arithmetic for many.
#if IS_FLOAT
#include "float_formats.cuh"
#else
#include "formats.cuh"
#endif

constexpr int HEAD_ROWS = 64, HEAD_TOKENS = 8, THREADS = 4 * HEAD_ROWS;

// Of a unit's inputs, so that the four lanes read different banks.
constexpr int HEAD_UNIT_FLOATS = 260;
static_assert(HEAD_UNIT_FLOATS == 32 * HEAD_TOKENS + 4);

struct HeadLinear {
    const float* src;
    const u8* weight;
    float* dst;
    int rows;  // Of a head's matrix.
    int columns;
    int passed;
    int tokens;
};

KERNEL(THREADS, 2) head_linear(BY_VALUE HeadLinear op) {
    const int heads = gridDim.y, head = blockIdx.y, units = op.columns / 32;
    const int first = blockIdx.z * HEAD_TOKENS, tokens = least(HEAD_TOKENS, op.tokens - first);
    float* inputs = (float*)shared_memory();
#if !IS_FLOAT
    const Table table = fill_table<TYPE, THREADS>((u8*)(inputs + units * HEAD_UNIT_FLOATS));
#endif
    await_previous_kernel();
    allow_next_kernel();
    const auto dst_of = [&](int token) { return op.dst + ((u64)(first + token) * heads + head) * (op.passed + op.rows); };
    for (int column = threadIdx.x; column < op.columns + op.passed; column += THREADS) {
#pragma unroll
        for (int token = 0; token < HEAD_TOKENS; token++) {
            const float x = token < tokens ? op.src[((u64)(first + token) * heads + head) * (op.columns + op.passed) + column] : 0;
            if (column < op.columns) inputs[column / 32 * HEAD_UNIT_FLOATS + column % 32 * HEAD_TOKENS + token] = x;
            else if (token < tokens && blockIdx.x == 0) dst_of(token)[column - op.columns] = x;
        }
    }
    sync_block();

    const int row = blockIdx.x * HEAD_ROWS + threadIdx.x / 4, first_unit = (head * op.rows + least(row, op.rows - 1)) * units;
    float sums[HEAD_TOKENS] = {};
    for (int unit = threadIdx.x % 4; unit < units; unit += 4) {
#if !IS_FLOAT
        const TYPE::Block block{op.weight, (first_unit + unit) / TYPE::UNITS * TYPE::BYTES};
        const Scales scales = TYPE::scales(block, unit % TYPE::UNITS);
#endif
#pragma unroll
        for (int eighth = 0; eighth < 4; eighth++) {
            float w[8];
#if IS_FLOAT
            TYPE::load(w, op.weight + ((u64)(first_unit + unit) * 32 + 8 * eighth) * TYPE::BYTES);
#else
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const i8 code = TYPE::word(block, unit % TYPE::UNITS, 2 * eighth + i / 4, table) >> i % 4 * 8;
                w[i] = fmaf(code, scales.scale[eighth / 2], scales.offset[eighth / 2]);
            }
#endif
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
        if (threadIdx.x % 4 == token % 4 && token < tokens && row < op.rows) dst_of(token)[op.passed + row] = sum;
    }
}
