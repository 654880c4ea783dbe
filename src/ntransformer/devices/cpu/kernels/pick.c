// dst[i] = src[picked[i]] for each output i.
// Split:  none; it is a few rows' copy.
#include "simd.h"

EXPORT void ISA(nt_pick)(const Step *step, const Pick *op) {
    size_t width = op->width;
    for (int i = 0; i < step->outputs; i++)
        memcpy(op->dst + i * width, op->src + step->picked[i] * width, width * sizeof(float));
}
