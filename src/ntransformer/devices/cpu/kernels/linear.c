// dst = norm(src) * W^T for each matrix W, side by side or gated, plus a residual.
// Layout: src is staged once in each form that the matrices need: F32, or int8 with an F32 scale
//         for each 32 or 256 values.
// Split:  a task for each token to stage, then one for each tile of TILE_ROWS outputs and up to
//         TILE_TOKENS tokens; see choose_rows. No sum is shared between tasks.
// Needs:  columns a multiple of 32.   Limit: see matmul_quant.c and matmul_float.c.
#include <math.h>

#include "pool.h"
#include "quantize.h"
#include "types.h"

typedef enum { FLOATS, SMALL_BLOCKS, LARGE_BLOCKS, FORMS } Form;

enum {
    FEW_TOKENS = 16,  // up to which reading the weights shows in the time
    BAND_AHEAD = 384, // bytes that each band is prefetched by
};

typedef struct {
    const Linear *op;
    int tokens, tokens_per_task, tiles;
    void *staged[FORMS]; // NULL where no matrix needs the form
} Job;

static Form form_for(const Matrix *matrix) {
    if (is_float(matrix->type)) return FLOATS;
    return is_small(ISA(quant_types)[matrix->type].format) ? SMALL_BLOCKS : LARGE_BLOCKS;
}

