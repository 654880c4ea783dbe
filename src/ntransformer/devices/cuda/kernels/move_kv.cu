// Copies KV from slot to slot, one move after the other.
// Split:  a block per plane: a layer's values, or its scales. A thread keeps to the same words of
//         every slot, so moves that depend on one another need no barrier.   Limit: latency.
#include "step.cuh"

constexpr int MOST_MOVES = 240;

struct KvPlane {
    int in_frame, slot_bytes;
};

// Each is the address of a frame, plus the number of the slot.
struct KvMove {
    u64 source, target;
};

// The moves are arguments, so that the host has no buffer to wait for.
struct MoveKv {
    const KvPlane* planes;
    int count;
    KvMove moves[MOST_MOVES];
};

template <typename Word>
DEVICE void move_as(const MoveKv& op, const KvPlane& plane) {
    const auto words = [&](u64 slot) {
        return (Word*)(slot / PAGE_SIZE * PAGE_SIZE + plane.in_frame + slot % PAGE_SIZE * plane.slot_bytes);
    };
    for (int i = 0; i < op.count; i++) {
        const KvMove move = op.moves[i];
        for (int word = threadIdx.x; word < plane.slot_bytes / (int)sizeof(Word); word += blockDim.x)
            words(move.target)[word] = words(move.source)[word];
    }
}

KERNEL(256, 1) move_kv(BY_VALUE MoveKv op) {
    await_previous_kernel();
    const KvPlane plane = op.planes[blockIdx.x];
    if (plane.slot_bytes % 4) move_as<u16>(op, plane);  // A latent can have an odd number of scales.
    else move_as<u32>(op, plane);
}
