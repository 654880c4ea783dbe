// Reads memory and does nothing with it: the ceiling that a one-token matmul is measured against.
// Split:  a task for each 64 KiB.   Limit: memory bandwidth.
#include "pool.h"
#include "types.h"

enum { CHUNK = 64 << 10, AHEAD = 4096, STRIDE = 4 * CACHE_LINE };

typedef struct {
    const uint8_t *data;
    int64_t bytes;
} Memory;

static void read_chunk(const void *context, int index) {
    const Memory *memory = context;
    const uint8_t *at = memory->data + (int64_t)index * CHUNK;
    const uint8_t *end = at + MIN(CHUNK, memory->bytes - (int64_t)index * CHUNK);
    vu seen = {0};
    for (; end - at >= STRIDE; at += STRIDE) {
        prefetch(at + AHEAD, STRIDE);
        UNROLL for (int i = 0; i < STRIDE; i += sizeof seen) seen |= (vu)load(at + i);
    }
    for (; at < end; at++) seen |= *at;
    volatile vu kept = seen;
    (void)kept;
}

EXPORT void ISA(nt_read)(const Step *step, const Memory *memory) {
    pool_for(step->pool, read_chunk, memory, (int)CEIL_DIV(memory->bytes, CHUNK));
}
