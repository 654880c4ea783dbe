// The description of a batch, as step.py writes it.
#pragma once
#include "common.cuh"

constexpr int PAGE_SIZE = 16;
constexpr int MAX_PENALIZED = 64;

// Consecutive new tokens of one sequence, which attend together.
struct alignas(8) Tile {
    int first_token;
    int tokens;
    int start;         // The first one's index in its sequence.
    int chain_length;  // Tokens from this index on form a tree.
    int tree_at;       // In the step's tables: (enter, leave, depth) for each node of its tree...
    int frames_at;     // ...and, in units of 8 bytes, the address of each page's first frame.
    int listed_pages;  // So much further on are those of the next part.
    int number;        // Among the tiles of its sequence.
};

// Nodes that the recurrent ops take one after the other: a chain's new tokens, or a tree's path from
// its root to a new leaf. Paths that share nodes each compute them, so none waits for another.
struct Walk {
    const u8* source;  // The slot that it starts from. Null for zeros.
    u8* target;        // The slot that a chain leaves its states in.
    u8* journal;       // A tree's row for node 0.
    int length;        // 0 if the batch has fewer walks than its shape allows.
    int journaled;     // So many come from earlier steps, and are taken from the journal.
    int borrowed;      // So many, those included, are written by no one or by another walk.
    int first_token;   // The row that node 0 has or would have.
    int nodes_at;      // In the step's tables, or -1 if the nodes are 0, 1, 2 and so on.
    int checkpoints_at;
    int checkpoints;
};

// After `length` of a walk's nodes, its states go to the slot at this address.
struct Checkpoint {
    int length;
    u32 low, high;
};

struct SamplingParams {
    u64 key;
    float temperature;
    int top_k;
    float top_p;
    float min_p;
    float penalty;
    int penalized_count;
    int penalized[MAX_PENALIZED];
};
