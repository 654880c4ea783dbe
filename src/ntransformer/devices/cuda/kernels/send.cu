// Writes each row to the mailbox.
// Split:  a block per row.   Limit: PCIe latency.
#include "common.cuh"
#include "ptx_system.cuh"

constexpr int SEND_THREADS = 1024;

struct Send {
    const float* src;
    float* posted;
    int width;
};

KERNEL(SEND_THREADS, 1) send(BY_VALUE Send op) {
    await_previous_kernel();
    allow_next_kernel();
    const u64 row = (u64)blockIdx.x * op.width;
    for (int column = threadIdx.x; column < op.width; column += SEND_THREADS) op.posted[row + column] = op.src[row + column];
    sync_block();
    if (threadIdx.x == 0) fence_system();
}
