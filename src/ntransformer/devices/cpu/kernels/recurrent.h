// Where a recurrent state lies, and how a History is read and kept. See program/states.py.
#pragma once

#include <string.h>

#include "common.h"

enum { HISTORY_BLOCK = 256 }; // columns of a History that make a task

INLINE float *live_state(const Recurrent *state, int slot) {
    return state->live + slot * state->slot_values;
}

INLINE float *checkpoint_state(const Recurrent *state, int number) {
    return state->checkpoints + number * state->slot_values;
}

INLINE float *journal_row(const Recurrent *state, int row) {
    return state->journal + row * state->journal_values;
}

INLINE bool is_tree(const Span *span) { return span->chain_length < span->start + span->rows; }

// Of a tree: the node in the span's first row.
INLINE int first_node(const Span *span) { return span->start - span->chain_length; }

INLINE const Checkpoint *checkpoints_of(const Step *step, const Span *span) {
    return (const Checkpoint *)(step->lists + span->checkpoints);
}

INLINE int blocks_of(const History *history) { return CEIL_DIV(history->width, HISTORY_BLOCK); }

// One block of the columns of one span's History, and of the new rows that follow it.
typedef struct {
    const Step *step;
    const Span *span;
    const History *history;
    const float *src; // the span's first row, or NULL
    size_t src_width;
    int first, columns;
} Strip;

// `index` counts the blocks of all spans.
INLINE Strip find_strip(const Step *step, const History *history, const float *src,
                        size_t src_width, int index) {
    const Span *span = &step->spans[index / blocks_of(history)];
    int first = index % blocks_of(history) * HISTORY_BLOCK;
    return (Strip){step,      span,  history, src ? src + span->first_row * src_width : NULL,
                   src_width, first, MIN(HISTORY_BLOCK, history->width - first)};
}

// The row that is `age` tokens before the span's i-th: on its path, in a tree.
INLINE const float *row_before(const Strip *strip, int i, int age) {
    static const float zeros[HISTORY_BLOCK];
    const Span *span = strip->span;
    const History *history = strip->history;
    if (is_tree(span)) {
        int node = first_node(span) + i;
        for (; age && node >= 0; age--) node = strip->step->lists[span->parents + node];
        if (node >= 0 && node < first_node(span))
            return journal_row(&history->state, span->journal + node) + strip->first;
        i = node < 0 ? -1 - age : node - first_node(span);
    } else if ((i -= age) < 0 && !span->start) {
        return zeros;
    }
    if (i >= 0) return strip->src ? strip->src + i * strip->src_width + strip->first : zeros;
    size_t row = history->length + i;
    return live_state(&history->state, span->recurrent) + row * history->width + strip->first;
}

// The History after the chain's i-th new token. Going from the oldest row on, this works in place.
INLINE void write_history(const Strip *strip, int i, float *state) {
    const History *history = strip->history;
    for (int row = 0; row < history->length; row++)
        memcpy(state + (size_t)row * history->width + strip->first,
               row_before(strip, i, history->length - 1 - row), strip->columns * sizeof *state);
}

// Puts a tree's new rows in the journal, and a chain's in its checkpoints and its slot.
INLINE void keep_rows(const Strip *strip) {
    const Span *span = strip->span;
    const Recurrent *state = &strip->history->state;
    if (is_tree(span)) {
        for (int i = 0; i < span->rows; i++)
            memcpy(journal_row(state, span->journal + first_node(span) + i) + strip->first,
                   row_before(strip, i, 0), strip->columns * sizeof(float));
        return;
    }
    const Checkpoint *checkpoints = checkpoints_of(strip->step, span);
    for (int i = 0; i < span->checkpoint_count; i++)
        write_history(strip, checkpoints[i].row, checkpoint_state(state, checkpoints[i].number));
    write_history(strip, span->rows - 1, live_state(state, span->recurrent));
}
