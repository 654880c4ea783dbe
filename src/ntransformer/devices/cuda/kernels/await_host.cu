// Holds the queue back until the CPU has answered a job, which it may first post: see mailbox.py.
// Split:  one thread.   Limit: PCIe latency.
#include "ptx_system.cuh"

constexpr u32 GIVEN_UP = ~0u;

struct AwaitHost {
    u32* posted;
    const u32* answered;
    u32 job;
};

KERNEL(32, 1) await_host(BY_VALUE AwaitHost op) {
    await_previous_kernel();
    allow_next_kernel();
    if (threadIdx.x) return;
    if (op.posted) store_system(op.posted, op.job);
    for (u32 seen; (seen = load_system(op.answered)) != op.job && seen != GIVEN_UP;) pause_nanoseconds(100);
}
