// dst = (norm(src) * W^T + bias) * scale + residual for each matrix W, side by side or gated.
// Layout: src is staged once in each form that the matrices need; see matmul.h.
// Split:  a task for each token to stage, then one for each tile of TILE_ROWS outputs and up to
//         TILE_TOKENS tokens. No sum is shared between tasks.
// Needs:  columns a multiple of 32.   Limit: see matmul_quant.c and matmul_float.c.
#include "matmul.h"
#include "pool.h"

typedef struct {
    const Linear *op;
    Staged src;
    int tokens_per_task, tiles;
} Job;

static void stage_token(const void *context, int token) {
    const Job *job = context;
    stage_row(&job->src, token, job->op->src + (size_t)token * job->op->columns, job->op->norm);
}

static void run_tile(const void *context, int index) {
    const Job *job = context;
    const Linear *op = job->op;
    int token = index / job->tiles * job->tokens_per_task, tile = index % job->tiles, column = 0;
    int tokens = MIN(job->tokens_per_task, job->src.tokens - token);
    const Matrix *matrix = op->weights;
    for (; tile >= tiles_of(matrix); matrix++) {
        tile -= tiles_of(matrix);
        column += matrix->rows;
    }
    Choice choice;
    Products products[TILE_TOKENS], second[TILE_TOKENS];
    choose_rows(matrix, job->src.tokens, tile, &choice);
    multiply(matrix, &choice, &job->src, token, tokens, products);
    if (op->activation) multiply(matrix + 1, &choice, &job->src, token, tokens, second);
    for (int t = 0; t < tokens; t++) {
        for (int half = 0; half < 2; half++) {
            vf first = products[t][half];
            products[t][half] = op->activation ? activate(op->activation, first, second[t][half])
                                               : first * op->scale;
        }
        size_t at = (size_t)(token + t) * op->width + column;
        const float *residual = op->residual ? op->residual + at : NULL;
        write_products(matrix, &choice, products[t], residual, op->dst + at);
    }
}

EXPORT void ISA(nt_linear)(const Step *step, const Linear *op) {
    int tokens = op->per_output ? step->outputs : step->rows;
    if (!tokens) return;
    Job job = {.op = op, .src = {.tokens = tokens, .columns = op->columns}};
    uint8_t *free = step->staging;
    for (int i = 0; i < op->weight_count; i++) {
        reserve_form(&job.src, &op->weights[i], &free);
        if (i == 0 || !op->activation) job.tiles += tiles_of(&op->weights[i]);
    }
    // Even shares, in multiples of the four tokens that the matmuls take at once.
    job.tokens_per_task = CEIL_DIV(tokens, 4 * CEIL_DIV(tokens, TILE_TOKENS)) * 4;
    pool_for(step->pool, stage_token, &job, tokens);
    pool_for(step->pool, run_tile, &job, job.tiles * CEIL_DIV(tokens, job.tokens_per_task));
}
