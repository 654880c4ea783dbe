// dst[token][pair] = (cos, sin) of the pair's rotation at the token's position.
// Split:  a thread per pair. Whole turns are taken off in F64: at position 100,000 an F32 angle
//         is already off by a hundredth of a radian.   Limit: launch latency.
#include "common.cuh"

struct RopeTable {
    const int* positions;
    const float* factors;
    Float2* dst;
    double scale;
    double log2_step;  // From one pair to the next.
    double ramp_start;
    double ramp_length;
    float magnitude;
    int pairs;
    int tokens;
    int shift;
};

KERNEL(128, 1) rope_table(BY_VALUE RopeTable op) {
    const int at = blockIdx.x * blockDim.x + threadIdx.x, pair = at % op.pairs;
    const double along = least(1.0, most(0.0, (pair - op.ramp_start) / op.ramp_length));
    double turns = (1 - along + along * op.scale) * exp2(op.log2_step * pair) / 6.283185307179586;
    if (op.factors) turns /= op.factors[pair];
    await_previous_kernel();
    allow_next_kernel();
    if (at / op.pairs >= op.tokens) return;
    turns *= op.positions[at / op.pairs] + op.shift;
    float sine, cosine;
    sincosf((float)((turns - rint(turns)) * 6.283185307179586), &sine, &cosine);
    op.dst[at] = {cosine * op.magnitude, sine * op.magnitude};
}
