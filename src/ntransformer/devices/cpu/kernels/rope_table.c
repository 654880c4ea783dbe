// dst[t] = (cos, sin) of position[t] * scale * base^(-2i / dims) / factors[i] for each pair i,
// times a magnitude. Along a ramp the scale goes from 1 to its full value.
// Layout: pairs side by side. The angle is a double: at position 100,000 an F32 is off by 0.004.
// Split:  a task for each token.
// Needs:  dims even.   Limit: libm, once a step.
#include <math.h>

#include "pool.h"
#include "rowwise.h"

typedef struct {
    const Step *step;
    const RopeTable *op;
} Job;

static double scale_of(const RopeTable *op, int pair) {
    if (pair >= op->ramp_end) return op->scale;
    if (pair <= op->ramp_start) return 1;
    return 1 + (op->scale - 1) * (pair - op->ramp_start) / (op->ramp_end - op->ramp_start);
}

static void turn_token(const void *context, int token) {
    const Job *job = context;
    const RopeTable *op = job->op;
    float *dst = op->dst + (size_t)token * op->dims;
    double turn = job->step->positions[token] + op->shift, ratio = pow(op->base, -2.0 / op->dims);
    for (int pair = 0; pair < op->dims / 2; pair++, turn *= ratio) {
        double angle = turn * scale_of(op, pair) / (op->factors ? weight_at(op->factors, pair) : 1);
        dst[2 * pair] = (float)(cos(angle) * op->magnitude);
        dst[2 * pair + 1] = (float)(sin(angle) * op->magnitude);
    }
}

EXPORT void ISA(nt_rope_table)(const Step *step, const RopeTable *op) {
    pool_for(step->pool, turn_token, &(Job){step, op}, step->rows);
}
