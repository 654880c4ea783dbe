// dst[row] = left[row], then right[row].
// Split:  a thread per value.   Limit: launch latency.
#include "common.cuh"

struct Concatenate {
    const float* left;
    const float* right;
    float* dst;
    int width;
    int left_width;
};

KERNEL(256, 1) concatenate(BY_VALUE Concatenate op) {
    await_previous_kernel();
    allow_next_kernel();
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= op.width) return;
    const u64 row = blockIdx.y;
    const int beyond = column - op.left_width;
    op.dst[row * op.width + column] = beyond < 0 ? op.left[row * op.left_width + column] : op.right[row * (op.width - op.left_width) + beyond];
}
