// Deals a layer's misses out between the CPU and the link, as `Deal` in ops.py lays it down.
// Layout: a slot holds an expert's matrices at the same offsets in RAM and in VRAM, the first
//         within SLOT_ALIGNMENT bytes of its start. So a whole slot is copied in aligned reads.
// Split:  every block works out the same deal, a thread per expert. The first posts it and writes
//         the tables, and all copy the wave's slots from pinned RAM.
// Needs:  at most 512 experts.   Limit: latency, and then the link.
#include "common.cuh"
#include "ptx_system.cuh"

struct Deal {
    const float* choices;
    const u64* resident;
    const u64* in_ram;
    const u32* places;  // In what was foreseen, up to 31.
    u64* at_hand;
    int* for_cpu;
    float* posted_choices;
    u32* posted;
    u32* fetched;  // In VRAM, since reading it back from the mailbox would take a round trip.
    u32* posted_fetched;
    u8* passing;  // Null if the link's share is left to the host.
    u64 slot_bytes;
    u64 slot_nanoseconds;  // The least that copying one may take, on a link that is slowed.
    u32 job;
    int rows;
    int used;
    int count;
    int wave;
    int waves;
    int slots;
    float cpu_first;
    float cpu_more;
    float lead;
};

constexpr int DEAL_THREADS = 512, SLOT_ALIGNMENT = 4096, READS_AT_ONCE = 4;

struct DealShared {
    u32 uses[DEAL_THREADS], misses[DEAL_THREADS];
    int is_cpus[DEAL_THREADS];
    u64 sources[DEAL_THREADS];
    u32 miss_count, fetch_count;
};

DEVICE void fetch(const Deal& op, const u64* sources, int count) {
    const u64 began = nanoseconds();
    const int quads = op.slot_bytes / 16, stride = gridDim.x * DEAL_THREADS, total = count * quads;
    for (int first = blockIdx.x * DEAL_THREADS + threadIdx.x; first < total; first += READS_AT_ONCE * stride) {
        Word4 held[READS_AT_ONCE];
#pragma unroll
        for (int i = 0; i < READS_AT_ONCE; i++)
            if (const int at = first + i * stride; at < total) held[i] = load_from_host((const Word4*)sources[at / quads] + at % quads);
#pragma unroll
        for (int i = 0; i < READS_AT_ONCE; i++)
            if (const int at = first + i * stride; at < total) ((Word4*)op.passing)[at] = held[i];
    }
    if (blockIdx.x == 0 && threadIdx.x == 0)
        while (nanoseconds() - began < count * op.slot_nanoseconds) pause_nanoseconds(100);
}

KERNEL(DEAL_THREADS, 1) deal(BY_VALUE Deal op) {
    DealShared& shared = *(DealShared*)shared_memory();
    const int expert = threadIdx.x, entry = 3 * least(expert, op.count - 1);
    u64 resident[3], in_ram[3];
#pragma unroll
    for (int i = 0; i < 3; i++) resident[i] = op.resident[entry + i], in_ram[i] = op.in_ram[entry + i];
    shared.uses[expert] = 0;
    if (expert == 0) shared.miss_count = shared.fetch_count = 0;
    await_previous_kernel();
    allow_next_kernel();
    sync_block();
    const auto place_of = [&](int choice) { return choice + choice / op.used * op.used; };
    for (int choice = threadIdx.x; choice < op.rows * op.used; choice += DEAL_THREADS)
        atomic_add(shared.uses + (int)op.choices[place_of(choice)], 1);
    sync_block();
    const bool missed = shared.uses[expert] && !resident[0];
    const u32 key = (shared.uses[expert] * 32 + (missed && op.places ? op.places[expert] : 0)) * DEAL_THREADS + expert;
    if (missed) shared.misses[atomic_add(&shared.miss_count, 1)] = key;
    sync_block();

    int slot = -1;
    bool is_cpus = false;
    if (missed) {
        int taken = 0, uses = 0;
        for (u32 i = 0; i < shared.miss_count; i++)
            if (const u32 other = shared.misses[i]; other <= key) taken++, uses += other / (32 * DEAL_THREADS);
        const int busier = shared.miss_count - taken;
        is_cpus = busier >= op.waves * op.slots || taken * op.cpu_first + (uses - taken) * op.cpu_more <= busier + 1 + op.lead;
        if (!is_cpus && op.passing && busier / op.slots == op.wave) {
            slot = busier % op.slots;
            shared.sources[slot] = in_ram[0] / SLOT_ALIGNMENT * SLOT_ALIGNMENT;
            atomic_add(&shared.fetch_count, 1);
        }
    }
    shared.is_cpus[expert] = is_cpus;
    sync_block();

    if (blockIdx.x == 0 && op.wave == 0) {
        for (int choice = threadIdx.x; choice < op.rows * op.used; choice += DEAL_THREADS) {
            const float chosen = op.choices[place_of(choice)];
            op.posted_choices[place_of(choice)] = shared.is_cpus[(int)chosen] ? chosen : -1;
        }
        sync_block();
        if (threadIdx.x == 0) store_system(op.posted, op.job);
        if (expert < op.count) op.for_cpu[expert] = is_cpus;
    }
    if (blockIdx.x == 0 && expert < op.count) {
#pragma unroll
        for (int i = 0; i < 3; i++) {
            const u64 fetched = slot < 0 ? 0 : (u64)op.passing + slot * op.slot_bytes + in_ram[i] - shared.sources[slot];
            op.at_hand[entry + i] = op.wave == 0 && resident[0] ? resident[i] : fetched;
        }
    }
    if (blockIdx.x == 0 && threadIdx.x == 0 && shared.fetch_count)
        *op.posted_fetched = *op.fetched += shared.fetch_count * (u32)(op.slot_bytes / SLOT_ALIGNMENT);
    if (shared.fetch_count) fetch(op, shared.sources, shared.fetch_count);
}
