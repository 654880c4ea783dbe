// Copies one layer of each page that lies in RAM into VRAM, ahead of attention. That would read it
// once for each tile, and its small asynchronous copies get under half of the link's rate.
// Split:  a block for every so many pages.   Limit: the link.
#include "step.cuh"

constexpr int STAGE_KV_THREADS = 256;

struct StagedPage {
    u64 frame;  // Plus how many of its last slots are empty.
    Word4* stage;
};

struct StageKv {
    const int* tables;  // They begin with each part's first StagedPage, as an index, and its count.
    int part;
    int in_frame;
    int pieces;  // Of 16 bytes, in a layer of a page.
    int slot_pieces;  // In a slot, without any scales, which follow the last.
};

KERNEL(STAGE_KV_THREADS, 1) stage_kv(BY_VALUE StageKv op) {
    constexpr int BATCH = 4;
    await_previous_kernel();
    allow_next_kernel();
    const StagedPage* pages = (const StagedPage*)(op.tables + op.tables[2 * op.part]);
    for (int n = blockIdx.x; n < op.tables[2 * op.part + 1]; n += gridDim.x) {
        const StagedPage page = pages[n];
        const int empty = page.frame % PAGE_SIZE, skipped = empty * op.slot_pieces, count = op.pieces - skipped;
        const Word4* source = (const Word4*)(page.frame - empty + op.in_frame);
        const auto place = [&](int piece) { return piece < (PAGE_SIZE - empty) * op.slot_pieces ? piece : piece + skipped; };
        for (int first = threadIdx.x; first < count; first += BATCH * STAGE_KV_THREADS) {
            Word4 pieces[BATCH] = {};
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                if (first + i * STAGE_KV_THREADS < count) pieces[i] = source[place(first + i * STAGE_KV_THREADS)];
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                if (first + i * STAGE_KV_THREADS < count) page.stage[place(first + i * STAGE_KV_THREADS)] = pieces[i];
        }
    }
}
