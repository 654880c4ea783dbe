// Reads runs of blocks from an NVMe drive: writes the commands and their page lists, rings the
// doorbells and polls for the completions.
// Layout: the queue as in storage/nvme/queue.py, in pinned RAM. Lane t remembers command t.
// Split:  one warp. Lane 0 alone looks at what can change, so that all lanes take every branch together.
// Ends:   when its runs are in, or the drive has been silent for too long. It waits for nothing but
//         the drive, so a call that waits for the whole GPU is delayed by it and never deadlocked.
// Limit:  the drive.
#include "common.cuh"
#include "ptx_system.cuh"

constexpr u32 MOST_RUNS = 8, LIST_ENTRIES = 512, LIST_PAGES = 2, READ = 0x02;
constexpr u32 PAUSE = 2000;
// The clock may be set, or the process suspended, and neither is the drive's silence.
constexpr u64 LONGEST_TICK = 20000000;

enum Failure : u32 { NONE, CANCELLED, READ_ERROR, SILENT, UNKNOWN_TAG };

// Passed from launch to launch, and shared with the host. After a failure launches do nothing.
struct NvmeState {
    u32 tail, head, phase;
    u32 stop;      // Set by the host.
    u32 finished;  // The serial of the last launch that read all it should.
    u32 failure, status, block_low, block_high;
};

struct NvmeRun {
    u64 block;
    u32 page, pages;
};

struct NvmeRead {
    u32* submissions;
    const u32* completions;
    u64* lists;
    u32 *submission_bell, *completion_bell;
    const u64 *list_pages, *pages;  // Where the drive finds each page of the lists and of the ring.
    NvmeState* state;
    u64 patience;  // Nanoseconds.
    u32 entries, depth, most_pages, blocks_per_page, space, serial;
    NvmeRun runs[MOST_RUNS];  // The unused ones have no pages.
};

DEVICE u32 load_for_all(const u32* address) {
    return shuffle(threadIdx.x == 0 ? load_system(address) : 0, 0);
}

// The drive may act on the value at once, so every lane's writes must have arrived before it.
DEVICE void ring(u32* bell, u32 value) {
    fence_system();
    sync_warp();
    if (threadIdx.x == 0) {
        fence_system();
        store_register(bell, value);
        fence_system();
    }
    sync_warp();
}

DEVICE void write_command(const NvmeRead& op, u32 slot, u32 tag, u64 block, u32 page, u32 pages) {
    const u32 lane = threadIdx.x, rest = pages - 1;
    u64 second = rest == 1 ? op.pages[page + 1] : 0;
    if (rest > 1) {
        u64* list = op.lists + tag * LIST_PAGES * LIST_ENTRIES;
        const bool chained = rest > LIST_ENTRIES;
#pragma unroll 4
        for (u32 i = lane; i < rest; i += 32)
            list[i + (chained && i >= LIST_ENTRIES - 1)] = op.pages[page + 1 + i];
        if (chained && lane == 0) list[LIST_ENTRIES - 1] = op.list_pages[tag * LIST_PAGES + 1];
        second = op.list_pages[tag * LIST_PAGES];
    }
    // Each of eight lanes writes two of the command's words.
    u64 words = 0;
    if (lane == 0) words = READ | tag << 16 | (u64)op.space << 32;
    if (lane == 3) words = op.pages[page];
    if (lane == 4) words = second;
    if (lane == 5) words = block;
    if (lane == 6) words = pages * op.blocks_per_page - 1;
    if (lane < 8) ((u64*)op.submissions)[8 * slot + lane] = words;
}

KERNEL(32, 1) nvme_read(BY_VALUE NvmeRead op) {
    await_previous_kernel();
    NvmeState* const state = op.state;
    if (load_for_all(&state->failure)) return;
    const u32 lane = threadIdx.x, all_tags = 0xffffffffu >> (32 - op.depth);
    u32 tail = load_for_all(&state->tail), head = load_for_all(&state->head);
    u32 phase = load_for_all(&state->phase);
    u32 free_tags = all_tags, run = 0, sent = 0, failure = NONE, status = 0;
    u64 my_block = 0, failed_block = 0, silence = 0, then = nanoseconds();
    const auto has_more = [&] { return !failure && run < MOST_RUNS && op.runs[run].pages; };

    while (true) {
        if (free_tags && has_more() && load_for_all(&state->stop)) failure = CANCELLED;
        if (free_tags && has_more()) {
            do {
                const NvmeRun next = op.runs[run];
                const u32 tag = count_ones((free_tags - 1) & ~free_tags);
                const u32 pages = least(op.most_pages, next.pages - sent);
                const u64 block = next.block + (u64)sent * op.blocks_per_page;
                write_command(op, tail, tag, block, next.page + sent, pages);
                if (lane == tag) my_block = block;
                free_tags &= free_tags - 1;
                if (++tail == op.entries) tail = 0;
                if ((sent += pages) == next.pages) run++, sent = 0;
            } while (free_tags && has_more());
            ring(op.submission_bell, tail);
        }
        if (free_tags == all_tags) break;

        const u32 free_before = free_tags;
        while (free_tags != all_tags) {
            const u32 word = load_for_all(op.completions + 4 * head + 3), tag = word & 0xffff;
            if ((word >> 16 & 1) != phase) break;
            if (tag >= op.depth || free_tags >> tag & 1) {
                failure = UNKNOWN_TAG;
                break;
            }
            if (word >> 17 & 0x7ff && !failure) {
                failure = READ_ERROR, status = word >> 17 & 0x7ff;
                failed_block = shuffle((u32)my_block, tag);
                failed_block |= (u64)shuffle((u32)(my_block >> 32), tag) << 32;
            }
            free_tags |= 1u << tag;
            if (++head == op.entries) head = 0, phase ^= 1;
        }
        if (failure == UNKNOWN_TAG) break;
        if (free_tags != free_before) {
            ring(op.completion_bell, head);
            silence = 0, then = nanoseconds();
        } else if (shuffle(silence > op.patience, 0)) {
            failure = SILENT;
            break;
        } else if (lane == 0) {
            pause_nanoseconds(PAUSE);
            // The floor ends the wait even if the clock stands still.
            const u64 now = nanoseconds();
            silence += most<u64>(PAUSE / 8, least<u64>(now - then, LONGEST_TICK));
            then = now;
        }
        sync_warp();
    }

    if (lane) return;
    state->tail = tail, state->head = head, state->phase = phase;
    state->status = status;
    state->block_low = (u32)failed_block, state->block_high = (u32)(failed_block >> 32);
    store_system(failure ? &state->failure : &state->finished, failure ? failure : op.serial);
    fence_system();
}
