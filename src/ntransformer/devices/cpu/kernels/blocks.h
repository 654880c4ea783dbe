// The form that every quantized type is decoded to, and the sink that decoders write to.
//
// A decoder works on LANES rows of a matrix at once, one in each lane, so it reads like scalar code
// for one block and no sum ever crosses lanes. It describes each weight as
//
//     d * scale * (code - offset)     or     d * scale * code - dmin * min
//
// with an unsigned code and integer scales. The sink either keeps that in a Panel or multiplies it
// by one row of activations at once. Both ways a block yields the same exact integers, which
// add_block alone turns into floats: that is why a result does not depend on the batch.
#pragma once

#include "simd.h"

enum {
    PIECE = 16, // weights that a decoder hands over at a time
    PIECES = SLAB / PIECE,
    NIBBLES = 0x0f0f0f0f,
};

typedef struct {
    int size, bytes; // of a block
    int group;       // weights that share a scale and a min: 16 or 32
    int top;         // the largest code
    int offset;      // 0 for the types that have mins
    int stride;      // if set, a word of codes holds weights so far apart: see `place_of`
    bool float_scales; // each group has a d of its own
} Format;

// SLAB columns of one row of activations, as int8 with an F32 scale for each block of the weights,
// and what the weights' offset or mins are multiplied by.
typedef struct {
    int8_t values[SLAB];
    float scales[SLAB / 32];
    union {
        uint32_t seeds[SLAB / 8]; // what each run starts from: -offset times its values
        int16_t sums[PIECES];     // of each group, for large blocks with mins
        float totals[PIECES];     // the same for small ones
    };
} Slab;
_Static_assert(sizeof(Slab) == SLAB_BYTES, "the workspace is sized by this");

// SLAB columns of LANES rows of weights.
typedef struct {
    vu codes[SLAB / 4];    // four to a lane, as flip_top_bits leaves them
    vu factors[PIECES];    // each group's scale, for dot_total
    vu mins[PIECES / 2];   // two groups' to a lane
    vf d[PIECES], dmin[SLAB / 32];
} Panel;

typedef struct {
    Format format;
    const uint8_t *const *rows;
    size_t at;    // of the block, in each row
    int block;    // within the slab
    const uint8_t *const *ahead;
    size_t ahead_at; // what to prefetch for each row
    Panel *panel;
    bool multiplies;
    const Slab *x;
    vu runs[2];  // that wait for their second piece
    vi dot;
    int fetched; // bytes of the block
} Sink;

INLINE bool is_small(Format format) { return format.size < SLAB; }

// Where a column's code is among those of a slab. Codes of a bit or two come out of a word most
// cheaply with one mask, so the activations are put in that order instead.
INLINE int place_of(Format format, int column) {
    if (!format.stride) return column;
    int within = column % (4 * format.stride);
    return column - within + within % format.stride * 4 + within / format.stride;
}

// Unsigned codes of 8 bits would overflow a 16-bit sum at once. Less their offset of 128, they fit.
INLINE bool is_signed(Format format) { return NARROW_RUNS && format.top > 128; }

// From codes to what is multiplied, and back.
INLINE vu flip_top_bits(Format format, vu codes) {
    return is_signed(format) ? codes ^ 0x80808080 : codes;
}

// The words of codes that make a run. Its seed takes the offset out, so that twice as many fit.
INLINE int run_length(Format format) {
    int largest = MAX(format.offset, format.top - format.offset);
    int fit = NARROW_RUNS ? INT16_MAX / (2 * 127 * largest) : 8;
    return MIN(format.group / 4, fit >= 8 ? 8 : fit >= 4 ? 4 : fit >= 2 ? 2 : 1);
}

// Multiplies one word of one of the slab's groups. Every run_length words, a new run starts.
INLINE vu extend_run(Format format, vu run, vu w, const Slab *x, size_t group, int word) {
    int words = format.group / 4, length = run_length(format);
    vu values = splat_word(x->values + format.group * group + 4 * word);
#if NARROW_RUNS
    if (is_signed(format)) return dot_signed(w, values);
#endif
    if (word % length) return dot_add(run, w, values);
    if (!format.offset) return dot_start(w, values);
    return dot_add(splat(x->seeds[words / length * group + word / length]), w, values);
}

INLINE vu unit_factor(void) { return splat(NARROW_RUNS ? 0x10001 : 1); }

// With float_scales a run is a whole group, and `dot` holds the bits of a float.
INLINE vi add_run(Format format, const Panel *panel, size_t group, vu run, vi dot) {
    vi total = dot_total(run, is_small(format) ? unit_factor() : panel->factors[group]);
    if (format.float_scales) return (vi)fmadd(panel->d[group], to_float(total), (vf)dot);
    // Left free to regroup a long sum, the compiler keeps every term alive and spills them.
    return (vi)held((vu)(dot + total));
}

