// dst = F32 rows as Q4_K, Q3_K, Q2_K or Q4_0 blocks, with the least weighted squared error found.
// Layout: a row to a lane, as in the decoders, so the search reads like scalar code for one block.
// Split:  a task for each LANES rows.
// Needs:  columns a multiple of the block size.   Limit: arithmetic, about 15 trials a weight.
//
// Each group's weights are rounded on a few trial grids, and least squares gives the scale and min
// that suit each rounding. The best are then put on the block's integer ladder, trying both rungs.
#include <math.h>

#include "pool.h"
#include "simd.h"

enum { Q4_0 = 2, Q2_K = 10, Q3_K = 11, Q4_K = 12, BLOCK = 256, GROUPS = 16 };

// A weight is scale * code - min.
typedef struct {
    int group, lowest, highest; // the weights that share a scale, and the range of their codes
    int rungs;                  // the largest integer scale
    float clip;                 // how much of a group's range each further trial gives up
} Grid;

typedef struct {
    vf scale, min, error;
} Fit;

typedef struct {
    vf x[BLOCK], cost[BLOCK];
    vi codes[BLOCK], scales[GROUPS], mins[GROUPS];
    uint16_t d[LANES], dmin[LANES];
} Block;

INLINE vf smaller(vf a, vf b) { return choose(a < b, a, b); }
INLINE vf larger(vf a, vf b) { return choose(a > b, a, b); }
INLINE vf magnitude(vf v) { return (vf)((vi)v & INT32_MAX); }
INLINE vf inverse(vf v) { return choose(magnitude(v) > 1e-30f, 1 / v, (vf){0}); }

INLINE vf round_within(vf v, int lowest, int highest) {
    return smaller(larger(v, splat_float(lowest)), splat_float(highest)) + 0x1.8p23f - 0x1.8p23f;
}

INLINE Fit better(Fit a, Fit b) {
    vi wins = b.error < a.error;
    return (Fit){choose(wins, b.scale, a.scale), choose(wins, b.min, a.min),
                 choose(wins, b.error, a.error)};
}

// Rounds on the trial grid, then solves for the grid that suits those codes best. Errors leave out
// the sum of cost * x * x, which all trials share.
INLINE Fit refit(Grid grid, const vf *x, const vf *cost, vf total, vf sum_x, vf scale, vf min) {
    vf step = inverse(scale), shift = min * step, sum_q = {0}, sum_qq = {0}, sum_qx = {0};
    for (int i = 0; i < grid.group; i++) {
        vf q = round_within(fmadd(x[i], step, shift), grid.lowest, grid.highest), cq = cost[i] * q;
        sum_q += cq;
        sum_qq = fmadd(cq, q, sum_qq);
        sum_qx = fmadd(cq, x[i], sum_qx);
    }
    scale = sum_qx * inverse(sum_qq);
    min = (vf){0};
    if (grid.lowest == 0) {
        vf spread = total * sum_qq - sum_q * sum_q;
        vf sloped = (total * sum_qx - sum_q * sum_x) * inverse(spread);
        sloped = choose(spread > 1e-4f * total * sum_qq, sloped, (vf){0});
        vf below = (sloped * sum_q - sum_x) * inverse(total);
        scale = choose(below > 0, sloped, scale);
        min = larger(below, min);
    }
    return (Fit){scale, min, min * sum_x - scale * sum_qx};
}

INLINE Fit fit_group(Grid grid, const vf *x, const vf *cost) {
    vf low = {0}, high = x[0], total = {0}, sum_x = {0};
    for (int i = 0; i < grid.group; i++) {
        low = smaller(low, x[i]);
        high = larger(high, x[i]);
        total += cost[i];
        sum_x = fmadd(cost[i], x[i], sum_x);
    }
    vf extreme = choose(high > -low, high, low);
    Fit best = {.error = splat_float(INFINITY)};
    ROLLED for (int trial = 0; trial < 10; trial++) {
        vf scale, min = {0};
        if (trial == 9) {
            scale = best.scale, min = best.min;
        } else if (grid.lowest == 0) {
            vf bottom = low + (high - low) * (grid.clip * (trial / 3 - 0.5f));
            vf top = high - (high - low) * (grid.clip * (trial % 3 - 0.5f));
            scale = (top - bottom) / (float)grid.highest, min = -bottom;
        } else {
            // The side with one code more usually suits the extreme, but not always.
            float reach = trial < 6 ? grid.lowest * (1 + grid.clip * (trial - 2))
                                    : grid.highest * (1 + grid.clip * (trial - 7));
            scale = extreme / reach;
        }
        best = better(best, refit(grid, x, cost, total, sum_x, scale, min));
    }
    return best;
}

