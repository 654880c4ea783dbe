// dst = each stream of src + branch * 2 sigmoid(its gate).
// Split:  a thread per value.   Limit: launch latency.
#include "common.cuh"

struct AddToStreams {
    const float* src;
    const float* branch;
    const float* gates;
    float* dst;
    int width;
    int branch_width;
    int gates_width;
};

KERNEL(256, 1) add_to_streams(BY_VALUE AddToStreams op) {
    await_previous_kernel();
    allow_next_kernel();
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    const u64 row = blockIdx.y;
    if (column >= op.width) return;
    const float gate = op.gates[(row + 1) * op.gates_width - op.width / op.branch_width + column / op.branch_width];
    const float branch = op.branch[row * op.branch_width + column % op.branch_width];
    op.dst[row * op.width + column] = fmaf(branch, 2 * sigmoid(gate), op.src[row * op.width + column]);
}
