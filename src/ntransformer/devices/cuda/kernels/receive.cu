// dst = the results that the CPU has left in the mailbox.
// Split:  a thread per four values.   Limit: launch latency.
#include "common.cuh"
#include "ptx_system.cuh"

struct Receive {
    const Float4* posted;
    Float4* dst;
    int quarters;
};

KERNEL(256, 1) receive(BY_VALUE Receive op) {
    await_previous_kernel();
    allow_next_kernel();
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= op.quarters) return;
    const u64 at = (u64)blockIdx.y * op.quarters + column;
    op.dst[at] = load_from_host(op.posted + at);
}
