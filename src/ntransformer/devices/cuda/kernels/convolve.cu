// silu of a causal convolution of TAPS taps along each sequence's tokens.
// Layout: a sequence's state is its last TAPS - 1 inputs, as [age, oldest first][channel].
// Split:  a thread per channel and sequence, which walks the tokens.   Limit: latency.
#include "step.cuh"

struct Convolve {
    const float* src;
    const float* weight;
    float* dst;
    float* states;
    const Tile* tiles;
    int src_width;
    int channels;
};

KERNEL(128, 1) convolve(BY_VALUE Convolve op) {
    await_previous_kernel();
    allow_next_kernel();
    const Tile tile = op.tiles[blockIdx.y];
    const int channel = blockIdx.x * blockDim.x + threadIdx.x;
    if (!tile.sequence_tokens || channel >= op.channels) return;
    float* state = op.states + (u64)tile.recurrent * (TAPS - 1) * op.channels + channel;
    float weights[TAPS], inputs[TAPS];
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) {
        weights[tap] = op.weight[channel * TAPS + tap];
        inputs[tap] = tap && tile.first_cell ? state[(tap - 1) * op.channels] : 0;
    }
    constexpr int BATCH = 8;
    const int end = tile.first_token + tile.sequence_tokens;
    for (int first = tile.first_token; first < end; first += BATCH) {
        float ahead[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) ahead[i] = op.src[(u64)least(first + i, end - 1) * op.src_width + channel];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            if (first + i >= end) break;
            float sum = 0;
#pragma unroll
            for (int tap = 0; tap < TAPS; tap++) {
                inputs[tap] = tap + 1 < TAPS ? inputs[(tap + 1) % TAPS] : ahead[i];
                sum = fmaf(inputs[tap], weights[tap], sum);
            }
            op.dst[(u64)(first + i) * op.channels + channel] = silu(sum);
        }
    }
#pragma unroll
    for (int tap = 1; tap < TAPS; tap++) state[(tap - 1) * op.channels] = inputs[tap];
}
