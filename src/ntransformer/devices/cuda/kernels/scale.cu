// dst = src * factor, times the one value of any weight.
// Split:  a thread per value.   Limit: launch latency.
#include "common.cuh"

struct Scale {
    const float* src;
    const float* weight;
    float* dst;
    int width;
    float factor;
};

KERNEL(256, 1) scale(BY_VALUE Scale op) {
    await_previous_kernel();
    allow_next_kernel();
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= op.width) return;
    const u64 at = (u64)blockIdx.y * op.width + column;
    op.dst[at] = op.src[at] * (op.weight ? op.factor * *op.weight : op.factor);
}
