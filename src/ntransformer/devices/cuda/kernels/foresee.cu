// Tells the CPU which experts, of those that the GPU lacks, the first token is likely to choose next.
// Split:  one block, a thread per expert, as in route.cu.
// Needs:  at most 512 experts, and 32 in use.   Limit: latency.
#include "common.cuh"
#include "ptx_system.cuh"

struct Foresee {
    const float* logits;
    const float* bias;
    const int* imposed;
    const u64* resident;
    u32* foreseen;
    u32* places;
    u32 job;
    int experts;
    int used;
};

constexpr int FORESEE_THREADS = 512;

KERNEL(FORESEE_THREADS, 1) foresee(BY_VALUE Foresee op) {
    await_previous_kernel();
    allow_next_kernel();
    float* keys = (float*)shared_memory();
    const int expert = threadIdx.x, at = least(expert, op.experts - 1);
    const bool lacked = !op.resident[3 * at];
    float key = fmaxf(op.bias ? sigmoid(op.logits[at]) + op.bias[at] : op.logits[at], minus_infinity());
    if (op.imposed) {
        key = 0;
        for (int i = 0; i < op.used; i++) key = op.imposed[i] == at ? op.used - i : key;
    }
    keys[expert] = key;
    sync_block();
    if (expert < op.experts) {
        int place = 0;
#pragma unroll 8
        for (int other = 0; other < op.experts; other++) place += other < expert ? keys[other] >= key : keys[other] > key;
        if (place < op.used) op.foreseen[1 + place] = lacked ? expert : ~0u;
        op.places[expert] = least(place, 31);
    }
    sync_block();
    if (threadIdx.x == 0) store_system(op.foreseen, op.job);
}
