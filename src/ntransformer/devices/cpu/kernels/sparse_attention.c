// Index, which chooses the tokens that a row attends to, and Attention over those alone.
// Layout: see kv.h. Index reads latents, one for each block. Attention scores keys a whole vector
//         at a time, and keeps the chosen lanes.
// Split:  Index has a task for each row. Attention has one for each row and few heads of a group,
//         which merges its segments in order.
// Limit:  the FMA units. Attention does up to LANES / 4 times the work that blocks of four need.
#include <stdlib.h>

#include "pool.h"
#include "softmax.h"

typedef struct {
    const Step *step;
    const Attention *op;
} Job;

static const Span *span_of(const Step *step, int row) {
    const Span *span = step->spans;
    while (row >= span->first_row + span->rows) span++;
    return span;
}

// scores[q][i] = queries[q] . the key of tokens[i], for up to a SEGMENT of them.
static void score_tokens(const Kv *kv, const int64_t *frames, int head, const Head *queries,
                         int count, const int *tokens, int length, Scores *scores) {
    enum { MOST = SEGMENT / LANES };
    for (int first = 0, end = 0; first < length; first = end) {
        Place keys[MOST + MOST_VECTORS];
        int lane_of[SEGMENT], vectors = 0;
        for (; end < length; end++) {
            int token = tokens[end];
            if (end == first || token / LANES != tokens[end - 1] / LANES) {
                if (vectors == MOST) break;
                keys[vectors++] = (Place){keys_of(kv, frames[token / PAGE_TOKENS], head),
                                          token / LANES * LANES % PAGE_TOKENS};
            }
            lane_of[end] = (vectors - 1) * LANES + token % LANES;
        }
        for (int v = vectors; v < MOST + MOST_VECTORS; v++) keys[v] = keys[vectors - 1];
        _Alignas(CACHE_LINE) Scores lanes[QUERIES_AT_ONCE];
        score(kv, queries, count, keys, 0, vectors, lanes);
        for (int q = 0; q < count; q++)
            for (int i = first; i < end; i++) scores[q][i] = lanes[q][lane_of[i]];
    }
}

// The index of the token that a row sees at that position: in a tree, that of an ancestor.
static int token_at(const Step *step, const Span *span, int row, int position) {
    if (position < span->chain_length) return position;
    int node = span->start + row - span->first_row - span->chain_length;
    for (int at = step->positions[row]; at > position; at--)
        node = step->lists[span->parents + node];
    return span->chain_length + node;
}

// A block's score above its inverted number, so that the earlier of two equals ranks higher.
typedef uint64_t Rank;

static int block_of(Rank rank) { return (int)~(uint32_t)rank; }

static int by_block(const void *a, const void *b) {
    return block_of(*(const Rank *)a) - block_of(*(const Rank *)b);
}

// `heap` has the lowest rank first.
static void keep_if_better(Rank *heap, int size, Rank rank) {
    if (rank < heap[0]) return;
    int at = 0;
    for (int child; (child = 2 * at + 1) < size; at = child) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (rank < heap[child]) break;
        heap[at] = heap[child];
    }
    heap[at] = rank;
}

// `keys` is filled up to a multiple of LATENTS_AT_ONCE, and as many again, which are prefetched.
INLINE void score_blocks(bool quantized, int count, int size, const Head *queries,
                         const Place *keys, int length, Scores *scores) {
    int key_bytes = quantized ? size : 2 * size;
    for (int at = 0; at < length; at += LATENTS_AT_ONCE) {
        const Place *next = keys + at + LATENTS_AT_ONCE;
        for (int t = 0; t < LATENTS_AT_ONCE; t++)
            prefetch(next[t].side + next[t].token * key_bytes, key_bytes);
        score_few_latents(quantized, count, size, queries, keys + at, scores, at);
    }
}

static void rank_blocks(const Job *job, int row, int blocks, Rank *best, int kept) {
    const Attention *op = job->op;
    const Span *span = span_of(job->step, row);
    const int64_t *frames = frames_of(job->step, &op->kv, span);
    Head queries[MAX_INDEX_HEADS];
    for (int head = 0; head < op->heads; head++) rotate(op, row, head, 1, queries[head]);
    memset(best, 0, kept * sizeof *best);
    for (int first = 0; first < blocks; first += SEGMENT) {
        int length = MIN(SEGMENT, blocks - first);
        float totals[SEGMENT] = {0};
        Place keys[SEGMENT + 2 * LATENTS_AT_ONCE];
        for (int i = 0; i < length + 2 * LATENTS_AT_ONCE; i++) {
            int token = token_at(job->step, span, row, MIN(first + i + 1, blocks) * op->block - 1);
            const uint8_t *side = keys_of(&op->kv, frames[token / PAGE_TOKENS], 0);
            keys[i] = (Place){side, token % PAGE_TOKENS};
        }
        for (int head = 0; head < op->heads; head += QUERIES_AT_ONCE) {
            int count = MIN(QUERIES_AT_ONCE, op->heads - head);
            Scores scores[QUERIES_AT_ONCE];
            SPECIALIZE(score_blocks, &op->kv, count, queries + head, keys, length, scores)
            for (int q = 0; q < count; q++)
                for (int i = 0; i < length; i++) totals[i] += scores[q][i] > 0 ? scores[q][i] : 0;
        }
        for (int i = 0; i < length; i++) {
            uint32_t bits; // Those of a float that is not negative are in its order.
            memcpy(&bits, totals + i, sizeof bits);
            keep_if_better(best, kept, (Rank)bits << 32 | ~(uint32_t)(first + i));
        }
    }
    qsort(best, kept, sizeof *best, by_block);
}

