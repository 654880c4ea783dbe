// dst = the activation of the gates in the first half of src and the values in the second.
// Split:  a thread per value.   Limit: launch latency.
#include "activation.cuh"

struct Activate {
    const float* src;
    float* dst;
    int width;
    int activation;
};

KERNEL(256, 1) activate(BY_VALUE Activate op) {
    await_previous_kernel();
    allow_next_kernel();
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= op.width) return;
    const u64 row = (u64)blockIdx.y * op.width;
    op.dst[row + column] = activated(op.activation, op.src[2 * row + column], op.src[2 * row + op.width + column]);
}
