// dst = x * (1 - tanh(forget)) + message * tanh(gain).
// Split:  a thread per value.   Limit: launch latency.
#include "common.cuh"

struct Blend {
    const float* src;
    const float* gates;
    float* dst;
    int width;
};

KERNEL(256, 1) blend(BY_VALUE Blend op) {
    await_previous_kernel();
    allow_next_kernel();
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= op.width) return;
    const u64 row = (u64)blockIdx.y * op.width, left = 2 * row + column, right = left + op.width;
    op.dst[row + column] = op.src[left] * (1 - capped(op.gates[right], 1)) + op.src[right] * capped(op.gates[left], 1);
}
