// How a recurrent op finds its walk, and its state in a slot and in the journal.
//
// No kernel just before it writes that state or an earlier step's journal, so an op loads them while
// that kernel drains.
#pragma once
#include "step.cuh"

struct Recurrent {
    const Walk* walks;
    const int* tables;
    u64 in_slot, in_journal_row, journal_row_bytes;
};

// The block's walk, for the part of the state that starts `skipped` values in.
struct Walker : Walk {
    const Recurrent& state;
    u64 skipped;

    DEVICE Walker(const Recurrent& state, u64 skipped) : Walk(state.walks[blockIdx.y]), state(state), skipped(skipped) {}
    DEVICE int node(int step) const { return nodes_at < 0 ? step : state.tables[nodes_at + step]; }
    DEVICE u64 token(int step) const { return first_token + node(step); }
    DEVICE float* in_slot(const u8* slot) const { return (float*)(slot + state.in_slot) + skipped; }
    DEVICE float* in_journal(int step) const { return (float*)(journal + node(step) * state.journal_row_bytes + state.in_journal_row); }

    // Calls `advance(first, end)` for the new nodes, and `store(values)` wherever a slot is due.
    template <class Advance, class Store>
    DEVICE void run(Advance advance, Store store) const {
        const Checkpoint* stops = (const Checkpoint*)(state.tables + checkpoints_at);
#pragma unroll 1
        for (int stop = 0, first = journaled; stop <= checkpoints; stop++) {
            const int end = stop < checkpoints ? stops[stop].length : length;
            advance(first, end);
            first = end;
            if (u8* slot = stop < checkpoints ? (u8*)((u64)stops[stop].high << 32 | stops[stop].low) : target) store(in_slot(slot));
        }
    }
};

// A head's part of a journal row, in fours: its key, its correction, and then its decay.
DEVICE constexpr int journal_quads(int head_size) { return head_size / 2 + 1; }

// The one way that a `DeltaState` changes, so that a replay gives the bits of a chain.
DEVICE float corrected(float value, float kept, float key, float by) { return fmaf(key, by, value * kept); }

DEVICE Float4 corrected(Float4 row, float kept, float key, Float4 by) {
    return {corrected(row.x, kept, key, by.x), corrected(row.y, kept, key, by.y), corrected(row.z, kept, key, by.z),
            corrected(row.w, kept, key, by.w)};
}
