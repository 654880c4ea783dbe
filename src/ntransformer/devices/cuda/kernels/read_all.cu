// Reads memory and does nothing with it: the ceiling that matvec is measured against.
// Split:  the grid strides over it, 16 bytes a thread.   Limit: VRAM bandwidth.
#include "common.cuh"

struct ReadAll {
    Word4* memory;
    u64 count;
};

KERNEL(512, 2) read_all(BY_VALUE ReadAll op) {
    await_previous_kernel();
    u32 mixed = 0;
#pragma unroll 8
    for (u64 at = (u64)blockIdx.x * blockDim.x + threadIdx.x; at < op.count; at += (u64)gridDim.x * blockDim.x) {
        const Word4 words = op.memory[at];
        mixed += words.x ^ words.y ^ words.z ^ words.w;
    }
    // A result that is never used would let the compiler drop the reads.
    if (mixed == 0x9e3779b9u) op.memory->x = mixed;
}
