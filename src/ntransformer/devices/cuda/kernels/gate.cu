// dst = src * sigmoid(gate), where each head's gates follow its query or stand alone.
// Split:  a thread per value.   Limit: launch latency.
#include "common.cuh"

struct Gate {
    const float* src;
    const float* gates;
    float* dst;
    int width;
    int gates_width;
    int head_size;
};

KERNEL(256, 1) gate(BY_VALUE Gate op) {
    await_previous_kernel();
    allow_next_kernel();
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= op.width) return;
    const u64 at = (u64)blockIdx.y * op.width + column;
    const int gate_column = column + (op.gates_width > op.width ? (column / op.head_size + 1) * op.head_size : 0);
    op.dst[at] = op.src[at] * sigmoid(op.gates[(u64)blockIdx.y * op.gates_width + gate_column]);
}
