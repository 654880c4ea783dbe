// dst = the mean over the streams of src * sigmoid(gates).
// Split:  a thread per value.   Limit: launch latency.
#include "common.cuh"

struct MixStreams {
    const float* src;
    const float* gates;
    float* dst;
    int width;
    int streams;
};

KERNEL(256, 1) mix_streams(BY_VALUE MixStreams op) {
    await_previous_kernel();
    allow_next_kernel();
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    const u64 row = blockIdx.y;
    if (column >= op.width) return;
    float sum = 0;
#pragma unroll 4
    for (int stream = 0; stream < op.streams; stream++) {
        const u64 at = (row * op.streams + stream) * op.width + column;
        sum += times_sigmoid(op.src[at], op.gates[at]);
    }
    op.dst[row * op.width + column] = sum / op.streams;
}
