// dst = src + branch.
// Split:  a thread per value.   Limit: launch latency.
#include "common.cuh"

struct Add {
    const float* src;
    const float* branch;
    float* dst;
    int width;
};

KERNEL(256, 1) add(BY_VALUE Add op) {
    await_previous_kernel();
    allow_next_kernel();
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= op.width) return;
    const u64 at = (u64)blockIdx.y * op.width + column;
    op.dst[at] = op.src[at] + op.branch[at];
}
