// Copies a step's inputs, or a slot of states, within or between VRAM and mapped host memory. The
// copy engine would queue them behind hundreds of megabytes of streamed weights.
// Needs:  4-byte alignment.   Limit: PCIe.
#include "common.cuh"

struct Copy {
    const u32* src;  // Null for zeros.
    u32* dst;
    u64 words;
};

KERNEL(256, 1) copy(BY_VALUE Copy op) {
    await_previous_kernel();
    const u64 at = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    if (at < op.words) op.dst[at] = op.src ? op.src[at] : 0;
}
