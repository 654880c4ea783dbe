// dst[t] = (cos, sin) of position[t] * scale * base^(-2i / dims) / factors[i] for each pair i.
// Layout: pairs side by side. The angle is a double: at position 100,000 an F32 is off by 0.004.
// Split:  a task for each token.
// Needs:  dims even.   Limit: libm, once a step.
#include <math.h>

#include "pool.h"
#include "simd.h"

typedef struct {
    const Step *step;
    const Angles *op;
} Job;

static void turn_token(const void *context, int token) {
    const Job *job = context;
    const Angles *op = job->op;
    float *dst = op->dst + (size_t)token * op->dims;
    double turn = job->step->positions[token] * op->scale, ratio = pow(op->base, -2.0 / op->dims);
    for (int pair = 0; pair < op->dims / 2; pair++, turn *= ratio) {
        float factor = 1;
        if (op->factors) memcpy(&factor, (const char *)op->factors + 4 * pair, sizeof factor);
        dst[2 * pair] = (float)cos(turn / factor);
        dst[2 * pair + 1] = (float)sin(turn / factor);
    }
}

EXPORT void ISA(nt_angles)(const Step *step, const Angles *op) {
    pool_for(step->pool, turn_token, &(Job){step, op}, step->rows);
}
