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

// Stores a pair of rows for each of COUNT tokens: two adjacent ones out of every 8, as the tensor
// cores leave them. All loads come before the first store, because the compiler cannot know that
// `dst` and `residual` are apart and would wait for each in turn.
template <int APART, int COUNT>
DEVICE void store_pairs(const Linear& op, const Part& part, int token, Pair rows, float (&values)[COUNT][2]) {
    const int tokens[2] = {rows.first < part.rows ? op.tokens - token : 0,
                           !part.up && rows.second < part.rows ? op.tokens - token : 0};
    const u64 start = (u64)token * op.dst_width + (part.dst_column + rows.first);
    const auto for_each = [&](auto* matrix, auto visit) {
        matrix += start;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const int ahead = i / 2 * 8 + i % 2;
            auto* row = matrix + (u32)(ahead * op.dst_width);
#pragma unroll
            for (int r = 0; r < 2; r++)
                if (ahead < tokens[r]) visit(values[i][r], row[r * APART]);
        }
    };
    if (part.up) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) values[i][0] = silu(values[i][0]) * values[i][1];
    } else if (op.residual) {
        for_each(op.residual, [](float& value, const float& residual) { value += residual; });
    } else if (op.dst_holds_gate) {
        for_each(op.dst, [](float& value, float& gate) { value *= silu(gate); });
    }
    for_each(op.dst, [](float& value, float& dst) { dst = value; });
}

DEVICE void store_pair(const Linear& op, const Part& part, int token, Pair rows, float first, float second) {
    float values[1][2] = {{first, second}};
    store_pairs<1>(op, part, token, rows, values);
}

template <int TILES>
DEVICE void store_fragments(const Linear& op, const Part& part, int token, Pair rows, const float (&sums)[TILES][4]) {
    float values[2 * TILES][2];
#pragma unroll
    for (int i = 0; i < 2 * TILES; i++) values[i][0] = sums[i / 2][i % 2], values[i][1] = sums[i / 2][2 + i % 2];
    store_pairs<8>(op, part, token, rows, values);
}

// Weighs 8 values of src by the norm and adds their squares to `squares`. The division by the
// root mean square is the same for a whole row, so it is left until later.
DEVICE void weigh_8(float (&v)[8], const float (&norm)[8], float& squares) {
#pragma unroll
    for (int i = 0; i < 8; i++) squares = fmaf(v[i], v[i], squares), v[i] *= norm[i];
}
