// The description of a batch, as step.py writes it.
#pragma once
#include "common.cuh"

constexpr int PAGE_SIZE = 16;
constexpr int MAX_PENALIZED = 64;

// Consecutive new tokens of one sequence, which attend together.
struct alignas(16) Tile {
    int first_token;
    int tokens;
    int first_cell;
    int chain_length;  // Cells from here on form a tree.
    int pages_at;      // In the step's tables: the sequence's pages...
    int tree_at;       // ...and (enter, leave, depth) for each node of its tree.
    int sequence_tokens;  // All of the sequence's new tokens in its first tile, and 0 in the others.
    int recurrent;
};

struct Draw {
    u64 key;
    float temperature;
    int top_k;
    float top_p;
    float min_p;
    float penalty;
    int penalized_count;
    int penalized[MAX_PENALIZED];
};
