// Recall and Remember, and the replay of accepted paths into any History.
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
