// dst = limit * tanh(src / limit).
// Split:  a thread per value.   Limit: launch latency.
#include "common.cuh"

struct Cap {
    const float* src;
    float* dst;
    int width;
    float limit;
};

KERNEL(256, 1) cap(BY_VALUE Cap op) {
    await_previous_kernel();
    allow_next_kernel();
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= op.width) return;
    const u64 at = (u64)blockIdx.y * op.width + column;
    op.dst[at] = capped(op.src[at], op.limit);
}
