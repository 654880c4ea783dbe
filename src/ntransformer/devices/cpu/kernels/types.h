// The tensor types, and what the ops need of each.
#pragma once

#include "blocks.h"
#include "grids.h"

// The name, GGUF's code, and the fields of Format.
#define QUANT_TYPES(X)                                              \
    X(q1_0, 41, 128, 18, 32, 2, 1, .stride = 8)                     \
    X(q2_0, 42, 64, 18, 32, 3, 1, .stride = 4)                      \
    X(nvfp4, 40, 64, 36, 16, 2 * MXFP4_OFFSET, MXFP4_OFFSET, .float_scales = true) \
    X(q4_0, 2, 32, 18, 32, 15, 8)                                   \
    X(q4_1, 3, 32, 20, 32, 15, 0)                                   \
    X(q5_0, 6, 32, 22, 32, 31, 16)                                  \
    X(q5_1, 7, 32, 24, 32, 31, 0)                                   \
    X(q8_0, 8, 32, 34, 32, 255, 128)                                \
    X(q2_k, 10, 256, 84, 16, 3, 0)                                  \
    X(q3_k, 11, 256, 110, 16, 7, 4)                                 \
    X(q4_k, 12, 256, 144, 32, 15, 0)                                \
    X(q5_k, 13, 256, 176, 32, 31, 0)                                \
    X(q6_k, 14, 256, 210, 16, 63, 32)                               \
    X(iq2_xxs, 16, 256, 66, 32, 2 * IQ2_OFFSET, IQ2_OFFSET)         \
    X(iq2_xs, 17, 256, 74, 16, 2 * IQ2_OFFSET, IQ2_OFFSET)          \
    X(iq3_xxs, 18, 256, 98, 32, 2 * IQ3_XXS_OFFSET, IQ3_XXS_OFFSET) \
    X(iq1_s, 19, 256, 50, 32, 2 * IQ1_OFFSET, IQ1_OFFSET)           \
    X(iq4_nl, 20, 32, 18, 32, 255, 128)                             \
    X(iq3_s, 21, 256, 110, 32, 2 * IQ3_S_OFFSET, IQ3_S_OFFSET)      \
    X(iq2_s, 22, 256, 82, 16, 2 * IQ2_OFFSET, IQ2_OFFSET)           \
    X(iq4_xs, 23, 256, 136, 32, 255, 128)                           \
    X(iq1_m, 29, 256, 56, 16, 2 * IQ1_OFFSET, IQ1_OFFSET)           \
    X(mxfp4, 39, 32, 17, 32, 2 * MXFP4_OFFSET, MXFP4_OFFSET)

enum { F32 = 0, F16 = 1, BF16 = 30, TYPE_CODES = 43 };

enum {
    TILE_ROWS = 2 * LANES, // of a matrix, multiplied at a time
    TILE_TOKENS = 256,     // the most rows of activations that a tile is multiplied by
    FLOAT_ROWS_AT_ONCE = 4,
};

// While slab s is read, each row has a slab's worth of bytes prefetched, from its start + s * step.
typedef struct {
    const uint8_t *starts[TILE_ROWS];
    size_t step;
} Ahead;

// TILE_ROWS rows of a matrix and some rows of activations. Those are called tokens here.
typedef struct {
    const uint8_t *rows[TILE_ROWS]; // past the end of the matrix, its last row again
    Ahead ahead;                    // of a quantized matrix
    int columns, tokens;
    const Slab *slabs; // [slab][token] for a quantized type
    size_t slab_stride;
    const float *floats; // [token][column] for a float type
} Tile;

typedef struct {
    Format format; // all 0 for a float type
    void (*unpack)(const uint8_t *const rows[LANES], const uint8_t *const ahead[LANES], size_t step,
                   int slab, int columns, Panel *panel);
    vf (*multiply_one)(const Tile *tile, int half); // for a batch of one token
    void (*multiply_many)(const Tile *tile, vf products[][2]);
} Type;

extern const Type ISA(quant_types)[TYPE_CODES];

void ISA(multiply_floats)(int type, const Tile *tile, vf products[][2]);

INLINE bool is_float(int type) { return type == F32 || type == F16 || type == BF16; }

INLINE vf load_floats(int type, const uint8_t *row, size_t column) {
    if (type == F32) return load(row + 4 * column);
    return type == F16 ? load_halves(row + 2 * column) : load_bfloats(row + 2 * column);
}
