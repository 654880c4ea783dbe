// dst = some columns of src, or their SiLU.
// Split:  a thread per value.   Limit: launch latency.
#include "common.cuh"

struct Slice {
    const float* src;
    float* dst;
    int width;
    int src_width;
    int first;
    int activated;
};

KERNEL(256, 1) slice(BY_VALUE Slice op) {
    await_previous_kernel();
    allow_next_kernel();
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    const u64 row = blockIdx.y;
    if (column >= op.width) return;
    const float value = op.src[row * op.src_width + op.first + column];
    op.dst[row * op.width + column] = op.activated ? silu(value) : value;
}
