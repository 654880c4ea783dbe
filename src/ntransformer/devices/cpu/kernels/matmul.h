// What Linear and Experts share: staging rows of activations, and multiplying a tile by them.
#pragma once

#include "quantize.h"
#include "rowwise.h"
#include "types.h"

enum {
    FEW_TOKENS = 16,  // up to which reading the weights shows in the time
    SHORT_ROW = 4096, // bytes up to which a tile is small enough to be prefetched whole
    BAND_AHEAD = 384, // the fewest bytes that each band is prefetched by
};

// Rows of activations as F32, for the float types, or as Slabs for one quantized type.
typedef struct {
    int type;
    void *data;
} Form;

// Rows of activations, in each form that some matrix needs.
typedef struct {
    int tokens, columns, count;
    Form forms[MAX_WEIGHTS];
} Staged;

// The rows of a matrix that make a tile. Some may lie past its end.
typedef struct {
    int rows[TILE_ROWS];
    int tokens; // that the whole matrix is multiplied by
    bool adjacent;
} Choice;

typedef vf Products[2];

static int form_type(const Matrix *matrix) { return is_float(matrix->type) ? F32 : matrix->type; }

static const void *find_form(const Staged *staged, const Matrix *matrix) {
    for (int i = 0; i < staged->count; i++)
        if (staged->forms[i].type == form_type(matrix)) return staged->forms[i].data;
    return NULL;
}

// Makes room at `*free` for the form that the matrix needs.
static void reserve_form(Staged *staged, const Matrix *matrix, uint8_t **free) {
    if (find_form(staged, matrix)) return;
    staged->forms[staged->count++] = (Form){form_type(matrix), *free};
    size_t slabs = CEIL_DIV(staged->columns, SLAB) * sizeof(Slab);
    *free += staged->tokens * (is_float(matrix->type) ? staged->columns * sizeof(float) : slabs);
}

// The runs of `words` words each from run `first` on, against weights that all have that code.
INLINE vu uniform_runs(const Slab *slab, int first, int words, int code) {
    const uint8_t *starts[LANES];
    for (int i = 0; i < LANES; i++)
        starts[i] = (const uint8_t *)slab->values + (first + i) * 4 * words % SLAB;
    vu runs = {0}, values[4];
    for (int word = 0; word < words; word += 4) {
        load_rows(starts, 4 * word, values);
        UNROLL for (int i = 0; i < 4; i++)
            if (i < words) runs = dot_add(runs, splat(0x01010101u * code), values[i]);
    }
    return runs;
}

INLINE void reorder(Format format, int8_t *values, int columns) {
    for (int8_t *run = values; run < values + columns; run += 32) {
        int8_t before[32];
        memcpy(before, run, 32);
        _Pragma("GCC unroll 32") for (int i = 0; i < 32; i++) run[place_of(format, i)] = before[i];
    }
}

static void fill_slab(Format format, Slab *slab, const float *x, int columns) {
    if (format.size == 32) // The usual size, which the compiler unrolls.
        for (int block = 0; block < columns / 32; block++)
            slab->scales[block] = quantize(x + 32 * block, 32, slab->values + 32 * block);
    else if (!is_small(format)) slab->scales[0] = quantize(x, SLAB, slab->values);
    else
        for (int block = 0, at = 0; at < columns; block++, at += format.size)
            slab->scales[block] = quantize(x + at, format.size, slab->values + at);
    if (format.stride == 4) reorder((Format){.stride = 4}, slab->values, columns);
    if (format.stride == 8) reorder((Format){.stride = 8}, slab->values, columns);

    int words = format.offset ? run_length(format) : format.group / 4;
    for (int first = 0; !is_signed(format) && first * 4 * words < columns; first += LANES) {
        vu runs = uniform_runs(slab, first, words, MAX(format.offset, 1));
        if (format.offset) {
            vu seeds = NARROW_RUNS ? (vu) - (vu16)runs : -runs;
            memcpy(slab->seeds + first, &seeds, sizeof seeds);
            continue;
        }
        vi sums = dot_total(runs, unit_factor());
        if (is_small(format)) store(slab->totals + first, to_float(sums));
        else
            for (int i = 0; i < LANES; i++) slab->sums[first + i] = (int16_t)sums[i];
    }
}

