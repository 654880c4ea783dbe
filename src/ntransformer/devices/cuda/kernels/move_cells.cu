// Copies KV cells from slot to slot, one move after the other.
// Split:  a block per plane of the cache. A thread keeps to the same words of every cell, so moves
//         that depend on one another need no barrier.   Limit: latency.
#include "common.cuh"

struct Plane {
    u32* cells;
    u64 cell_words;
};

struct MoveCells {
    const Plane* planes;
    const Word2* moves;
    u64 count;
};

KERNEL(256, 1) move_cells(BY_VALUE MoveCells op) {
    await_previous_kernel();
    const Plane plane = op.planes[blockIdx.x];
    for (u64 i = 0; i < op.count; i++) {
        const Word2 move = op.moves[i];
        for (u64 word = threadIdx.x; word < plane.cell_words; word += blockDim.x)
            plane.cells[move.y * plane.cell_words + word] = plane.cells[move.x * plane.cell_words + word];
    }
}
