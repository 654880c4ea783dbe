// Groups the choices by expert, for the many-row matmul. Experts that are not at hand get none.
// Layout: see `Sorted` in linear.cuh. A choice's result does not depend on the place that it gets.
// Split:  one block.   Limit: latency.
#include "linear.cuh"

constexpr int THREADS = 512;

KERNEL(THREADS, 1) sort_choices(BY_VALUE Linear op) {
    await_previous_kernel();
    allow_next_kernel();
    const Sorted sorted(op);
    u32* counts = (u32*)shared_memory();
    u32* next_place = counts + THREADS;
    const int expert = threadIdx.x, tile_places = op.padded_tokens / op.tiles;
    counts[expert] = 0;
    for (int tile = threadIdx.x; tile < op.tiles; tile += THREADS) sorted.expert_of_tile[tile] = -1;
    for (int place = threadIdx.x; place < op.padded_tokens; place += THREADS) sorted.choice_at[place] = -1;
    sync_block();
    for (int choice = threadIdx.x; choice < op.tokens; choice += THREADS)
        if (const int chosen = expert_of(op, choice); op.pointer_table[3 * chosen]) atomic_add(counts + chosen, 1);
    sync_block();
    if (counts[expert]) {
        int tile = 0;
        for (int earlier = 0; earlier < expert; earlier++) tile += divide_up(counts[earlier], tile_places);
        next_place[expert] = tile * tile_places;
        for (int i = 0; i < divide_up(counts[expert], tile_places); i++) sorted.expert_of_tile[tile + i] = expert;
    }
    sync_block();
    for (int choice = threadIdx.x; choice < op.tokens; choice += THREADS) {
        const int chosen = expert_of(op, choice), place = counts[chosen] ? (int)atomic_add(next_place + chosen, 1) : -1;
        sorted.place_of[choice] = place;
        if (place >= 0) sorted.choice_at[place] = choice;
    }
}
