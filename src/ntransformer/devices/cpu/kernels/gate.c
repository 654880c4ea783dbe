// dst = src, each head times the sigmoid of its gates: see Gate in program/ops.py.
// Split:  a task for each token.   Needs: a head size that is a multiple of 16.
#include "pool.h"
#include "rowwise.h"

static void gate_token(const void *context, int token) {
    const Gate *op = context;
    size_t row = (size_t)token * op->width;
    for (int first = 0; first < op->width; first += op->head_size) {
        const float *gates = op->gates + (size_t)token * op->gates_width + first;
        if (op->gates_width > op->width) gates += first + op->head_size;
        for (int i = 0; i < op->head_size; i += LANES)
            store(op->dst + row + first + i,
                  load(op->src + row + first + i) * sigmoid(load(gates + i)));
    }
}

EXPORT void ISA(nt_gate)(const Step *step, const Gate *op) {
    pool_for(step->pool, gate_token, op, step->rows);
}
