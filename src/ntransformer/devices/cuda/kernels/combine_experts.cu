// dst = the weighted sum of a token's USED experts and its shared one, plus the residual.
// Layout: the result of an expert that the pointer table lacks is in the mailbox, if there is one.
// Split:  a thread per four values, with all its loads in flight at once.   Limit: latency.
#include "common.cuh"

struct CombineExperts {
    const Float4* results;
    const Float4* posted_results;
    const u64* pointer_table;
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
#pragma unroll
    for (int i = 0; i < USED; i++) {
        const bool posted = op.posted_results && !op.pointer_table[3 * (int)choices[i]];
        results[i] = (posted ? op.posted_results : op.results)[(token * USED + i) * op.quarters + column];
    }
#pragma unroll
    for (int i = 0; i < USED; i++) sum = add_times(sum, results[i], choices[USED + i]);
    if (op.shared) sum = add_times(sum, op.shared[at], op.shared_gate ? sigmoid(op.shared_gate[token]) : 1);
    op.dst[at] = add_times(op.residual ? op.residual[at] : Float4{}, sum, op.scale);
}
