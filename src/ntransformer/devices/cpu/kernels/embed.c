// dst[t] = token t's row of the embedding table, as F32, times a scale.
// Layout: a token's rows of all tables side by side, as stored.
// Split:  a task for each LANES tokens, which the matmuls' decoders take as the rows of a matrix.
// Needs:  width a multiple of the block size, and of 32.   Limit: nothing that shows in a profile.
#include "pool.h"
#include "types.h"

typedef struct {
    const Step *step;
    const Embed *op;
} Job;

static vi signed_half(vu pair, int which) { return (vi)(which ? pair : pair << 16) >> 16; }

static vf weights_at(Format format, const Panel *panel, int column) {
    int place = place_of(format, column);
    vi code = (vi)(flip_top_bits(format, panel->codes[place / 4]) >> place % 4 * 8 & 0xff);
    int block = column / format.size, group = column / format.group;
    vf scale = panel->d[format.float_scales ? group : block];
    if (!is_small(format)) scale *= to_float(signed_half(panel->factors[group], 0));
    if (format.offset) return scale * to_float(code - format.offset);
    vf min = panel->dmin[block];
    if (!is_small(format)) min *= to_float(signed_half(panel->mins[group / 2], group % 2));
    return scale * to_float(code) - min;
}

static void embed_tokens(const void *context, int index) {
    const Job *job = context;
    const Embed *op = job->op;
    int first = index * LANES, tokens = MIN(LANES, job->step->rows - first);
    float *dst = op->dst + (size_t)first * op->width;
    const uint8_t *rows[LANES];
    for (int t = 0; t < LANES; t++)
        rows[t] = job->step->embeddings + op->offset + (first + MIN(t, tokens - 1)) * op->stride;

    if (is_float(op->type)) {
        for (int t = 0; t < tokens; t++)
            for (int column = 0; column < op->width; column += LANES)
                store(dst + (size_t)t * op->width + column,
                      load_floats(op->type, rows[t], column) * op->scale);
        return;
    }
    const Type *type = &ISA(quant_types)[op->type];
    Panel panel;
    for (int column = 0; column < op->width; column++) {
        if (column % SLAB == 0) type->unpack(rows, rows, 0, column / SLAB, op->width, &panel);
        vf values = weights_at(type->format, &panel, column % SLAB) * op->scale;
        for (int t = 0; t < tokens; t++) dst[(size_t)t * op->width + column] = values[t];
    }
}

EXPORT void ISA(nt_embed)(const Step *step, const Embed *op) {
    pool_for(step->pool, embed_tokens, &(Job){step, op}, CEIL_DIV(step->rows, LANES));
}
