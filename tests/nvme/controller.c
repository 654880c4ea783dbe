// A strict NVMe controller in software, on a thread of its own. It needs neither the GIL nor CUDA.
// Its registers are plain memory, which it polls. It completes commands in a random order, and
// moves their data only then. Whatever the specification or our own rules forbid is a violation.
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

typedef uint8_t u8;
typedef uint32_t u32;
typedef uint64_t u64;

#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_ACQUIRE)
#define STORE(x, value) __atomic_store_n(&(x), value, __ATOMIC_RELEASE)
#define REQUIRE(holds, ...) do { if (!(holds)) return violate(c, __VA_ARGS__); } while (0)

enum { PAGE = 4096, QUEUES = 3, RANGES = 16, MOST_PENDING = 256, NAMESPACE = 3 };
enum { CC = 5, CSTS = 7, AQA = 9, ASQ = 10, ACQ = 12 };
enum { INVALID_FIELD = 0x002, UNRECOVERED_READ_ERROR = 0x281 };

typedef struct { u32 words[16], queue; } Command;
typedef struct { u64 submissions, completions; u32 entries, fetched, posted, phase; } Queue;

// The part above `queues` is mirrored in drive.py.
typedef struct {
    u32* registers;
    const u8* disk;
    u64 blocks, block_shift, mdts, most_entries, stride_shift, scramble, seed;
    u64 dma_allowed, bad_block, silent_after, stray_after;
    u64 reads, chains, wraps, reordered, most_in_flight, shutdowns;
    struct { u64 bus, host, bytes; } ranges[RANGES];
    char violation[256];

    Queue queues[QUEUES];
    Command pending[MOST_PENDING];
    u32 pending_count, stopping;
    pthread_t thread;
} Controller;

static u32 violate(Controller* c, const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    if (!c->violation[0]) vsnprintf(c->violation, sizeof c->violation, format, arguments);
    va_end(arguments);
    return INVALID_FIELD;
}

// Neighbouring pages are not neighbours on the bus, so each must have been looked up.
static void* reach(Controller* c, u64 address) {
    const u64 plain = address ^ c->scramble;
    if (!LOAD(c->dma_allowed)) violate(c, "DMA while bus mastering is off");
    else if (address % PAGE) violate(c, "%#lx is not the start of a page", address);
    else {
        for (int i = 0; i < RANGES; i++) {
            const u64 bytes = LOAD(c->ranges[i].bytes), offset = plain - c->ranges[i].bus;
            if (offset < bytes) return (void*)(c->ranges[i].host + offset);
        }
        violate(c, "DMA to %#lx, which is not mapped", address);
    }
    return NULL;
}

static u64 wide(const u32* words) { return words[0] | (u64)words[1] << 32; }

static u32* bell(Controller* c, u32 queue, u32 completion) {
    return c->registers + 0x400 + ((2 * queue + completion) << c->stride_shift);
}

static u32 identify(Controller* c, const u32* w) {
    u8* data = reach(c, wide(w + 6));
    if (!data) return INVALID_FIELD;
    memset(data, 0, PAGE);
    REQUIRE(w[10] <= 2 && w[1] == (w[10] ? 0 : NAMESPACE), "Identify %u of namespace %u", w[10], w[1]);
    if (w[10] == 0) {
        memcpy(data, &c->blocks, 8);
        data[26] = 1;
        data[128 + 4 + 2] = c->block_shift;
    } else if (w[10] == 1) {
        memcpy(data + 4, "SOFT-0001           ", 20);
        data[77] = c->mdts;
    } else data[0] = NAMESPACE;
    return 0;
}

static u32 administer(Controller* c, const u32* w) {
    const u32 opcode = w[0] & 0xff, number = w[10] & 0xffff, entries = (w[10] >> 16) + 1;
    if (opcode == 0x06) return identify(c, w);
    if (opcode == 0x09 && w[10] == 7) return 0;
    REQUIRE(opcode == 0x01 || opcode == 0x05, "admin opcode %#x", opcode);
    REQUIRE(number && number < QUEUES, "queue number %u", number);
    REQUIRE(entries >= 2 && entries <= c->most_entries && entries <= 64, "%u entries", entries);
    REQUIRE((w[11] & 0xffff) == 1, "a queue that is not contiguous, or has interrupts");
    Queue* queue = &c->queues[number];
    if (opcode == 0x05) {
        REQUIRE(!queue->completions, "completion queue %u exists", number);
        *queue = (Queue){.completions = wide(w + 6), .entries = entries, .phase = 1};
        return 0;
    }
    REQUIRE(queue->completions && w[11] >> 16 == number, "submissions before their completions");
    REQUIRE(!queue->submissions && entries == queue->entries, "submission queue %u", number);
    queue->submissions = wide(w + 6);
    return 0;
}

