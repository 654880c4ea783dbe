// The ops on several residual streams, which stand side by side in a row.
// Split:  a task for each row.   Needs: streams whose width is a multiple of 16.
#include "pool.h"
#include "rowwise.h"

static void mix_row(const void *context, int row) {
    const MixStreams *op = context;
    size_t width = op->width, first = row * width * op->streams;
    for (size_t i = 0; i < width; i += LANES) {
        vf sum = {0};
        for (size_t at = first + i; at < first + width * op->streams; at += width)
            sum = fmadd(load(op->src + at), sigmoid(load(op->gates + at)), sum);
        store(op->dst + row * width + i, sum / (float)op->streams);
    }
}

EXPORT void ISA(nt_mix_streams)(const Step *step, const MixStreams *op) {
    pool_for(step->pool, mix_row, op, op->per_output ? step->outputs : step->rows);
}

static void add_to_row(const void *context, int row) {
    const AddToStreams *op = context;
    size_t width = op->width;
    const float *gates = op->gates + (row + 1) * (size_t)op->gates_width - op->streams;
    for (int stream = 0; stream < op->streams; stream++) {
        vf measure = splat_float(2 * sigmoid_of(gates[stream]));
        size_t first = ((size_t)row * op->streams + stream) * width;
        for (size_t i = 0; i < width; i += LANES)
            store(op->dst + first + i,
                  fmadd(load(op->branch + row * width + i), measure, load(op->src + first + i)));
    }
}

EXPORT void ISA(nt_add_to_streams)(const Step *step, const AddToStreams *op) {
    pool_for(step->pool, add_to_row, op, step->rows);
}

static void gate_row(const void *context, int row) {
    const GateByKey *op = context;
    size_t width = op->width;
    for (int stream = 0; stream < op->streams; stream++) {
        size_t first = ((size_t)row * op->streams + stream) * width;
        vf products = {0};
        for (size_t at = first; at < first + width; at += LANES)
            products = fmadd(load(op->keys + at), load(op->queries + at), products);
        float match = sum_lanes(products) / sqrtf(width);
        float gate = sigmoid_of(copysignf(sqrtf(fabsf(match)), match));
        for (size_t i = 0; i < width; i += LANES)
            store(op->dst + first + i, load(op->src + row * width + i) * gate);
    }
}

EXPORT void ISA(nt_gate_by_key)(const Step *step, const GateByKey *op) {
    pool_for(step->pool, gate_row, op, step->rows);
}
