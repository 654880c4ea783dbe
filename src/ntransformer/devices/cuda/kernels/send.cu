// Posts each row to the mailbox, and raises its flag.
// Split:  a block per row.   Limit: PCIe latency.
#include "common.cuh"

constexpr int SEND_THREADS = 1024;

struct Send {
    const float* src;
    float* posted;
    u32* flags;
    int width;
};

KERNEL(SEND_THREADS, 1) send(BY_VALUE Send op) {
    await_previous_kernel();
    allow_next_kernel();
    const u64 row = (u64)blockIdx.x * op.width;
    for (int column = threadIdx.x; column < op.width; column += SEND_THREADS) op.posted[row + column] = op.src[row + column];
    sync_block();
    if (threadIdx.x == 0) raise_flag_for_host(op.flags + blockIdx.x);
}
