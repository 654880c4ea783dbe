// What Linear and Experts share: staging rows of activations, and multiplying a tile by them.
#pragma once

#include "quantize.h"
#include "rowwise.h"
#include "types.h"

typedef enum { FLOATS, SMALL_BLOCKS, LARGE_BLOCKS, FORMS } Form;

enum {
    FEW_TOKENS = 16,  // up to which reading the weights shows in the time
    BAND_AHEAD = 384, // bytes that each band is prefetched by
};

// Rows of activations, in each form that some matrix needs: F32, or int8 with an F32 scale for
// each 32 or 256 values.
typedef struct {
    int tokens, columns;
    void *forms[FORMS];
} Staged;

// The rows of a matrix that make a tile. Some may lie past its end.
typedef struct {
    int rows[TILE_ROWS];
    int tokens; // that the whole matrix is multiplied by
    bool adjacent;
} Choice;

typedef vf Products[2];

static Form form_for(const Matrix *matrix) {
    if (is_float(matrix->type)) return FLOATS;
    return is_small(ISA(quant_types)[matrix->type].format) ? SMALL_BLOCKS : LARGE_BLOCKS;
}

// Makes room at `*free` for the form that the matrix needs.
static void reserve_form(Staged *staged, const Matrix *matrix, uint8_t **free) {
    Form form = form_for(matrix);
    if (staged->forms[form]) return;
    staged->forms[form] = *free;
    *free += staged->tokens * (form == FLOATS ? staged->columns * sizeof(float)
                                              : CEIL_DIV(staged->columns, SLAB) * sizeof(Slab));
}

INLINE void fill_slab(Slab *slab, const float *x, int columns, int block_size) {
    for (int block = 0; block * block_size < columns; block++)
        slab->scales[block] =
            quantize(x + block * block_size, block_size, slab->values + block * block_size);
    for (int piece = 0; piece < columns / PIECE; piece++) {
        int16_t sum = 0;
        ROLLED for (int i = 0; i < PIECE; i++) sum += slab->values[piece * PIECE + i];
        slab->sums16[piece] = sum;
    }
    if (block_size == SLAB)
        for (int i = 0; i < SLAB / 32; i++)
            slab->sums32[i] = slab->sums16[2 * i] + slab->sums16[2 * i + 1];
}

static void stage_row(const Staged *staged, int token, const float *row, Norm norm) {
    float gain = norm.weight ? inverse_rms(row, staged->columns, norm.epsilon) : 1;
    float *floats = staged->forms[FLOATS];
    Slab *small = staged->forms[SMALL_BLOCKS], *large = staged->forms[LARGE_BLOCKS];
    for (int first = 0; first < staged->columns; first += SLAB) {
        int columns = MIN(SLAB, staged->columns - first);
        const float *x = row + first;
        float normed[SLAB];
        if (norm.weight) {
            for (int i = 0; i < columns; i += LANES)
                store(normed + i, load(x + i) * gain * load(norm.weight + first + i));
            x = normed;
        }
        size_t slab = (size_t)(first / SLAB) * staged->tokens + token;
        if (floats)
            memcpy(floats + (size_t)token * staged->columns + first, x, columns * sizeof *x);
        if (small) fill_slab(small + slab, x, columns, 32);
        if (large) fill_slab(large + slab, x, SLAB, SLAB);
    }
}

static int tiles_of(const Matrix *matrix) { return CEIL_DIV(matrix->rows, TILE_ROWS); }

// As many as the matmul reads side by side.
static int bands_of(const Matrix *matrix, int tokens) {
    if (tokens > FEW_TOKENS) return 1;
    if (is_float(matrix->type)) return FLOAT_ROWS_AT_ONCE;
    return tokens == 1 ? LANES : TILE_ROWS;
}

// Neighbouring rows, read side by side, defeat the hardware's prefetcher. So a tile takes its rows
// from bands of the matrix, each of which is then one long stream. Each band starts a tile further
// in than the last, or they would all fall into the same sets of the caches.
static void choose_rows(const Matrix *matrix, int tokens, int tile, Choice *choice) {
    int tiles = tiles_of(matrix), bands = bands_of(matrix, tokens), each = TILE_ROWS / bands;
    choice->tokens = tokens;
    choice->adjacent = bands == 1 && (tile + 1) * TILE_ROWS <= matrix->rows;
    for (int band = 0; band < bands; band++) {
        for (int i = 0; i < each; i++)
            choice->rows[i * bands + band] = (band * tiles + tile) * each + i;
        if (++tile == tiles) tile = 0;
    }
}

// Leaves only that half of the tile's rows.
INLINE void keep_half(const Matrix *matrix, int half, Choice *choice) {
    choice->adjacent = false;
    for (int i = 0; i < LANES; i++) choice->rows[(1 - half) * LANES + i] = matrix->rows;
}

static void add_bias(const Matrix *matrix, const Choice *choice, int tokens, Products *products) {
    float biases[TILE_ROWS];
    for (int i = 0; i < TILE_ROWS; i++)
        biases[i] = weight_at(matrix->bias, MIN(choice->rows[i], matrix->rows - 1));
    for (int t = 0; t < tokens; t++)
        for (int half = 0; half < 2; half++) products[t][half] += load(biases + half * LANES);
}

// The chosen rows times up to TILE_TOKENS staged ones from `token` on, plus the matrix's bias.
static void multiply(const Matrix *matrix, const Choice *choice, const Staged *staged, int token,
                     int tokens, Products *products) {
    Tile tile; // Not zeroed, which would show in the time of a short row.
    tile.columns = staged->columns;
    tile.tokens = tokens;
    tile.ahead = choice->tokens <= FEW_TOKENS ? BAND_AHEAD : TILE_ROWS * matrix->row_bytes;
    for (int i = 0; i < TILE_ROWS; i++)
        tile.rows[i] = matrix->data + MIN(choice->rows[i], matrix->rows - 1) * matrix->row_bytes;
    Form form = form_for(matrix);
    if (form == FLOATS) {
        tile.floats = (const float *)staged->forms[form] + (size_t)token * tile.columns;
        ISA(multiply_floats)(matrix->type, &tile, products);
    } else {
        const Type *type = &ISA(quant_types)[matrix->type];
        tile.slabs = (const Slab *)staged->forms[form] + token;
        tile.slab_stride = staged->tokens;
        if (tokens > 1) type->multiply_many(&tile, products);
        else
            for (int half = 0; half < 2; half++) {
                bool empty = choice->rows[half * LANES] >= matrix->rows;
                products[0][half] = empty ? (vf){0} : type->multiply_one(&tile, half);
            }
    }
    if (matrix->bias) add_bias(matrix, choice, tokens, products);
}

// One token's products, each to its row of `dst`, plus that row of `residual` if there is one.
INLINE void write_products(const Matrix *matrix, const Choice *choice, const Products products,
                           const float *residual, float *dst) {
    if (choice->adjacent) {
        for (int half = 0, at = choice->rows[0]; half < 2; half++, at += LANES)
            store(dst + at, residual ? products[half] + load(residual + at) : products[half]);
        return;
    }
    for (int i = 0; i < TILE_ROWS; i++) {
        int row = choice->rows[i];
        float product = products[i / LANES][i % LANES];
        if (row < matrix->rows) dst[row] = residual ? product + residual[row] : product;
    }
}
