// dst[t][i] = down(activate(gate(x), up(x))) of token t's i-th expert, if that is at hand.
// Layout: the uses of the experts at hand are sorted by expert, and staged in that order.
// Split:  a task for each tile of each expert's gate and up, then one for each tile of its down.
//         All experts share these two rounds. For one token, the caller stages by itself, and the
//         first round goes in half tiles: a few small experts are too few tiles to share evenly.
// Needs:  widths a multiple of 32, and at most MAX_EXPERTS.   Limit: as for Linear.
#include "matmul.h"
#include "pool.h"

enum { GATE, UP, DOWN, STACKS };

// Staging these takes about as long as a round of the pool would.
enum { FEW_USES = 10 };

// Up to TILE_TOKENS sorted uses of one expert.
typedef struct {
    int32_t expert, first, count;
} Group;
_Static_assert(sizeof(int32_t) + sizeof(Group) == USE_BYTES, "the workspace is sized by this");

typedef struct {
    const Experts *op;
    int uses, groups;
    int slices;     // of each matrix; the tasks go through all groups for one, then for the next
    int parts;      // tasks for each tile of gate and up
    int32_t *order; // token * used + i of each sorted use
    Group *group;
    float *hidden;
    Staged src, staged_hidden; // a single token is staged once, for all its experts
} Job;

// The expert of that use, or -1 if it is not at hand.
static int expert_of(const Experts *op, int token, int i) {
    float chosen = op->choices[(size_t)token * 2 * op->used + i];
    bool at_hand = chosen >= 0 && chosen < op->count && op->pointer_table[STACKS * (int)chosen];
    return at_hand ? (int)chosen : -1;
}

static void sort_uses(Job *job, int tokens) {
    const Experts *op = job->op;
    int next[MAX_EXPERTS];
    memset(next, 0, op->count * sizeof *next);
    for (int token = 0; token < tokens; token++)
        for (int i = 0, expert; i < op->used; i++)
            if ((expert = expert_of(op, token, i)) >= 0) next[expert]++;
    for (int expert = 0; expert < op->count; expert++) {
        int count = next[expert], most = tokens == 1 ? 1 : TILE_TOKENS;
        next[expert] = job->uses;
        for (int done = 0; done < count; done += most)
            job->group[job->groups++] = (Group){expert, job->uses + done, MIN(most, count - done)};
        job->uses += count;
    }
    for (int token = 0; token < tokens; token++)
        for (int i = 0, expert; i < op->used; i++)
            if ((expert = expert_of(op, token, i)) >= 0)
                job->order[next[expert]++] = token * op->used + i;
}

static Matrix matrix_of(const Experts *op, int expert, int which) {
    Matrix matrix = op->stacks[which];
    matrix.data = op->pointer_table[STACKS * expert + which];
    if (matrix.bias) matrix.bias += (size_t)expert * matrix.rows;
    if (matrix.multiplier) matrix.multiplier += expert;
    return matrix;
}

// The group of a task, if each has that many `tiles`, and in `*tile` which of them it is.
static Group group_of(const Job *job, int index, int tiles, int *tile) {
    int slice = ((index / job->groups + 1) * job->slices - 1) / tiles;
    int first = slice * tiles / job->slices, length = (slice + 1) * tiles / job->slices - first;
    index -= first * job->groups;
    *tile = first + index % length;
    return job->group[index / length];
}

static void stage_src(const void *context, int use) {
    const Job *job = context;
    size_t token = job->order[use] / job->op->used;
    stage_row(&job->src, use, job->op->src + token * job->src.columns, job->op->norm);
}

static void run_hidden_tile(const void *context, int task) {
    const Job *job = context;
    const Experts *op = job->op;
    int tile;
    Group group = group_of(job, task / job->parts, tiles_of(&op->stacks[GATE]), &tile);
    Matrix gate = matrix_of(op, group.expert, GATE), up = matrix_of(op, group.expert, UP);
    int token = job->src.tokens == 1 ? 0 : group.first;
    Choice choice;
    Products gates[TILE_TOKENS], ups[TILE_TOKENS];
    choose_rows(&gate, group.count, tile, &choice);
    if (job->parts == 2) keep_half(&gate, task % 2, &choice);
    multiply(&gate, &choice, &job->src, token, group.count, gates);
    multiply(&up, &choice, &job->src, token, group.count, ups);
    for (int t = 0; t < group.count; t++) {
        Products hidden = {activate(op->activation, gates[t][0], ups[t][0]),
                           activate(op->activation, gates[t][1], ups[t][1])};
        float *dst = job->hidden + (size_t)(group.first + t) * gate.rows;
        write_products(&gate, &choice, hidden, NULL, dst);
    }
}

