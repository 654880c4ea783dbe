// Runs launches on one host thread, with a fibre for each CUDA thread.
// Order:   blocks one by one, shuffled. Each warp, shuffled, runs as far as the next block barrier,
//          and each of its lanes, forwards or backwards, as far as the next exchange. So a missing
//          barrier gives a wrong result.
// Overlap: with dependent launch, one block of each kernel runs as far as await_previous_kernel
//          before the previous kernel starts.
// Memory:  starts as 0xff bytes (a NaN in every float type) and ends at an unmapped page.
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fibre.h"
#include "fragments.h"

extern "C" __attribute__((weak)) void __asan_poison_memory_region(const void*, size_t);
extern "C" __attribute__((weak)) void __asan_unpoison_memory_region(const void*, size_t);

emulation::Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

u8* shared;
Registers* registers;

// These two are mirrored in gpu.py.
struct Launch {
    const Entry* entry;
    const void* arguments;
    Index grid;
    u32 threads, shared_bytes;
};

struct Fault {
    u32 launch;
    u64 code_offset;  // In the kernel's library, if a signal came from there.
    char message[512];
};

namespace {

constexpr u32 MOST_THREADS = 1024;
constexpr size_t STACK_BYTES = 256 << 10, SHARED_ARENA = 256 << 10, GUARD_BYTES = 1 << 20;
constexpr u8 POISON = 0xff;

struct Copy { void* target; u32 data[4]; u32 group; };

struct Thread {
    Fibre fibre;
    Stop stop;
    Site site;
    Thread* next;
    Registers* registers;
    u32 index, groups, copy_count, copy_capacity;
    Copy* copies;
};

struct Block {
    const Launch* launch;
    Index index;
    bool early, awaited;
    u8 *stacks, *arena, *shared;
    Thread threads[MOST_THREADS];
    Registers registers[MOST_THREADS];
};

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
pthread_t host_thread;
Block blocks[2], *block;
Thread* thread;
Fibre scheduler;
const Launch* first_launch;
Fault* fault;
u64 random_state;

u32 random_below(u32 bound) {
    random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
    return (random_state >> 32) * bound >> 32;
}

void shuffle_order(u32* order, u32 count) {
    for (u32 i = 0; i < count; i++) {
        u32 j = random_below(i + 1);
        order[i] = order[j];
        order[j] = i;
    }
}

size_t round_up(size_t size, size_t multiple) { return (size + multiple - 1) / multiple * multiple; }

void forbid(const void* start, size_t bytes) {
    if (__asan_poison_memory_region) __asan_poison_memory_region(start, bytes);
}

void allow(const void* start, size_t bytes) {
    if (__asan_unpoison_memory_region) __asan_unpoison_memory_region(start, bytes);
}

u8* map_guarded(size_t bytes) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    u8* start = (u8*)mmap(nullptr, bytes + 2 * GUARD_BYTES, PROT_NONE, flags, -1, 0);
    if (start == MAP_FAILED || mprotect(start + GUARD_BYTES, bytes, PROT_READ | PROT_WRITE))
        return nullptr;
    return start + GUARD_BYTES;
}

bool failed() { return fault->message[0]; }

inline void resume(Fibre* from, Thread* next) {
    thread = next;
    if (!next) return switch_fibre(from, &scheduler);
    threadIdx.x = next->index;
    registers = next->registers;
    switch_fibre(from, &next->fibre);
}

void thread_body() {
    block->launch->entry->call(block->launch->arguments);
    meet(EXITED, {});
}

bool is_shared(const void* address, Site site, const char* instruction) {
    long offset = (const u8*)address - shared;
    if (offset < 0 || offset + 16 > block->launch->shared_bytes)
        fail(site, "%s at offset %ld is outside the %u bytes of shared memory", instruction, offset,
             block->launch->shared_bytes);
    else if (offset % 16)
        fail(site, "%s at misaligned shared offset %ld", instruction, offset);
    return !failed();
}

bool stopped_together(const Thread& a, const Thread& b) {
    if (a.stop == b.stop && a.site.line == b.site.line &&
        (a.site.file == b.site.file || !strcmp(a.site.file, b.site.file)))
        return true;
    const Thread &waiting = a.stop == EXITED ? b : a, &other = a.stop == EXITED ? a : b;
    if (other.stop == EXITED)
        fail(waiting.site, "deadlock: thread %u waits here for thread %u, which has returned",
             waiting.index, other.index);
    else
        fail(waiting.site, "divergence: thread %u waits here, but thread %u at %s:%d",
             waiting.index, other.index, other.site.file, other.site.line);
    return false;
}

void exchange(Stop stop, Site site, Registers* lanes) {
    switch (stop) {
    case SHUFFLE:
        for (int lane = 0; lane < 32; lane++) lanes[lane].d[0] = lanes[lanes[lane].b[0]].a[0];
        return;
    case LOAD_MATRICES:
    case LOAD_MATRICES_TRANSPOSED:
        for (int lane = 0; lane < 32; lane++)
            if (!is_shared(lanes[lane].address, site, "ldmatrix")) return;
        return load_matrices(lanes, stop == LOAD_MATRICES_TRANSPOSED);
    case MMA_I8_K32: return multiply<I8K32>(lanes);
    case MMA_I8_K16: return multiply<I8K16>(lanes);
    case MMA_F16_K16: return multiply<F16K16>(lanes);
    case MMA_TF32_K8: return multiply<Tf32K8>(lanes);
    case MMA_TF32_K4: return multiply<Tf32K4>(lanes);
    default: return;
    }
}