static void index_row(const void *context, int row) {
    const Job *job = context;
    const Attention *op = job->op;
    const Span *span = span_of(job->step, row);
    int length = job->step->positions[row] + 1, blocks = length / op->block;
    int kept = MIN(blocks, op->chosen_width / op->block - 1), count = 0;
    Rank best[MAX_CHOSEN_BLOCKS];
    if (kept < blocks) rank_blocks(job, row, blocks, best, kept);
    float *dst = op->dst + (size_t)row * op->chosen_width;
    for (int n = 0; n <= kept; n++) {
        int first = op->block * (n == kept ? blocks : kept < blocks ? block_of(best[n]) : n);
        for (int position = first; position < MIN(first + op->block, length); position++)
            dst[++count] = token_at(job->step, span, row, position);
    }
    dst[0] = count;
    memset(dst + 1 + count, 0, (op->chosen_width - 1 - count) * sizeof *dst);
}

EXPORT void ISA(nt_index)(const Step *step, const Attention *op) {
    pool_for(step->pool, index_row, &(Job){step, op}, step->rows);
}

static int tasks_in_group(const Attention *op) {
    return CEIL_DIV(op->heads / op->kv.heads, QUERIES_AT_ONCE);
}

static void attend_to_chosen(const void *context, int index) {
    const Job *job = context;
    const Attention *op = job->op;
    const Kv *kv = &op->kv;
    int tasks = tasks_in_group(op), group = op->heads / kv->heads;
    int row = index / tasks / kv->heads, kv_head = index / tasks % kv->heads;
    int skipped = index % tasks * QUERIES_AT_ONCE, count = MIN(QUERIES_AT_ONCE, group - skipped);
    const int64_t *frames = frames_of(job->step, kv, span_of(job->step, row));
    const float *chosen = op->chosen + (size_t)row * op->chosen_width;
    Head queries[QUERIES_AT_ONCE];
    float wholes[QUERIES_AT_ONCE][2 + MAX_HEAD_SIZE], later[2 + MAX_HEAD_SIZE];
    for (int q = 0; q < count; q++)
        rotate(op, row, kv_head * group + skipped + q, op->scale, queries[q]);

    for (int first = 0; first < (int)chosen[0]; first += SEGMENT) {
        int tokens[SEGMENT], length = MIN(SEGMENT, (int)chosen[0] - first);
        Place values[SEGMENT];
        for (int i = 0; i < length; i++) {
            int token = tokens[i] = (int)chosen[1 + first + i];
            values[i] = (Place){values_of(kv, frames[token / PAGE_TOKENS], kv_head),
                                token % PAGE_TOKENS};
        }
        _Alignas(CACHE_LINE) Scores scores[QUERIES_AT_ONCE];
        _Alignas(CACHE_LINE) Head mixed[QUERIES_AT_ONCE] = {0};
        float largest[QUERIES_AT_ONCE], totals[QUERIES_AT_ONCE];
        score_tokens(kv, frames, kv_head, queries, count, tokens, length, scores);
        for (int q = 0; q < count; q++) totals[q] = soften(scores[q], 0, length, largest + q);
        mix(kv, scores, count, values, 0, length, mixed);
        for (int q = 0; q < count; q++) {
            Partial *part = (Partial *)(first ? later : wholes[q]);
            part->largest = largest[q], part->total = totals[q];
            memcpy(part->mixed, mixed[q], kv->head_size * sizeof(float));
            if (first) merge((Partial *)wholes[q], part, kv->head_size);
        }
    }
    for (int q = 0; q < count; q++)
        write_output(op, row, kv_head * group + skipped + q, (Partial *)wholes[q]);
}

void ISA(nt_store_kv)(const Step *step, const Attention *op);

EXPORT void ISA(nt_sparse_attention)(const Step *step, const Attention *op) {
    ISA(nt_store_kv)(step, op);
    int tasks = step->rows * op->kv.heads * tasks_in_group(op);
    pool_for(step->pool, attend_to_chosen, &(Job){step, op}, tasks);
}
