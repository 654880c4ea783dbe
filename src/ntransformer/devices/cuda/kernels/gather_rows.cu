// dst[output] = src[rows[output]].
// Split:  a thread per value.   Limit: launch latency.
#include "common.cuh"

struct GatherRows {
    const float* src;
    const int* rows;
    float* dst;
    int width;
};

KERNEL(256, 1) gather_rows(BY_VALUE GatherRows op) {
    await_previous_kernel();
    allow_next_kernel();
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column < op.width)
        op.dst[(u64)blockIdx.y * op.width + column] = op.src[(u64)op.rows[blockIdx.y] * op.width + column];
}