// Until it has exited, is at a block barrier, or has a lane that awaits the previous kernel.
void run_warp(Thread* lanes, u32 count) {
    while (!failed()) {
        Thread* first = nullptr;
        bool backwards = random_below(2);
        for (u32 i = 0; i < count; i++) {
            Thread& lane = lanes[backwards ? i : count - 1 - i];
            if (lane.stop != RUNNABLE) continue;
            lane.next = first;
            first = &lane;
        }
        if (first) resume(&scheduler, first);
        if (failed()) return;
        for (u32 i = 0; block->early && i < count; i++)
            if (lanes[i].stop == AWAITING) return;
        for (u32 i = 1; i < count; i++)
            if (!stopped_together(lanes[0], lanes[i])) return;
        if (lanes[0].stop < SYNC_WARP) return;
        if (count < 32) return fail(lanes[0].site, "an exchange in a warp of %u lanes", count);
        exchange(lanes[0].stop, lanes[0].site, lanes[0].registers);
        for (u32 i = 0; i < count; i++) lanes[i].stop = RUNNABLE;
    }
}

void enter(Block* entered) {
    block = entered;
    shared = block->shared;
    blockIdx = block->index;
    blockDim = {block->launch->threads, 1, 1};
    gridDim = block->launch->grid;
}

// Until it has exited or, if it started early, awaits the previous kernel.
void run_block(Block* running) {
    enter(running);
    Thread* threads = block->threads;
    u32 count = block->launch->threads, warps = (count + 31) / 32, order[MOST_THREADS / 32];
    while (true) {
        shuffle_order(order, warps);
        for (u32 i = 0; i < warps; i++) {
            u32 first = 32 * order[i];
            run_warp(threads + first, count - first < 32 ? count - first : 32);
        }
        if (failed()) return;
        for (u32 i = 0; block->early && i < count; i++)
            if (threads[i].stop == AWAITING) return;
        for (u32 i = 32; i < count; i += 32)
            if (!stopped_together(threads[0], threads[i])) return;
        if (threads[0].stop == EXITED) break;
        u32 holding = 0;
        for (u32 i = 0; i < count; i++) holding += block->registers[i].a[0];
        for (u32 i = 0; i < count; i++) {
            block->registers[i].d[0] = holding;
            threads[i].stop = RUNNABLE;
        }
    }
    for (u8* slack = shared + block->launch->shared_bytes; slack < block->arena + SHARED_ARENA; slack++)
        if (*slack != POISON) return fail({}, "a write beyond the end of shared memory");
}

u32 block_count(const Launch& launch) { return launch.grid.x * launch.grid.y * launch.grid.z; }

void start_block(Block* started, u32 number, bool early) {
    const Launch& launch = *started->launch;
    Index grid = launch.grid;
    started->index = {number % grid.x, number / grid.x % grid.y, number / grid.x / grid.y};
    started->early = early;
    memset(started->shared, POISON, launch.shared_bytes);
    for (u32 i = 0; i < launch.threads; i++) {
        Thread& each = started->threads[i];
        each.stop = RUNNABLE;
        each.index = i;
        each.registers = &started->registers[i];
        each.groups = each.copy_count = 0;
        // Staggered, or the tops of a warp's stacks would all fall in one set of the cache.
        start_fibre(&each.fibre, started->stacks + i * STACK_BYTES, STACK_BYTES - i % 32 * 448,
                    thread_body);
    }
    run_block(started);
}

void start_launch(Block* host, const Launch* launch, bool early) {
    if (!host->stacks) {
        host->stacks = map_guarded(MOST_THREADS * STACK_BYTES);
        host->arena = map_guarded(SHARED_ARENA);
        if (!host->stacks || !host->arena) abort();
    }
    size_t padded = round_up(launch->shared_bytes, 128);
    host->launch = launch;
    host->awaited = false;
    host->shared = host->arena + SHARED_ARENA - padded;
    allow(host->arena, SHARED_ARENA);
    memset(host->shared, POISON, padded);
    forbid(host->arena, SHARED_ARENA);
    allow(host->shared, launch->shared_bytes);
    start_block(host, random_below(block_count(*launch)), early);
}

void finish_launch(Block* host) {
    const Launch& launch = *host->launch;
    host->early = false;
    for (u32 i = 0; i < launch.threads; i++)
        if (host->threads[i].stop == AWAITING) host->threads[i].stop = RUNNABLE;
    run_block(host);
    u32 count = block_count(launch);
    u32 done = host->index.x + launch.grid.x * (host->index.y + launch.grid.y * host->index.z);
    u32* order = (u32*)calloc(count, sizeof(u32));
    shuffle_order(order, count);
    for (u32 i = 0; i < count && !failed(); i++)
        if (order[i] != done) start_block(host, order[i], false);
    free(order);
    if (!host->awaited) fail({}, "the kernel never calls await_previous_kernel");
}

constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE};
struct sigaction usual_actions[3];

void on_signal(int signal, siginfo_t* info, void* context) {
    if (!thread || !pthread_equal(pthread_self(), host_thread)) {
        // Not a kernel's doing: the instruction faults again, into the usual handler.
        for (int i = 0; i < 3; i++) sigaction(SIGNALS[i], &usual_actions[i], nullptr);
        return;
    }
#if defined(__x86_64__) && defined(__linux__)
    u8* code = (u8*)((ucontext_t*)context)->uc_mcontext.gregs[REG_RIP];
    Dl_info faulting, kernel;
    if (dladdr(code, &faulting) && dladdr(block->launch->entry, &kernel) &&
        faulting.dli_fbase == kernel.dli_fbase)
        fault->code_offset = code - (u8*)kernel.dli_fbase;
#endif
    long offset = (u8*)info->si_addr - shared;
    if (signal == SIGFPE) fail({}, "integer division by zero");
    if (labs(offset) < (long)GUARD_BYTES)
        fail({}, "offset %ld is outside the %u bytes of shared memory", offset,
             block->launch->shared_bytes);
    fail({}, "access outside any allocation, at %p", info->si_addr);
}

}  // namespace

void fail(Site site, const char* format, ...) {
    if (!failed()) {
        char cause[256], who[32] = "", where[200] = "";
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(cause, sizeof cause, format, arguments);
        va_end(arguments);
        if (thread) snprintf(who, sizeof who, ", thread %u", thread->index);
        if (site.file) snprintf(where, sizeof where, " at %s:%d", site.file, site.line);
        snprintf(fault->message, sizeof fault->message, "%s (block %u,%u,%u%s%s)", cause,
                 blockIdx.x, blockIdx.y, blockIdx.z, who, where);
        fault->launch = block->launch - first_launch;
    }
    if (thread) resume(&thread->fibre, nullptr);
}

void meet(Stop stop, Site site) {
    thread->stop = stop;
    thread->site = site;
    resume(&thread->fibre, thread->next);
}

void await_previous(Site site) {
    block->awaited = true;
    if (block->early) meet(AWAITING, site);
}

void start_copy(void* target, const u32 (&data)[4], Site site) {
    is_shared(target, site, "cp.async");
    if (thread->copy_count == thread->copy_capacity) {
        thread->copy_capacity = 2 * thread->copy_capacity + 16;
        thread->copies = (Copy*)realloc(thread->copies, thread->copy_capacity * sizeof(Copy));
    }
    thread->copies[thread->copy_count++] = {target, {data[0], data[1], data[2], data[3]}, thread->groups};
    memset(target, POISON, 16);
}

void commit_group() { thread->groups++; }

void land_groups(int pending) {
    Copy* copies = thread->copies;
    u32 landed = 0;
    for (; landed < thread->copy_count && copies[landed].group + pending < thread->groups; landed++)
        memcpy(copies[landed].target, copies[landed].data, 16);
    thread->copy_count -= landed;
    if (landed) memmove(copies, copies + landed, thread->copy_count * sizeof(Copy));
}

// Returns whether all ran to their end.
extern "C" bool emulated_run(const Launch* launches, u32 count, bool overlap, u64 seed, Fault* report) {
    pthread_mutex_lock(&lock);
    host_thread = pthread_self();
    first_launch = launches;
    random_state = seed;
    fault = report;
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_NODEFER;
    for (int i = 0; i < 3; i++) sigaction(SIGNALS[i], &action, &usual_actions[i]);

    for (u32 i = 0; i < count && !failed(); i++) {
        if (i == 0 || !overlap) start_launch(&blocks[i % 2], &launches[i], overlap);
        if (i + 1 < count && overlap && !failed())
            start_launch(&blocks[(i + 1) % 2], &launches[i + 1], true);
        if (!failed()) finish_launch(&blocks[i % 2]);
    }

    for (int i = 0; i < 3; i++) sigaction(SIGNALS[i], &usual_actions[i], nullptr);
    bool finished = !failed();
    for (Block& each : blocks)
        if (!finished && each.stacks) allow(each.stacks, MOST_THREADS * STACK_BYTES);
    pthread_mutex_unlock(&lock);
    return finished;
}

extern "C" u8* emulated_allocate(size_t bytes) {
    size_t padded = round_up(bytes, 256), mapped = round_up(bytes, getpagesize());
    u8* pages = map_guarded(mapped);
    if (!pages) return nullptr;
    memset(pages, POISON, mapped);
    forbid(pages, mapped);
    allow(pages + mapped - padded, bytes);
    return pages + mapped - padded;
}

extern "C" void emulated_free(u8* address, size_t bytes) {
    size_t mapped = round_up(bytes, getpagesize());
    u8* pages = address + round_up(bytes, 256) - mapped;
    allow(pages, mapped);
    munmap(pages - GUARD_BYTES, mapped + 2 * GUARD_BYTES);
}

}  // namespace emulation
