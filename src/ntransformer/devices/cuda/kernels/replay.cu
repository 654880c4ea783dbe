// Applies accepted paths from the journal to the recurrent states of every layer.
// Split:  the grid is parts of a state, by states, by paths. A thread takes one channel of a `History`,
//         or four rows by four columns of a `DeltaState`.   Limit: VRAM bandwidth.
#include "recurrent.cuh"

constexpr int REPLAY_THREADS = 256, REPLAY_PATHS = 128, REPLAY_ROWS = 512;

struct ReplayedState {
    u64 in_slot, in_journal_row;
    int threads;
    int length;     // Of a `History`.
    int head_size;  // Of a `DeltaState`.
};

struct ReplayedPath {
    int slot, first, count;
};

// The paths are arguments, so that the host has no buffer to wait for.
struct Replay {
    const ReplayedState* states;
    u8* slots;
    const u8* journal;
    u64 slot_bytes, journal_row_bytes;
    ReplayedPath paths[REPLAY_PATHS];
    int rows[REPLAY_ROWS];
};

KERNEL(REPLAY_THREADS, 4) replay(BY_VALUE Replay op) {
    await_previous_kernel();
    const ReplayedState state = op.states[blockIdx.y];
    const ReplayedPath path = op.paths[blockIdx.z];
    const int at = blockIdx.x * REPLAY_THREADS + threadIdx.x;
    if (at >= state.threads) return;
    float* stored = (float*)(op.slots + path.slot * op.slot_bytes + state.in_slot);
    const auto in_journal = [&](int step) {
        return (const float*)(op.journal + op.rows[path.first + step] * op.journal_row_bytes + state.in_journal_row);
    };
    if (!state.head_size) {
        for (int age = 0, from = path.count; age < state.length; age++, from++)
            stored[age * state.threads + at] = from < state.length ? stored[from * state.threads + at] : in_journal(from - state.length)[at];
        return;
    }

    const int quads = state.head_size / 4, columns = at % quads, rows = at / quads % quads, head = at / quads / quads;
    Float4* tile = (Float4*)stored + at / quads * 4 * quads + columns;
    Float4 values[4];
#pragma unroll
    for (int i = 0; i < 4; i++) values[i] = tile[i * quads];
#pragma unroll 2
    for (int step = 0; step < path.count; step++) {
        const Float4* entry = (const Float4*)in_journal(step) + head * journal_quads(state.head_size);
        const Float4 key = entry[rows], by = entry[quads + columns];
        const float kept = entry[2 * quads].x, keys[4] = {key.x, key.y, key.z, key.w};
#pragma unroll
        for (int i = 0; i < 4; i++) values[i] = corrected(values[i], kept, keys[i], by);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) tile[i * quads] = values[i];
}