INLINE vf error_on(Grid grid, const vf *x, const vf *cost, vf scale, vf min) {
    vf step = inverse(scale), shift = min * step, error = {0};
    for (int i = 0; i < grid.group; i++) {
        vf q = round_within(fmadd(x[i], step, shift), grid.lowest, grid.highest);
        vf miss = fmadd(q, scale, -min) - x[i];
        error = fmadd(cost[i] * miss, miss, error);
    }
    return error;
}

INLINE void set_codes(Grid grid, Block *block, int first, vf scale, vf min) {
    vf step = inverse(scale), shift = min * step;
    for (int i = first; i < first + grid.group; i++) {
        vf q = round_within(fmadd(block->x[i], step, shift), grid.lowest, grid.highest);
        block->codes[i] = nearest(q) - grid.lowest;
    }
}

INLINE vf as_half(uint16_t *halves, vf v) {
    store_halves(halves, smaller(larger(v, splat_float(-65504)), splat_float(65504)));
    return load_halves(halves);
}

INLINE void fit_block(Grid grid, Block *block) {
    int groups = BLOCK / grid.group, has_min = grid.lowest == 0;
    int lowest_rung = has_min ? 0 : -grid.rungs - 1;
    Fit fits[GROUPS];
    vf top_scale = {0}, top_min = {0};
    for (int g = 0; g < groups; g++) {
        fits[g] = fit_group(grid, block->x + g * grid.group, block->cost + g * grid.group);
        top_scale = choose(magnitude(fits[g].scale) > magnitude(top_scale), fits[g].scale, top_scale);
        top_min = larger(top_min, fits[g].min);
    }
    vf d = as_half(block->d, top_scale / (float)(has_min ? grid.rungs : lowest_rung));
    vf dmin = as_half(block->dmin, top_min / (float)grid.rungs);
    for (int g = 0; g < groups; g++) {
        int first = g * grid.group;
        vf scale = fits[g].scale * inverse(d) - 0.5f, min = fits[g].min * inverse(dmin) - 0.5f;
        Fit best = {.error = splat_float(INFINITY)};
        for (int trial = 0; trial < (has_min ? 4 : 2); trial++) {
            Fit rung = {round_within(scale + (float)(trial % 2), lowest_rung, grid.rungs),
                        round_within(min + (float)(trial / 2), 0, grid.rungs)};
            rung.error = error_on(grid, block->x + first, block->cost + first, d * rung.scale,
                                  dmin * rung.min);
            best = better(best, rung);
        }
        block->scales[g] = nearest(best.scale) - lowest_rung;
        block->mins[g] = nearest(best.min);
        set_codes(grid, block, first, d * best.scale, dmin * best.min);
    }
}

// Byte i of `out` takes `bits` bits, from bit `from` on, of codes i, i + stride, i + 2 stride...
INLINE void interleave(vi *out, const vi *codes, int stride, int from, int bits) {
    for (int i = 0; i < stride; i++) {
        out[i] = (vi){0};
        UNROLL for (int plane = 0; plane < 8 / bits; plane++)
            out[i] |= (codes[i + plane * stride] >> from & ((1 << bits) - 1)) << plane * bits;
    }
}

INLINE void put_half(vi *out, const uint16_t *halves) {
    for (int lane = 0; lane < LANES; lane++)
        out[0][lane] = halves[lane] & 0xff, out[1][lane] = halves[lane] >> 8;
}

