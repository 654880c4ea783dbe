// Recall, Remember and PoolKey, and the replay of accepted paths into any History.
// Split:  a task for each span and HISTORY_BLOCK columns; in a replay, for each such block.
#include "pool.h"
#include "recurrent.h"
#include "simd.h"

typedef struct {
    const Step *step;
    const void *op;
} Job;

static void recall_block(const void *context, int index) {
    const Job *job = context;
    const Recall *op = job->op;
    size_t width = op->history.width;
    Strip strip = find_strip(job->step, &op->history, op->src, width, index);
    for (int i = 0; i < strip.span->rows; i++)
        memcpy(op->dst + (strip.span->first_row + i) * width + strip.first,
               row_before(&strip, i, 1), strip.columns * sizeof(float));
}

EXPORT void ISA(nt_recall)(const Step *step, const Recall *op) {
    int tasks = step->span_count * blocks_of(&op->history);
    pool_for(step->pool, recall_block, &(Job){step, op}, tasks);
}

static void remember_block(const void *context, int index) {
    const Job *job = context;
    const Remember *op = job->op;
    Strip strip = find_strip(job->step, &op->history, op->src, op->history.width, index);
    keep_rows(&strip);
}

EXPORT void ISA(nt_remember)(const Step *step, const Remember *op) {
    int tasks = step->span_count * blocks_of(&op->history);
    pool_for(step->pool, remember_block, &(Job){step, op}, tasks);
}

static void pool_block(const void *context, int index) {
    const Job *job = context;
    const PoolKey *op = job->op;
    size_t size = op->history.width, queries = op->src_width - size;
    Strip strip = find_strip(job->step, &op->history, op->src + queries, op->src_width, index);
    for (int i = 0; i < strip.span->rows; i++) {
        size_t row = strip.span->first_row + i;
        float *dst = op->dst + row * op->src_width, *key = dst + queries;
        memcpy(dst, op->src + row * op->src_width, queries * sizeof *dst);
        memset(key, 0, size * sizeof *dst);
        for (int age = op->history.length; age >= 0; age--) {
            const float *earlier = row_before(&strip, i, age);
            for (size_t at = 0; at < size; at++) key[at] += earlier[at];
        }
        for (size_t at = 0; at < size; at++) key[at] /= op->history.length + 1;
    }
    keep_rows(&strip);
}

// An indexer's key is no wider than a HISTORY_BLOCK.
EXPORT void ISA(nt_pool_key)(const Step *step, const PoolKey *op) {
    pool_for(step->pool, pool_block, &(Job){step, op}, step->span_count);
}

static void replay_block(const void *context, int block) {
    const Job *job = context;
    const Step *step = job->step;
    const History *history = job->op;
    size_t width = history->width, first = (size_t)block * HISTORY_BLOCK;
    for (const Path *path = step->paths; path < step->paths + step->path_count; path++) {
        float *state = live_state(&history->state, path->slot);
        for (int row = 0; row < history->length; row++) {
            int i = path->count - history->length + row;
            const float *from = i < 0 ? state + (row + path->count) * width
                                      : journal_row(&history->state, step->lists[path->rows + i]);
            memmove(state + row * width + first, from + first,
                    MIN(HISTORY_BLOCK, width - first) * sizeof *state);
        }
    }
}

EXPORT void ISA(nt_replay_history)(const Step *step, const History *history) {
    pool_for(step->pool, replay_block, &(Job){step, history}, blocks_of(history));
}
