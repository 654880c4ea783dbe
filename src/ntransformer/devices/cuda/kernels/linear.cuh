// What the kernels of the Linear op have in common: their arguments and their last step.
#pragma once
#include "activation.cuh"

#ifndef EXPERTS
#define EXPERTS 0
#endif

// A macro, since matmul.cu has no register to spare for choosing one.
#ifndef ACTIVATION
#define ACTIVATION SILU
#endif

#ifndef MULTIPLIED
#define MULTIPLIED 0
#endif

// One matrix, or a gate with its `up`, and the blocks of the grid that work on it.
struct Part {
    const u8* weights;
    const u8* up;
    const float* bias;
    const float* up_bias;
    const float* multiplier;
    const float* up_multiplier;
    int rows;
    int dst_column;
    int first_block;
    int blocks;
    int is_second_type;  // A launch may mix two types, as Q, K and V often do.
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
    float scale;

    // For experts. `tokens` then counts choices, each with its row of `dst`.
    const u64* pointer_table;
    const float* choices;
    int* sorted;
    int matrix;  // Gate, up or down.
    int used;
    int choices_per_row;  // Of `src`.
    int tiles;
};

// The choices in order of expert. Each expert's fill whole tiles of places, and -1 stands for none.
struct Sorted {
    int *expert_of_tile, *choice_at, *place_of;
    DEVICE Sorted(const Linear& op)
        : expert_of_tile(op.sorted), choice_at(op.sorted + op.tiles), place_of(choice_at + op.padded_tokens) {}
};

DEVICE int expert_of(const Linear& op, int choice) { return op.choices[choice + choice / op.used * op.used]; }

// Its `weights` are null if the expert is not at hand.
DEVICE Part part_of_expert(const Linear& op, int expert) {
    Part part = op.parts[0];
    part.weights = (const u8*)op.pointer_table[3 * expert + op.matrix];
    if (part.up) part.up = (const u8*)op.pointer_table[3 * expert + 1];
    if (part.bias) part.bias += expert * part.rows;
    if (part.up_bias) part.up_bias += expert * part.rows;
    if (MULTIPLIED && part.multiplier) part.multiplier += expert;
    if (MULTIPLIED && part.up_multiplier) part.up_multiplier += expert;
    return part;
}

// One token or choice as an op of one token.
DEVICE Linear narrowed_to(Linear op, int choice) {
    op.src += (u64)(EXPERTS ? choice / op.choices_per_row : choice) * op.columns;
    if (!EXPERTS && op.residual) op.residual += (u64)choice * op.dst_width;
    op.dst += (u64)choice * op.dst_width;
    op.tokens = 1;
    return op;
}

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

DEVICE const u8* row_of_pair(const Part& part, int index, bool second, int row_bytes) {
    const Pair rows = adjacent_pair(part, index);
    return second ? second_matrix(part) + row_offset(part, rows.second, row_bytes)
                  : part.weights + row_offset(part, rows.first, row_bytes);
}

// Rows g and g + 8 of the tensor cores' 16, which end in the same lane.
DEVICE Pair fragment_pair(const Part& part, int fragment, int g) {
    return part.up ? Pair{8 * fragment + g, 8 * fragment + g} : Pair{16 * fragment + g, 16 * fragment + g + 8};
}

DEVICE int pair_count(const Part& part) { return part.up ? part.rows : (part.rows + 1) / 2; }

DEVICE float norm_factor(const Linear& op, float squares) {
    // Squares that overflow would give a factor of zero, and hide the fault.
    return op.norm ? inverse_sqrt(squares / op.columns + op.epsilon) + squares * 0 : 1;
}

// Stores a pair of rows for each of COUNT tokens: two adjacent ones out of every 8, as the tensor
// cores leave them. All loads come before the first store, because the compiler cannot know that
// `dst` and `residual` are apart and would wait for each in turn.
template <int APART, int COUNT>
DEVICE void store_pairs(const Linear& op, const Part& part, int token, Pair rows, float (&values)[COUNT][2]) {
    constexpr bool SORTED = EXPERTS && COUNT > 1;
    const int left = (SORTED ? op.padded_tokens : op.tokens) - token;
    const int tokens[2] = {rows.first < part.rows ? left : 0, !part.up && rows.second < part.rows ? left : 0};
    const u64 start = (SORTED ? 0 : (u64)token * op.dst_width) + (part.dst_column + rows.first);
    int dst_rows[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) dst_rows[i] = SORTED ? Sorted(op).choice_at[token + i / 2 * 8 + i % 2] : i / 2 * 8 + i % 2;
    const auto for_each = [&](auto* matrix, auto visit) {
        matrix += start;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            auto* row = matrix + (u32)(dst_rows[i] * op.dst_width);
#pragma unroll
            for (int r = 0; r < 2; r++)
                if (SORTED ? tokens[r] && dst_rows[i] >= 0 : dst_rows[i] < tokens[r]) visit(values[i][r], row[r * APART]);
        }
    };
    if (MULTIPLIED) {
        const float* second = part.up ? part.up_multiplier : part.multiplier;
        const float both[2] = {part.multiplier ? *part.multiplier : 1, second ? *second : 1};
#pragma unroll
        for (int i = 0; i < 2 * COUNT; i++) values[i / 2][i % 2] *= both[i % 2];
    }
    if (part.bias || part.up_bias || op.scale != 1) {
        const auto bias = [&](const float* biases, int row) { return biases ? biases[least(row, part.rows - 1)] : 0; };
        const float both[2] = {bias(part.bias, rows.first), bias(part.up ? part.up_bias : part.bias, rows.second)};
#pragma unroll
        for (int i = 0; i < 2 * COUNT; i++) values[i / 2][i % 2] = (values[i / 2][i % 2] + both[i % 2]) * op.scale;
    }
    if (part.up) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) values[i][0] = activated(ACTIVATION, values[i][0], values[i][1]);
    } else if (op.residual) {
        for_each(op.residual, [](float& value, const float& residual) { value += residual; });
    } else if (op.dst_holds_gate) {
        for_each(op.dst, [&](float& value, float& gate) { value = activated(ACTIVATION, gate, value); });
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
