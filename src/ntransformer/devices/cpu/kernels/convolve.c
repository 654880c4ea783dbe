// dst = silu of each channel's causal convolution along a span's tokens.
// Layout: a sequence's state is its last taps - 1 inputs, as [age][channel], the oldest first.
// Split:  a task for each span and BLOCK channels, lanes across channels.
// Needs:  channels a multiple of 16, and at most MAX_TAPS.   Limit: the caches.
#include "pool.h"
#include "rowwise.h"

enum { BLOCK = 256 };

typedef struct {
    const Step *step;
    const Convolve *op;
} Job;

static void convolve_lanes(const Convolve *op, const Span *span, int channel) {
    int kept = op->taps - 1;
    float *state = op->states + (size_t)span->recurrent * kept * op->channels + channel;
    vf weights[MAX_TAPS], inputs[MAX_TAPS];
    for (int tap = 0; tap <= kept; tap++)
        for (int i = 0; i < LANES; i++)
            weights[tap][i] = weight_at(op->weight, (size_t)(channel + i) * op->taps + tap);
    for (int tap = 0; tap < kept; tap++)
        inputs[tap] = span->start ? load(state + tap * op->channels) : (vf){0};
    for (size_t row = span->first_row; row < (size_t)span->first_row + span->rows; row++) {
        vf sum = {0};
        inputs[kept] = load(op->src + row * op->src_width + channel);
        for (int tap = 0; tap <= kept; tap++) {
            sum = fmadd(inputs[tap], weights[tap], sum);
            if (tap) inputs[tap - 1] = inputs[tap];
        }
        store(op->dst + row * op->channels + channel, silu(sum));
    }
    for (int tap = 0; tap < kept; tap++) store(state + tap * op->channels, inputs[tap]);
}

static void convolve_block(const void *context, int index) {
    const Job *job = context;
    int blocks = CEIL_DIV(job->op->channels, BLOCK), first = index % blocks * BLOCK;
    for (int channel = first; channel < MIN(first + BLOCK, job->op->channels); channel += LANES)
        convolve_lanes(job->op, &job->step->spans[index / blocks], channel);
}

EXPORT void ISA(nt_convolve)(const Step *step, const Convolve *op) {
    int blocks = CEIL_DIV(op->channels, BLOCK);
    pool_for(step->pool, convolve_block, &(Job){step, op}, step->span_count * blocks);
}