static u32 read_blocks(Controller* c, const u32* w) {
    const u64 block = wide(w + 10), blocks = (w[12] & 0xffff) + 1, bytes = blocks << c->block_shift;
    const u64 pages = (bytes + PAGE - 1) / PAGE, bad = LOAD(c->bad_block);
    REQUIRE((w[0] & 0xffff) == 0x02, "I/O opcode and flags %#x", w[0] & 0xffff);
    REQUIRE(w[1] == NAMESPACE, "a read of namespace %u", w[1]);
    REQUIRE(!(w[2] | w[3] | w[4] | w[5] | w[12] >> 16 | w[13] | w[14] | w[15]), "reserved bits");
    REQUIRE(block + blocks <= c->blocks, "blocks %lu+%lu are past the end", block, blocks);
    REQUIRE(!c->mdts || pages <= 1u << c->mdts, "%lu pages are over MDTS", pages);
    REQUIRE(pages > 1 || !wide(w + 8), "PRP2 is set for a single page");
    const u64* list = NULL;
    for (u64 page = 0, entry = 0; page < pages; page++) {
        u64 address = wide(w + (page ? 8 : 6));
        if (page && pages > 2) {
            if (page == 1) list = reach(c, address);
            // The last entry of a page points to the next list, unless it is the last of all.
            else if (entry == PAGE / 8 - 1 && page + 1 < pages)
                list = reach(c, list[entry]), entry = 0, c->chains++;
            if (!list) return INVALID_FIELD;
            address = list[entry++];
        }
        u8* target = reach(c, address);
        if (!target) return INVALID_FIELD;
        const u64 count = bytes - page * PAGE < PAGE ? bytes - page * PAGE : PAGE;
        if (bad - block < blocks) memset(target, 0xbd, count);
        else memcpy(target, c->disk + (block << c->block_shift) + page * PAGE, count);
    }
    return bad - block < blocks ? UNRECOVERED_READ_ERROR : 0;
}

static u32 fetch(Controller* c, u32 number) {
    Queue* queue = &c->queues[number];
    const u32 tail = LOAD(*bell(c, number, 0));
    REQUIRE(tail < queue->entries, "submission doorbell %u rung with %u", number, tail);
    for (; queue->fetched != tail; queue->fetched = (queue->fetched + 1) % queue->entries) {
        u32* entries = reach(c, queue->submissions);
        REQUIRE(entries && c->pending_count < MOST_PENDING, "too many commands");
        Command command = {.queue = number};
        memcpy(command.words, entries + 16 * queue->fetched, 64);
        // So a doorbell that overtakes its command cannot pass by finding an old one.
        memset(entries + 16 * queue->fetched, 0xff, 64);
        for (u32 i = 0; i < c->pending_count; i++)
            if (c->pending[i].queue == number && c->pending[i].words[0] >> 16 == command.words[0] >> 16)
                violate(c, "command id %u is in flight twice", command.words[0] >> 16);
        c->pending[c->pending_count++] = command;
    }
    if (c->pending_count > c->most_in_flight) c->most_in_flight = c->pending_count;
    return 0;
}

// Returns whether it did.
static int complete_one(Controller* c) {
    if (!c->pending_count) return 0;
    c->seed = c->seed * 6364136223846793005ull + 1442695040888963407ull;
    const u32 index = (c->seed >> 33) % c->pending_count;
    const Command command = c->pending[index];
    Queue* queue = &c->queues[command.queue];
    const u32 head = LOAD(*bell(c, command.queue, 1));
    if (head >= queue->entries) violate(c, "completion doorbell rung with %u", head);
    if ((queue->posted + 1) % queue->entries == head) return 0;
    if (command.queue && c->reads >= LOAD(c->silent_after)) return 0;
    memmove(c->pending + index, c->pending + index + 1, (--c->pending_count - index) * sizeof command);

    const u32 status = command.queue ? read_blocks(c, command.words) : administer(c, command.words);
    const u32 id = command.queue && c->reads >= LOAD(c->stray_after) ? 999 : command.words[0] >> 16;
    u32* entry = reach(c, queue->completions);
    if (!entry) return 1;
    if (command.queue) c->reads++, c->reordered += index > 0;
    entry += 4 * queue->posted;
    entry[0] = entry[1] = 0;
    entry[2] = command.queue << 16 | queue->fetched;
    // A failure also carries the "do not retry" bit, which is no part of its code.
    const u32 last = (status ? 1u << 31 : 0) | status << 17 | queue->phase << 16 | id;
    if (++queue->posted == queue->entries) queue->posted = 0, queue->phase ^= 1, c->wraps += !!command.queue;
    STORE(entry[3], last);
    return 1;
}

static void follow_configuration(Controller* c) {
    u32* r = c->registers;
    const u32 configuration = LOAD(r[CC]), ready = r[CSTS] & 1;
    if (!(configuration & 1)) {
        if (!ready) return;
        memset(c->queues, 0, sizeof c->queues);
        for (u32 i = 0; i < 2 * QUEUES; i++) *bell(c, i / 2, i % 2) = 0;
        c->pending_count = 0;
        STORE(r[CSTS], 0);
    } else if (!ready) {
        if (configuration != (1 | 6 << 16 | 4 << 20)) violate(c, "enabled with %#x", configuration);
        c->queues[0] = (Queue){wide(r + ASQ), wide(r + ACQ), (r[AQA] & 0xfff) + 1, .phase = 1};
        STORE(r[CSTS], 1);
    } else if (configuration >> 14 & 3 && r[CSTS] == 1) {
        c->shutdowns++;
        STORE(r[CSTS], 1 | 2 << 2);
    }
}

static void* serve(void* argument) {
    Controller* c = argument;
    while (!LOAD(c->stopping)) {
        follow_configuration(c);
        for (u32 number = 0; number < QUEUES; number++)
            if (c->queues[number].submissions) fetch(c, number);
        if (!complete_one(c)) nanosleep(&(struct timespec){0, 100000}, NULL);
    }
    return NULL;
}

u64 controller_bytes(void) { return sizeof(Controller); }

void controller_start(Controller* c) {
    c->registers[0] = (c->most_entries - 1) | 1 << 16 | 20 << 24;
    c->registers[1] = c->stride_shift | 1 << 5;
    pthread_create(&c->thread, NULL, serve, c);
}

void controller_stop(Controller* c) {
    STORE(c->stopping, 1);
    pthread_join(c->thread, NULL);
}