static void stage_hidden(const void *context, int index) {
    const Job *job = context;
    const Staged *staged = &job->staged_hidden;
    for (int use = index * FEW_USES; use < MIN(job->uses, (index + 1) * FEW_USES); use++)
        stage_row(staged, use, job->hidden + (size_t)use * staged->columns, (Norm){0});
}

static void run_down_tile(const void *context, int index) {
    const Job *job = context;
    const Experts *op = job->op;
    int tile;
    Group group = group_of(job, index, tiles_of(&op->stacks[DOWN]), &tile);
    Matrix down = matrix_of(op, group.expert, DOWN);
    Choice choice;
    Products products[TILE_TOKENS];
    choose_rows(&down, group.count, tile, &choice);
    multiply(&down, &choice, &job->staged_hidden, group.first, group.count, products);
    for (int t = 0; t < group.count; t++) {
        float *dst = op->dst + (size_t)job->order[group.first + t] * down.rows;
        write_products(&down, &choice, products[t], NULL, dst);
    }
}

// workspace.py reserves what this lays out.
EXPORT void ISA(nt_experts)(const Step *step, const Experts *op) {
    size_t most_uses = (size_t)step->rows * op->used;
    Job job = {.op = op, .order = step->staging};
    job.group = (Group *)(job.order + most_uses);
    sort_uses(&job, step->rows);
    if (!job.uses) return;
    job.slices = step->rows <= op->warmed_rows ? pool_threads(step->pool) : 1;

    int width = op->stacks[DOWN].rows, hidden = op->stacks[GATE].rows;
    size_t tables = most_uses * USE_BYTES;
    job.hidden = (float *)((uint8_t *)step->staging + CEIL_DIV(tables, CACHE_LINE) * CACHE_LINE);
    uint8_t *free = (uint8_t *)(job.hidden + (size_t)job.uses * hidden);
    job.src = (Staged){.tokens = step->rows == 1 ? 1 : job.uses, .columns = width};
    job.staged_hidden = (Staged){.tokens = job.uses, .columns = hidden};
    reserve_form(&job.src, &op->stacks[GATE], &free);
    reserve_form(&job.src, &op->stacks[UP], &free);
    reserve_form(&job.staged_hidden, &op->stacks[DOWN], &free);

    pool_for(step->pool, stage_src, &job, job.src.tokens);
    bool floats = is_float(op->stacks[GATE].type) || is_float(op->stacks[UP].type);
    job.parts = step->rows == 1 && !floats ? 2 : 1;
    int hidden_tiles = job.groups * tiles_of(&op->stacks[GATE]);
    pool_for(step->pool, run_hidden_tile, &job, hidden_tiles * job.parts);
    pool_for(step->pool, stage_hidden, &job, CEIL_DIV(job.uses, FEW_USES));
    pool_for(step->pool, run_down_tile, &job, job.groups * tiles_of(&op->stacks[DOWN]));
}

typedef struct {
    const WarmExperts *op;
    int slices;
} Warming;

// Reads a byte of each cache line of the tile's rows, several rows at a time as the matmul does.
// A prefetch would be dropped whenever the core's queue is full. False if the job has come.
static bool warm_tile(const Matrix *matrix, int tile, const uint32_t *posted) {
    Choice choice;
    choose_rows(matrix, 1, tile, &choice);
    for (int first = 0; first < TILE_ROWS; first += 8) {
        if (__atomic_load_n(posted, __ATOMIC_RELAXED)) return false;
        const volatile uint8_t *rows[8];
        for (int i = 0; i < 8; i++)
            rows[i] = matrix->data +
                      MIN(choice.rows[first + i], matrix->rows - 1) * matrix->row_bytes;
        for (size_t at = 0; at < matrix->row_bytes; at += CACHE_LINE)
            UNROLL for (int i = 0; i < 8; i++) (void)rows[i][at];
    }
    return true;
}

static void warm_slice(const void *context, int slice) {
    const Warming *job = context;
    const Experts *op = job->op->experts;
    for (int i = 0; i < op->used; i++) {
        uint32_t expert = __atomic_load_n(job->op->foreseen + i, __ATOMIC_RELAXED);
        if (expert >= (uint32_t)op->count || !op->pointer_table[STACKS * expert]) continue;
        for (int which = 0; which < STACKS; which++) {
            Matrix matrix = matrix_of(op, (int)expert, which);
            int tiles = tiles_of(&matrix), end = (slice + 1) * tiles / job->slices;
            for (int tile = slice * tiles / job->slices; tile < end; tile++)
                if (!warm_tile(&matrix, tile, job->op->posted)) return;
        }
    }
}

// Brings experts into the caches, each slice into that of the core which would multiply it.
EXPORT void ISA(nt_warm_experts)(const Step *step, const WarmExperts *op) {
    Warming job = {op, pool_threads(step->pool)};
    pool_for(step->pool, warm_slice, &job, job.slices);
}