// Adds a block's product to `sum`, given the sum of scale * (code - offset) * activation.
INLINE vf add_block(Format format, const Panel *panel, int block, const Slab *x, vi dot, vf sum) {
    vf product = format.float_scales ? (vf)dot : panel->d[block] * to_float(dot);
    if (!format.offset && is_small(format)) {
        product = fmadd(-panel->dmin[block], splat_float(x->totals[block]), product);
    } else if (!format.offset) {
        vi low = dot_pairs(splat_word(x->sums), panel->mins[0]);
        UNROLL for (int pair = 1; pair < SLAB / format.group / 2; pair++)
            low = add_pairs(low, splat_word(x->sums + 2 * pair), panel->mins[pair]);
        product = fmadd(-panel->dmin[block], to_float(low), product);
    }
    return fmadd(product, splat_float(x->scales[block]), sum);
}

// Prefetches a slab's worth of each row in turn, in step with the reads. In one burst the requests
// would stall the arithmetic. So when unpacking, the odd rows are left to the multiplying.
INLINE void look_ahead(Sink *sink, int bytes) {
    int blocks = SLAB / sink->format.size, block_bytes = sink->format.bytes;
    int before = MIN(sink->fetched, block_bytes), lanes = CEIL_DIV(LANES, blocks);
    sink->fetched += bytes;
    int after = MIN(sink->fetched, block_bytes);
    UNROLL for (int i = before * lanes / block_bytes; i < after * lanes / block_bytes; i++) {
        unsigned row = (unsigned)(sink->block * lanes + i) % LANES;
        if (sink->multiplies || row % 2 == 0)
            prefetch(sink->ahead[row] + sink->ahead_at, blocks * block_bytes);
    }
}

// Four words of the block, from byte `at` on.
INLINE void fetch(Sink *sink, int at, vu words[4]) {
    look_ahead(sink, 16);
    load_rows(sink->rows, sink->at + at, words);
}

INLINE vu fetch_word(Sink *sink, int at) {
    vu words[4];
    look_ahead(sink, 4);
    load_rows(sink->rows, sink->at + at, words);
    return words[0];
}

INLINE vf fetch_half(Sink *sink, int at) {
    look_ahead(sink, 4);
    return load_row_halves(sink->rows, sink->at + at);
}

INLINE void put_d(Sink *sink, vf d) { sink->panel->d[sink->block] = d; }
INLINE void put_dmin(Sink *sink, vf dmin) { sink->panel->dmin[sink->block] = dmin; }

// The mins of four groups from `first` on, one in each byte.
INLINE void put_mins(Sink *sink, int first, vu bytes) {
    sink->panel->mins[first / 2] = pick_bytes(bytes, 0, NONE, 1, NONE);
    sink->panel->mins[first / 2 + 1] = pick_bytes(bytes, 2, NONE, 3, NONE);
}

// The scales of groups `first` and the next, as the signed halves of each lane.
// They come before the groups' codes.
INLINE void put_scale_pair(Sink *sink, int first, vu pair) {
    vu *factors = sink->panel->factors + first;
    factors[0] = NARROW_RUNS ? pick_bytes(pair, 0, 1, 0, 1) : (vu)((vi)(pair << 16) >> 16);
    factors[1] = NARROW_RUNS ? pick_bytes(pair, 2, 3, 2, 3) : (vu)((vi)pair >> 16);
}

// The scales of four groups from `first` on, one in each signed byte.
INLINE void put_scales(Sink *sink, int first, vu bytes) {
    if (!sink->format.offset) { // The types with mins have no negative scale.
        UNROLL for (int i = 0; i < 4; i++)
            sink->panel->factors[first + i] =
                pick_bytes(bytes, i, NONE, NARROW_RUNS ? i : NONE, NONE);
        return;
    }
    put_scale_pair(sink, first, (vu)((vi16)pick_bytes(bytes, NONE, 0, NONE, 1) >> 8));
    put_scale_pair(sink, first + 2, (vu)((vi16)pick_bytes(bytes, NONE, 2, NONE, 3) >> 8));
}

// The codes of the block's weights from PIECE * piece on. Groups of 16 may come in any order. Those
// of 32 come in order, each with its first piece first, but an even one may mingle with the next.
INLINE void put_codes(Sink *sink, size_t piece, const vu codes[4]) {
    Format format = sink->format;
    size_t pieces = format.group / PIECE;
    size_t group = sink->block * (format.size / format.group) + piece / pieces;
    vu *run = &sink->runs[run_length(format) > 4 ? piece / 2 % 2 : 0];
    UNROLL for (int i = 0; i < 4; i++) {
        int word = piece % pieces * 4 + i;
        vu w = flip_top_bits(format, codes[i]);
        if (!sink->multiplies) {
            sink->panel->codes[format.group / 4 * group + word] = w;
            continue;
        }
        *run = extend_run(format, *run, w, sink->x, group, word);
        if ((word + 1) % run_length(format)) continue;
        sink->dot = add_run(format, sink->panel, group, *run, sink->dot);
    }
}

// put_codes of an expression in `i`, the word of the piece.
#define PUT_CODES(sink, piece, expression)                           \
    do {                                                             \
        vu codes_[4];                                                \
        UNROLL for (int i = 0; i < 4; i++) codes_[i] = (expression); \
        put_codes(sink, piece, codes_);                              \
    } while (0)

// In each byte, `count` bits moved from bit `from` to bit `to`, and the rest cleared.
INLINE vu field(vu v, int from, int count, int to) {
    return (from > to ? v >> (from - to) : v << (to - from)) &
           (0x01010101u * ((1 << count) - 1) << to);
}
