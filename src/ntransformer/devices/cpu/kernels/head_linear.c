// dst = for each head, the end of its part of src, and the start of it times the head's own matrix.
// Split:  a task for each head and token to stage, then one for each head, tile of outputs and up
//         to TILE_TOKENS tokens.   Needs: columns a multiple of 32.   Limit: as linear.c.
#include "matmul.h"
#include "pool.h"

typedef struct {
    const HeadLinear *op;
    uint8_t *staging;
    size_t head_bytes;
    int tokens;
} Job;

static Staged staged_head(const Job *job, int head, uint8_t **free) {
    Staged staged = {.tokens = job->tokens, .columns = job->op->columns};
    *free = job->staging + head * job->head_bytes;
    reserve_form(&staged, &job->op->weight, free);
    return staged;
}

static float *dst_of(const HeadLinear *op, int token, int head) {
    return op->dst + ((size_t)token * op->heads + head) * (op->passed + op->weight.rows);
}

static void stage_head(const void *context, int index) {
    const Job *job = context;
    const HeadLinear *op = job->op;
    uint8_t *free;
    Staged staged = staged_head(job, index % op->heads, &free);
    const float *src = op->src + (size_t)index * (op->columns + op->passed);
    stage_row(&staged, index / op->heads, src, (Norm){0});
    memcpy(dst_of(op, 0, index), src + op->columns, op->passed * sizeof *src);
}

static void run_tile(const void *context, int index) {
    const Job *job = context;
    const HeadLinear *op = job->op;
    Matrix matrix = op->weight;
    int tiles = tiles_of(&matrix), head = index / tiles % op->heads;
    int token = index / tiles / op->heads * TILE_TOKENS;
    int tokens = MIN(TILE_TOKENS, job->tokens - token);
    matrix.data += head * matrix.rows * matrix.row_bytes;
    uint8_t *free;
    Staged staged = staged_head(job, head, &free);
    Choice choice;
    Products products[TILE_TOKENS];
    choose_rows(&matrix, job->tokens, index % tiles, &choice);
    multiply(&matrix, &choice, &staged, token, tokens, products);
    for (int t = 0; t < tokens; t++)
        write_products(&matrix, &choice, products[t], NULL, dst_of(op, token + t, head) + op->passed);
}

EXPORT void ISA(nt_head_linear)(const Step *step, const HeadLinear *op) {
    Job job = {op, step->staging, .tokens = step->rows};
    uint8_t *end;
    staged_head(&job, 0, &end);
    job.head_bytes = end - job.staging;
    pool_for(step->pool, stage_head, &job, step->rows * op->heads);
    int tasks = CEIL_DIV(step->rows, TILE_TOKENS) * op->heads * tiles_of(&op->weight);
    pool_for(step->pool, run_tile, &job, tasks);
}
