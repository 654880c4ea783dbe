// Reads memory and does nothing with it: the ceiling that a one-token matmul is measured against.
// Split:  a task for each CHUNK of STREAMS bands, since one stream does not keep a core's memory
//         requests busy.   Limit: memory bandwidth.
#include "pool.h"
#include "types.h"

enum { STREAMS = 4, CHUNK = 17 << 10, AHEAD = 1024 };

static int64_t chunks_in_band(const Memory *memory) { return memory->bytes / (STREAMS * CHUNK); }

// The last task reads what the bands leave over.
static void read_chunks(const void *context, int index) {
    const Memory *memory = context;
    int64_t band = chunks_in_band(memory) * CHUNK, first = (int64_t)index * CHUNK;
    vu seen = {0};
    if (first == band) {
        for (int64_t at = STREAMS * band; at < memory->bytes; at++) seen |= memory->data[at];
    } else {
        for (int64_t at = first; at < first + CHUNK; at += CACHE_LINE) {
            UNROLL for (int stream = 0; stream < STREAMS; stream++) {
                const uint8_t *line = memory->data + stream * band + at;
                prefetch(line + AHEAD, CACHE_LINE);
                UNROLL for (int i = 0; i < CACHE_LINE; i += sizeof seen) seen |= (vu)load(line + i);
            }
        }
    }
    volatile vu kept = seen;
    (void)kept;
}

EXPORT void ISA(nt_read)(const Step *step, const Memory *memory) {
    pool_for(step->pool, read_chunks, memory, (int)chunks_in_band(memory) + 1);
}
