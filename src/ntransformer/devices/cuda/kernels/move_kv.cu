// Copies KV from slot to slot, one move after the other.
// Split:  a block per plane of the cache. A thread keeps to the same words of every slot, so moves
//         that depend on one another need no barrier.   Limit: latency.
#include "common.cuh"

constexpr int MOST_MOVES = 256;

struct KvPlane {
    u32* slots;
    u64 slot_words;
};

struct KvMove {
    int source, target;
};

// The moves are arguments, so that the host has no buffer to wait for.
struct MoveKv {
    const KvPlane* planes;
    int count;
    KvMove moves[MOST_MOVES];
};

KERNEL(256, 1) move_kv(BY_VALUE MoveKv op) {
    await_previous_kernel();
    const KvPlane plane = op.planes[blockIdx.x];
    for (int i = 0; i < op.count; i++) {
        const KvMove move = op.moves[i];
        for (u64 word = threadIdx.x; word < plane.slot_words; word += blockDim.x)
            plane.slots[move.target * plane.slot_words + word] = plane.slots[move.source * plane.slot_words + word];
    }
}
