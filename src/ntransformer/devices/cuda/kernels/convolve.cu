// silu of a causal convolution of TAPS taps, DILATION tokens apart, along each sequence's tokens.
#include "history.cuh"

struct Convolve {
    History history;
    const u8* weight;
    float* dst;
};

constexpr int REACH = (TAPS - 1) * DILATION;

DEVICE float from_F32(const u8* values, int i) { return ((const float*)values)[i]; }
DEVICE float from_F16(const u8* values, int i) { return half_to_float(((const u16*)values)[i]); }
DEVICE float from_BF16(const u8* values, int i) { return as_float((u32)((const u16*)values)[i] << 16); }

KERNEL(HISTORY_THREADS, 1) convolve(BY_VALUE Convolve op) {
    const int channel = least(own_channel(), op.history.width - 1);
    float weights[TAPS];
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) weights[tap] = READ_WEIGHT(op.weight, channel * TAPS + tap);
    walk_history<REACH, true>(op.history, [&](u64 token, const float (&inputs)[REACH + 1]) {
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++) sum = fmaf(inputs[tap * DILATION], weights[tap], sum);
        op.dst[token * op.history.width + channel] = silu(sum);
    });
}
