// A causal convolution of TAPS taps, DILATION tokens apart, along each sequence's tokens.
// With HAS_GAIN it is added to its input, and otherwise goes through silu.
#include "history.cuh"

struct Convolve {
    History history;
    const u8* weight;
    const float* residual;
    float* dst;
    int heads;
    float gain;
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
    const int oldest_tap = op.history.width + channel * op.heads / op.history.width * TAPS + TAPS - 1;
    walk_history<REACH, true>(op.history, [&](u64 token, const float (&inputs)[REACH + 1]) {
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++) {
            const float own = HAS_GAIN && op.heads ? op.history.src[token * op.history.src_width + oldest_tap - tap] : 0;
            sum = fmaf(inputs[tap * DILATION], HAS_GAIN ? weights[tap] + own : weights[tap], sum);
        }
        const u64 at = token * op.history.width + channel;
        op.dst[at] = HAS_GAIN ? (sum + inputs[REACH]) * op.gain + (op.residual ? op.residual[at] : 0) : silu(sum);
    });
}
