// dst = the weighted sum of a token's USED experts and its shared one, plus the residual.
// Layout: the result of an expert that was dealt to the CPU is in the mailbox.
// Split:  a thread per four values, with all its loads in flight at once.   Limit: latency.
#include "common.cuh"
#include "ptx_system.cuh"

struct CombineExperts {
    const Float4* results;
    const Float4* posted_results;
    const int* for_cpu;
    const float* choices;
    const Float4* shared;
    const float* shared_gate;
    const Float4* residual;
    Float4* dst;
    int quarters;
    float scale;
};

DEVICE Float4 add_times(Float4 sum, Float4 v, float by) {
    return {fmaf(v.x, by, sum.x), fmaf(v.y, by, sum.y), fmaf(v.z, by, sum.z), fmaf(v.w, by, sum.w)};
}

KERNEL(64, 1) combine_experts(BY_VALUE CombineExperts op) {
    await_previous_kernel();
    allow_next_kernel();
    const int column = blockIdx.x * blockDim.x + threadIdx.x;
    if (column >= op.quarters) return;
    const u64 token = blockIdx.y, at = token * op.quarters + column;
    const float* choices = op.choices + 2 * USED * token;
    Float4 results[USED], sum = {};
    bool posted[USED];
#pragma unroll
    for (int i = 0; i < USED; i++) posted[i] = op.for_cpu && op.for_cpu[(int)choices[i]];
#pragma unroll
    for (int i = 0; i < USED; i++) {
        const u64 place = (token * USED + i) * op.quarters + column;
        results[i] = posted[i] ? load_from_host(op.posted_results + place) : op.results[place];
    }
#pragma unroll
    for (int i = 0; i < USED; i++) sum = add_times(sum, results[i], choices[USED + i]);
    if (op.shared) sum = add_times(sum, op.shared[at], op.shared_gate ? sigmoid(op.shared_gate[token]) : 1);
    op.dst[at] = add_times(op.residual ? op.residual[at] : Float4{}, sum, op.scale);
}
