// Each channel's causal convolution along a chain, or along each path of a tree.
// Layout: a sequence's state is a History of the inputs that its taps reach back over.
// Split:  a task for each span and HISTORY_BLOCK channels, lanes across channels.
// Needs:  channels, and each head's, a multiple of 16, and at most MAX_TAPS.   Limit: the caches.
#include "pool.h"
#include "recurrent.h"
#include "rowwise.h"
#include "types.h"

typedef struct {
    const Step *step;
    const Convolve *op;
} Job;

// Those that the row brings for the channel's head, if any.
INLINE const float *own_taps(const Convolve *op, size_t row, int channel, int taps) {
    if (!op->heads) return NULL;
    int head = channel / (op->history.width / op->heads);
    return op->src + row * op->src_width + op->history.width + head * taps;
}

static void convolve_block(const void *context, int index) {
    const Job *job = context;
    const Convolve *op = job->op;
    Strip strip = find_strip(job->step, &op->history, op->src, op->src_width, index);
    int taps = op->history.length / op->dilation + 1;
    _Alignas(CACHE_LINE) float stored[HISTORY_BLOCK * MAX_TAPS];
    for (int i = 0; i < strip.columns * taps; i += LANES)
        store(stored + i, load_floats(op->weight_type, op->weight, (size_t)strip.first * taps + i));
    _Alignas(CACHE_LINE) float weights[MAX_TAPS][HISTORY_BLOCK];
    for (int tap = 0; tap < taps; tap++)
        for (int at = 0; at < strip.columns; at++) weights[tap][at] = stored[at * taps + tap];
    for (int i = 0; i < strip.span->rows; i++) {
        const float *inputs[MAX_TAPS];
        for (int tap = 0; tap < taps; tap++)
            inputs[tap] = row_before(&strip, i, (taps - 1 - tap) * op->dilation);
        size_t row = strip.span->first_row + i, first = row * op->history.width + strip.first;
        for (int at = 0; at < strip.columns; at += LANES) {
            vf sum = {0};
            const float *own = own_taps(op, row, strip.first + at, taps);
            for (int tap = 0; tap < taps; tap++) {
                vf weight = load(weights[tap] + at);
                sum = fmadd(load(inputs[tap] + at), own ? weight + own[taps - 1 - tap] : weight, sum);
            }
            sum = op->gain ? (sum + load(inputs[taps - 1] + at)) * op->gain : silu(sum);
            store(op->dst + first + at, op->residual ? sum + load(op->residual + first + at) : sum);
        }
    }
    keep_rows(&strip);
}

EXPORT void ISA(nt_convolve)(const Step *step, const Convolve *op) {
    int tasks = step->span_count * blocks_of(&op->history);
    pool_for(step->pool, convolve_block, &(Job){step, op}, tasks);
}
