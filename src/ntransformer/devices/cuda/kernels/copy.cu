// Moves a step's small inputs and outputs between mapped host memory and VRAM. The copy engine
// would queue them behind hundreds of megabytes of streamed weights.
// Needs:  4-byte alignment.   Limit: the link's latency.
#include "common.cuh"

struct Copy {
    const u32* src;
    u32* dst;
    u64 words;
};

KERNEL(256, 1) copy(BY_VALUE Copy op) {
    await_previous_kernel();
    const u64 at = (u64)blockIdx.x * blockDim.x + threadIdx.x;
    if (at < op.words) op.dst[at] = op.src[at];
}