static void stage_row(const Staged *staged, int token, const float *row, Norm norm) {
    float gain = norm.weight ? inverse_rms(row, staged->columns, norm.epsilon) : 1;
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
        for (const Form *form = staged->forms; form < staged->forms + staged->count; form++) {
            if (form->type == F32)
                memcpy((float *)form->data + (size_t)token * staged->columns + first, x,
                       columns * sizeof *x);
            else
                fill_slab(ISA(quant_types)[form->type].format, (Slab *)form->data + slab, x,
                          columns);
        }
    }
}

static int tiles_of(const Matrix *matrix) { return CEIL_DIV(matrix->rows, TILE_ROWS); }

// For one token, Zen is up to a quarter quicker with one stream of prefetches than with bands.
static bool prefers_one_stream(void) {
#if defined(__AVX2__)
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

// As many as the matmul reads side by side.
static int bands_of(const Matrix *matrix, int tokens) {
    if (tokens > FEW_TOKENS) return 1;
    if (is_float(matrix->type)) return FLOAT_ROWS_AT_ONCE;
    if (tokens == 1) return prefers_one_stream() ? 1 : LANES;
    return matrix->row_bytes <= SHORT_ROW ? 1 : TILE_ROWS;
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

// Bands are each prefetched a little way ahead. Otherwise it is the next rows, from first to last.
static void plan_prefetches(const Matrix *matrix, const Choice *choice, Tile *tile) {
    Format format = ISA(quant_types)[matrix->type].format;
    size_t slab = (size_t)format.bytes * (SLAB / format.size);
    if (bands_of(matrix, choice->tokens) > 1) {
        // The rows take turns, so the last one's lead is a slab shorter than this.
        size_t lead = MAX(BAND_AHEAD, 11 * slab / 4);
        for (int i = 0; i < TILE_ROWS; i++) tile->ahead.starts[i] = tile->rows[i] + lead;
        tile->ahead.step = slab;
        return;
    }
    if (choice->tokens == 1) { // Half of the tile is read at a time.
        for (int i = 0; i < TILE_ROWS; i++)
            tile->ahead.starts[i] =
                tile->rows[i / LANES * LANES] + LANES * matrix->row_bytes + i % LANES * slab;
        tile->ahead.step = LANES * slab;
        return;
    }
    // The even rows' turns come while unpacking, and the odd rows' after that.
    const uint8_t *next = tile->rows[0] + TILE_ROWS * matrix->row_bytes;
    for (int i = 0; i < TILE_ROWS; i++)
        tile->ahead.starts[i] = next + (i / 2 + i % 2 * LANES) * slab;
    tile->ahead.step = TILE_ROWS * slab;
}

// The chosen rows times up to TILE_TOKENS staged ones from `token` on, times the matrix's multiplier
// and plus its bias.
static void multiply(const Matrix *matrix, const Choice *choice, const Staged *staged, int token,
                     int tokens, Products *products) {
    Tile tile; // Not zeroed, which would show in the time of a short row.
    tile.columns = staged->columns;
    tile.tokens = tokens;
    for (int i = 0; i < TILE_ROWS; i++)
        tile.rows[i] = matrix->data + MIN(choice->rows[i], matrix->rows - 1) * matrix->row_bytes;
    const void *form = find_form(staged, matrix);
    if (is_float(matrix->type)) {
        tile.floats = (const float *)form + (size_t)token * tile.columns;
        ISA(multiply_floats)(matrix->type, &tile, products);
    } else {
        const Type *type = &ISA(quant_types)[matrix->type];
        plan_prefetches(matrix, choice, &tile);
        tile.slabs = (const Slab *)form + token;
        tile.slab_stride = staged->tokens;
        if (tokens > 1) type->multiply_many(&tile, products);
        else
            for (int half = 0; half < 2; half++) {
                bool empty = choice->rows[half * LANES] >= matrix->rows;
                products[0][half] = empty ? (vf){0} : type->multiply_one(&tile, half);
            }
    }
    if (matrix->multiplier)
        for (int t = 0; t < tokens; t++)
            for (int half = 0; half < 2; half++) products[t][half] *= weight_at(matrix->multiplier, 0);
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
