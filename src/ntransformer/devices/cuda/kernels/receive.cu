// dst = the results that the CPU has left in the mailbox.
// Split:  a thread per value.   Limit: launch latency.
#include "common.cuh"

struct Receive {
    const float* posted;
    float* dst;
    int width;
};

KERNEL(256, 1) receive(BY_VALUE Receive op) {
    await_previous_kernel();
    allow_next_kernel();
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= op.width) return;
    const u64 at = (u64)blockIdx.y * op.width + column;
    op.dst[at] = op.posted[at];
}
