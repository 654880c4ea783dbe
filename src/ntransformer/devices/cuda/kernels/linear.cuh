// What the kernels of the Linear op have in common: their arguments and their last step.
#pragma once
#include "common.cuh"

// One matrix, or a gate with its `up`, and the blocks of the grid that work on it.
struct Part {
    const u8* weights;
    const u8* up;
    int rows;
    int dst_column;
    int first_block;
    int blocks;
    int is_second_type;  // A launch may mix two types, as Q, K and V often do.
    int padding;
};

struct Linear {
    const float* src;
    const float* norm;
    const float* residual;
    float* dst;
    u8* staged;
    Part parts[3];
    int columns;
    int tokens;
    int dst_width;
    int dst_holds_gate;  // For a gate and an `up` of different types, which take two launches.
    float epsilon;
    int padded_tokens;
};

DEVICE const Part& part_of(const Linear& op, int block) {
    return op.parts[(block >= op.parts[1].first_block) + (block >= op.parts[2].first_block)];
}

// Rows go in pairs: two of one matrix, or the same one of the gate and of `up`.
// Past the last row it repeats, and `store_pairs` drops the result.
struct Pair {
    int first, second;
};

DEVICE u64 row_offset(const Part& part, int row, int row_bytes) {
    return (u64)least(row, part.rows - 1) * row_bytes;
}

DEVICE const u8* second_matrix(const Part& part) { return part.up ? part.up : part.weights; }

DEVICE Pair adjacent_pair(const Part& part, int index) {
    return part.up ? Pair{index, index} : Pair{2 * index, 2 * index + 1};
}

// Rows g and g + 8 of the tensor cores' 16, which end in the same lane.
DEVICE Pair fragment_pair(const Part& part, int fragment, int g) {
    return part.up ? Pair{8 * fragment + g, 8 * fragment + g} : Pair{16 * fragment + g, 16 * fragment + g + 8};
}

DEVICE int pair_count(const Part& part) { return part.up ? part.rows : (part.rows + 1) / 2; }

DEVICE float silu(float x) { return fast_divide(x, 1 + fast_exp2(-1.44269504f * x)); }

DEVICE float norm_factor(const Linear& op, float squares) {
    // Squares that overflow would give a factor of zero, and hide the fault.
    return op.norm ? inverse_sqrt(squares / op.columns + op.epsilon) + squares * 0 : 1;
}

// Stores a pair of rows for each of COUNT tokens. All loads come before the first store: the
// compiler cannot know that `dst` and `residual` are apart, and would wait for each in turn.
template <int COUNT, class TokenOf>
DEVICE void store_pairs(const Linear& op, const Part& part, Pair rows, float (&values)[COUNT][2], TokenOf token_of) {
    const bool stored[2] = {rows.first < part.rows, !part.up && rows.second < part.rows};
    const auto for_each = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const u64 start = (u64)token_of(i) * op.dst_width + part.dst_column;
#pragma unroll
            for (int r = 0; r < 2; r++)
                if (stored[r] && token_of(i) < op.tokens) visit(values[i][r], start + (r ? rows.second : rows.first));
        }
    };
    if (part.up) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) values[i][0] = silu(values[i][0]) * values[i][1];
    } else if (op.residual) {
        for_each([&](float& value, u64 at) { value += op.residual[at]; });
    } else if (op.dst_holds_gate) {
        for_each([&](float& value, u64 at) { value *= silu(op.dst[at]); });
    }
    for_each([&](float& value, u64 at) { op.dst[at] = value; });
}

DEVICE void store_pair(const Linear& op, const Part& part, int token, Pair rows, float first, float second) {
    float values[1][2] = {{first, second}};
    store_pairs(op, part, rows, values, [&](int) { return token; });
}

// A lane's share of a row of tensor-core results: two adjacent tokens out of every 8.
template <int TILES>
DEVICE void store_fragments(const Linear& op, const Part& part, int token, Pair rows, const float (&sums)[TILES][4]) {
    float values[2 * TILES][2];
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) values[i][0] = sums[i / 2][i % 2], values[i][1] = sums[i / 2][2 + i % 2];
    store_pairs(op, part, rows, values, [&](int i) { return token + i / 2 * 8 + i % 2; });
}

// Weighs 8 values of src by the norm and adds their squares to `squares`. The division by the
// root mean square is the same for a whole row, so it is left until later.
DEVICE void weigh_8(float (&v)[8], const float (&norm)[8], float& squares) {
#pragma unroll
    for (int i = 0; i < 8; i++) squares = fmaf(v[i], v[i], squares), v[i] *= norm[i];
}
