// Copies one layer of each page that lies in RAM into VRAM, ahead of attention by many rows, which
// would otherwise read it over the link once for each tile.
// Split:  a block for every so many pages.   Limit: the link.
#include "common.cuh"

constexpr int STAGE_KV_THREADS = 256;

struct StagedPage {
    const u8* frame;
    Word4* stage;
};

struct StageKv {
    const int* tables;  // They begin with each part's first StagedPage, as an index, and its count.
    int part;
    int in_frame;
    int pieces;  // Of 16 bytes, in a layer of a page.
};

KERNEL(STAGE_KV_THREADS, 1) stage_kv(BY_VALUE StageKv op) {
    constexpr int BATCH = 4;
    await_previous_kernel();
    allow_next_kernel();
    const StagedPage* pages = (const StagedPage*)(op.tables + op.tables[2 * op.part]);
    for (int n = blockIdx.x; n < op.tables[2 * op.part + 1]; n += gridDim.x) {
        const StagedPage page = pages[n];
        const Word4* source = (const Word4*)(page.frame + op.in_frame);
        for (int first = threadIdx.x; first < op.pieces; first += BATCH * STAGE_KV_THREADS) {
            Word4 pieces[BATCH] = {};
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                if (first + i * STAGE_KV_THREADS < op.pieces) pieces[i] = source[first + i * STAGE_KV_THREADS];
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                if (first + i * STAGE_KV_THREADS < op.pieces) page.stage[first + i * STAGE_KV_THREADS] = pieces[i];
        }
    }
}