// The encoders give a block's bytes, one to a word. The layouts are told in decode_*.h.
static void encode_q4_0(Block *block, vi *out) {
    Grid grid = {32, -8, 7, .clip = 0.04f};
    set_codes(grid, block, 0, as_half(block->d, fit_group(grid, block->x, block->cost).scale),
              (vf){0});
    put_half(out, block->d);
    interleave(out + 2, block->codes, 16, 0, 4);
}

static void encode_q2_k(Block *block, vi *out) {
    fit_block((Grid){16, 0, 3, 15, 0.12f}, block);
    for (int g = 0; g < 16; g++) out[g] = block->scales[g] | block->mins[g] << 4;
    for (int part = 0; part < 2; part++)
        interleave(out + 16 + 32 * part, block->codes + 128 * part, 32, 0, 2);
    put_half(out + 80, block->d);
    put_half(out + 82, block->dmin);
}

static void encode_q3_k(Block *block, vi *out) {
    fit_block((Grid){16, -4, 3, 31, 0.08f}, block);
    interleave(out, block->codes, 32, 2, 1);
    for (int part = 0; part < 2; part++)
        interleave(out + 32 + 32 * part, block->codes + 128 * part, 32, 0, 2);
    interleave(out + 96, block->scales, 8, 0, 4);
    interleave(out + 104, block->scales, 4, 4, 2);
    put_half(out + 108, block->d);
}

static void encode_q4_k(Block *block, vi *out) {
    fit_block((Grid){32, 0, 15, 63, 0.025f}, block);
    put_half(out, block->d);
    put_half(out + 2, block->dmin);
    const vi *scales = block->scales, *mins = block->mins;
    for (int g = 0; g < 4; g++) {
        out[4 + g] = scales[g] | scales[g + 4] >> 4 << 6;
        out[8 + g] = mins[g] | mins[g + 4] >> 4 << 6;
        out[12 + g] = (scales[g + 4] & 15) | (mins[g + 4] & 15) << 4;
    }
    for (int part = 0; part < 4; part++)
        interleave(out + 16 + 32 * part, block->codes + 64 * part, 32, 0, 4);
}

// Plain least squares clips the largest weights, which a model misses most. So they count for more.
static void set_costs(Block *block, int size, const float *importance) {
    vf mean = {0};
    for (int i = 0; i < size; i++) mean += magnitude(block->x[i]);
    vf unit = inverse(mean / (float)size);
    for (int i = 0; i < size; i++)
        block->cost[i] = fmadd(magnitude(block->x[i]), unit, splat_float(1)) * importance[i];
}

static void requantize_rows(const void *context, int index) {
    const Requantize *op = context;
    int first = index * LANES, count = MIN(LANES, op->rows - first);
    int size = op->type == Q4_0 ? 32 : BLOCK, bytes = op->row_bytes / (op->columns / size);
    const uint8_t *rows[LANES];
    for (int r = 0; r < LANES; r++)
        rows[r] = (const uint8_t *)(op->src + (size_t)(first + MIN(r, count - 1)) * op->columns);
    Block block;
    vi out[BLOCK];
    for (int column = 0; column < op->columns; column += size) {
        for (int i = 0; i < size; i += 4) {
            vu words[4];
            load_rows(rows, 4 * (size_t)(column + i), words);
            memcpy(block.x + i, words, sizeof words);
        }
        set_costs(&block, size, op->importance + column);
        if (op->type == Q4_0) encode_q4_0(&block, out);
        if (op->type == Q2_K) encode_q2_k(&block, out);
        if (op->type == Q3_K) encode_q3_k(&block, out);
        if (op->type == Q4_K) encode_q4_k(&block, out);
        for (int r = 0; r < count; r++) {
            uint8_t *dst = op->dst + (first + r) * op->row_bytes + column / size * bytes;
            for (int i = 0; i < bytes; i++) dst[i] = (uint8_t)out[i][r];
        }
    }
}

EXPORT void ISA(nt_requantize)(const Step *step, const Requantize *op) {
    pool_for(step->pool, requantize_rows, op, CEIL_DIV(op->rows, LANES));
}
