// silu of a causal convolution of TAPS taps along each sequence's tokens.
#include "history.cuh"

struct Convolve {
    History history;
    const float* weight;
    float* dst;
};

KERNEL(HISTORY_THREADS, 1) convolve(BY_VALUE Convolve op) {
    const int channel = least(own_channel(), op.history.width - 1);
    float weights[TAPS];
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) weights[tap] = op.weight[channel * TAPS + tap];
    walk_history<TAPS - 1, true>(op.history, [&](u64 token, const float (&inputs)[TAPS]) {
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++) sum = fmaf(inputs[tap], weights[tap], sum);
        op.dst[token * op.history.width + channel] = silu(sum);
    });
}
