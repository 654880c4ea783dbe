// dst[token][pair] = (cos, sin) of the pair's rotation at the token's position.
// Split:  a thread per pair. Whole turns are taken off in F64: at position 100,000 an F32 angle
//         is already off by a hundredth of a radian.   Limit: launch latency.
#include "common.cuh"

struct Angles {
    const int* positions;
    const float* factors;
    Float2* dst;
    double turns;      // Of the first pair, for each position.
    double log2_step;  // From one pair to the next.
    int pairs;
    int tokens;
};

KERNEL(128, 1) angles(BY_VALUE Angles op) {
    const int at = blockIdx.x * blockDim.x + threadIdx.x, pair = at % op.pairs;
    double turns = op.turns * exp2(op.log2_step * pair);
    if (op.factors) turns /= op.factors[pair];
    await_previous_kernel();
    allow_next_kernel();
    if (at / op.pairs >= op.tokens) return;
    turns *= op.positions[at / op.pairs];
    float sine, cosine;
    sincosf((float)((turns - rint(turns)) * 6.283185307179586), &sine, &cosine);
    op.dst[at] = {cosine, sine};
}
