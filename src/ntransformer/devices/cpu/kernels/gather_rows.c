// dst[i] = src[gathered[i]] for each output i.
// Split:  none; it is a few rows' copy.
#include "simd.h"

EXPORT void ISA(nt_gather_rows)(const Step *step, const GatherRows *op) {
    size_t width = op->width;
    for (int i = 0; i < step->outputs; i++)
        memcpy(op->dst + i * width, op->src + step->gathered[i] * width, width * sizeof(float));
}