static float inverse_rms(const float *x, int columns, float epsilon) {
    vf even = {0}, odd = {0};
    for (int i = 0; i < columns; i += 2 * LANES) {
        even = fmadd(load(x + i), load(x + i), even);
        odd = fmadd(load(x + i + LANES), load(x + i + LANES), odd);
    }
    return 1 / sqrtf(sum_lanes(even + odd) / (float)columns + epsilon);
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

static void stage_token(const void *context, int token) {
    const Job *job = context;
    const Linear *op = job->op;
    const float *row = op->src + (size_t)token * op->columns;
    float gain = op->norm ? inverse_rms(row, op->columns, op->epsilon) : 1;
    for (int first = 0; first < op->columns; first += SLAB) {
        int columns = MIN(SLAB, op->columns - first);
        const float *x = row + first;
        float normed[SLAB];
        if (op->norm) {
            for (int i = 0; i < columns; i += LANES)
                store(normed + i, load(x + i) * gain * load(op->norm + first + i));
            x = normed;
        }
        size_t slab = (size_t)(first / SLAB) * job->tokens + token;
        float *floats = job->staged[FLOATS];
        Slab *small = job->staged[SMALL_BLOCKS], *large = job->staged[LARGE_BLOCKS];
        if (floats) memcpy(floats + (size_t)token * op->columns + first, x, columns * sizeof *x);
        if (small) fill_slab(small + slab, x, columns, 32);
        if (large) fill_slab(large + slab, x, SLAB, SLAB);
    }
}

static int tiles_of(const Matrix *matrix) { return CEIL_DIV(matrix->rows, TILE_ROWS); }

// As many as the matmul reads side by side.
static int bands_of(const Job *job, const Matrix *matrix) {
    if (job->tokens > FEW_TOKENS) return 1;
    if (is_float(matrix->type)) return FLOAT_ROWS_AT_ONCE;
    return job->tokens == 1 ? LANES : TILE_ROWS;
}

// Neighbouring rows, read side by side, defeat the hardware's prefetcher. So a tile takes its rows
// from bands of the matrix, each of which is then one long stream. Each band starts a tile further
// in than the last, or they would all fall into the same sets of the caches.
static void choose_rows(const Matrix *matrix, int bands, int tile, int rows[TILE_ROWS]) {
    int tiles = tiles_of(matrix), each = TILE_ROWS / bands;
    for (int band = 0; band < bands; band++) {
        for (int i = 0; i < each; i++) rows[i * bands + band] = (band * tiles + tile) * each + i;
        if (++tile == tiles) tile = 0;
    }
}

static void multiply(const Job *job, const Matrix *matrix, const int rows[TILE_ROWS], int token,
                     int tokens, vf products[][2]) {
    Tile tile; // Not zeroed, which would show in the time of a short row.
    tile.columns = job->op->columns;
    tile.tokens = tokens;
    tile.ahead = job->tokens <= FEW_TOKENS ? BAND_AHEAD : TILE_ROWS * matrix->row_bytes;
    for (int i = 0; i < TILE_ROWS; i++)
        tile.rows[i] = matrix->data + MIN(rows[i], matrix->rows - 1) * matrix->row_bytes;
    Form form = form_for(matrix);
    if (form == FLOATS) {
        tile.floats = (const float *)job->staged[form] + (size_t)token * tile.columns;
        ISA(multiply_floats)(matrix->type, &tile, products);
        return;
    }
    const Type *type = &ISA(quant_types)[matrix->type];
    tile.slabs = (const Slab *)job->staged[form] + token;
    tile.slab_stride = job->tokens;
    if (job->tokens > 1) {
        type->multiply_many(&tile, products);
    } else {
        for (int half = 0; half < 2; half++) products[0][half] = type->multiply_one(&tile, half);
    }
}

INLINE void write_outputs(const Linear *op, size_t at, const float *restrict products, int count) {
    float *restrict dst = op->dst + at;
    if (op->residual)
        for (int i = 0; i < count; i++) dst[i] = products[i] + op->residual[at + i];
    else memcpy(dst, products, count * sizeof *dst);
}

static void run_tile(const void *context, int index) {
    const Job *job = context;
    const Linear *op = job->op;
    int token = index / job->tiles * job->tokens_per_task, tile = index % job->tiles, column = 0;
    int tokens = MIN(job->tokens_per_task, job->tokens - token);
    const Matrix *matrix = op->weights;
    for (; tile >= tiles_of(matrix); matrix++) {
        tile -= tiles_of(matrix);
        column += matrix->rows;
    }
    int bands = bands_of(job, matrix), rows[TILE_ROWS];
    choose_rows(matrix, bands, tile, rows);

    vf products[TILE_TOKENS][2];
    multiply(job, matrix, rows, token, tokens, products);
    if (op->gated) {
        vf second[TILE_TOKENS][2];
        multiply(job, matrix + 1, rows, token, tokens, second);
        for (int t = 0; t < tokens; t++)
            for (int half = 0; half < 2; half++)
                products[t][half] =
                    products[t][half] / (1 + exponential(-products[t][half])) * second[t][half];
    }
    bool adjacent = bands == 1 && rows[TILE_ROWS - 1] < matrix->rows;
    for (int t = 0; t < tokens; t++) {
        size_t at = (size_t)(token + t) * op->width + column;
        const float *values = (float *)products[t];
        if (adjacent) write_outputs(op, at + rows[0], values, TILE_ROWS);
        else
            for (int i = 0; i < TILE_ROWS; i++)
                if (rows[i] < matrix->rows) write_outputs(op, at + rows[i], values + i, 1);
    }
}

EXPORT void ISA(nt_linear)(const Step *step, const Linear *op) {
    Job job = {.op = op, .tokens = op->per_output ? step->outputs : step->rows};
    if (!job.tokens) return;
    uint8_t *free_staging = step->staging;
    for (int i = 0; i < op->weight_count; i++) {
        Form form = form_for(&op->weights[i]);
        if (!job.staged[form]) {
            size_t floats = op->columns * sizeof(float),
                   slabs = CEIL_DIV(op->columns, SLAB) * sizeof(Slab);
            job.staged[form] = free_staging;
            free_staging += job.tokens * (form == FLOATS ? floats : slabs);
        }
        if (i == 0 || !op->gated) job.tiles += tiles_of(&op->weights[i]);
    }
    // Even shares, in multiples of the four tokens that the matmuls take at once.
    job.tokens_per_task = CEIL_DIV(job.tokens, 4 * CEIL_DIV(job.tokens, TILE_TOKENS)) * 4;
    pool_for(step->pool, stage_token, &job, job.tokens);
    pool_for(step->pool, run_tile, &job, job.tiles * CEIL_DIV(job.tokens, job.tokens_per_task));
}
