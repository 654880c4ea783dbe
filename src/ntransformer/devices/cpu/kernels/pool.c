// A persistent thread pool, and the call that runs a subgraph on it.
// Split:  each thread gets a contiguous share of the tasks, takes from its front, and then steals
//         from the back of the others'. The caller is thread 0.
// Needs:  nothing of the workers. A job ends when its tasks are done, not when all threads have
//         met, so a worker that is asleep or has lost its core holds nobody up.
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    // Long enough to bridge the gap between two ops, short enough to leave an idle core to others.
    SPIN_NANOSECONDS = 200000,
    // Two cache lines, because they are prefetched in pairs.
    APART = 128,
    // From this many rows on, one op of a large model can take seconds. Its tasks then go in waves,
    // between which it can be paused.
    MANY_ROWS = 32,
    WAVE_TASKS_PER_THREAD = 64,
};

// A number that threads wait on.
typedef struct {
    _Alignas(APART) atomic_uint value;
    atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
} Counter;

typedef struct {
    _Alignas(APART) _Atomic uint64_t share; // end << 32 | next
    Pool *pool;
    pthread_t thread;
} Worker;

// What only the calling thread knows of the run in progress.
typedef struct {
    Cursor *cursor;
    int64_t deadline;
    int wave, loops; // tasks at a time; loops that the kernel has begun
    bool paused;
} Turn;

struct Pool {
    Counter posted, unfinished;
    _Alignas(APART) Task *task;
    const void *job;
    int threads;
    atomic_bool closing;
    _Alignas(APART) Turn turn;
    Worker workers[];
};

int64_t pool_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

void pool_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// A worker that waits lets others have its core, such as a thread that is in the middle of a task.
// The caller does not, as it would lose a whole time slice for which all the rest would wait.
static unsigned await_change(Counter *counter, unsigned seen, bool yields) {
    unsigned value;
    int64_t deadline = 0;
    for (unsigned spin = 1;; spin++) {
        if ((value = atomic_load(&counter->value)) != seen) return value;
        pool_relax();
        if (spin % 128) continue;
        if (!deadline) deadline = pool_now() + SPIN_NANOSECONDS;
        else if (pool_now() > deadline) break;
        else if (yields) sched_yield();
    }
    pthread_mutex_lock(&counter->mutex);
    atomic_fetch_add(&counter->sleepers, 1);
    while ((value = atomic_load(&counter->value)) == seen)
        pthread_cond_wait(&counter->changed, &counter->mutex);
    atomic_fetch_sub(&counter->sleepers, 1);
    pthread_mutex_unlock(&counter->mutex);
    return value;
}

static void add_and_wake(Counter *counter, int amount) {
    atomic_fetch_add(&counter->value, (unsigned)amount);
    if (!atomic_load(&counter->sleepers)) return;
    // Passing through the mutex ensures that whoever has counted itself is by now waiting.
    pthread_mutex_lock(&counter->mutex);
    pthread_mutex_unlock(&counter->mutex);
    pthread_cond_broadcast(&counter->changed);
}

// Returns how many tasks it took, from `*first` on. A thief takes several to keep its reads linear.
static int claim(Worker *from, bool own, int *first) {
    uint64_t share = atomic_load(&from->share);
    for (;;) {
        int next = (int)(uint32_t)share, end = (int)(share >> 32);
        if (next >= end) return 0;
        int count = own ? 1 : CEIL_DIV(end - next, 4);
        uint64_t rest = own ? share + 1 : share - ((uint64_t)count << 32);
        *first = own ? next : end - count;
        if (atomic_compare_exchange_weak(&from->share, &share, rest)) return count;
    }
}

// The job is read only after a claim: it cannot be replaced until that claim is reported done.
static void work(Pool *pool, int self) {
    for (int turn = 0; turn < pool->threads; turn++) {
        Worker *from = &pool->workers[(self + turn) % pool->threads];
        int done = 0;
        for (int first, count; (count = claim(from, turn == 0, &first)); done += count)
            for (int index = first; index < first + count; index++) pool->task(pool->job, index);
        // At once, or the last thread would keep all waiting while it looks at empty shares.
        if (done) add_and_wake(&pool->unfinished, -done);
    }
}

static void *serve(void *argument) {
    Worker *worker = argument;
    Pool *pool = worker->pool;
    for (unsigned seen = 0;;) {
        seen = await_change(&pool->posted, seen, true);
        if (atomic_load(&pool->closing)) return NULL;
        work(pool, (int)(worker - pool->workers));
    }
}

static void run_wave(Pool *pool, Task *task, const void *job, int first, int count) {
    if (count == 1 || pool->threads == 1) {
        for (int index = first; index < first + count; index++) task(job, index);
        return;
    }
    pool->task = task;
    pool->job = job;
    atomic_store(&pool->unfinished.value, (unsigned)count);
    uint64_t threads = (uint64_t)pool->threads;
    for (uint64_t i = 0; i < threads; i++) {
        uint64_t next = first + CEIL_DIV(i * count, threads),
                 end = first + CEIL_DIV((i + 1) * count, threads);
        atomic_store_explicit(&pool->workers[i].share, end << 32 | next, memory_order_release);
    }
    add_and_wake(&pool->posted, 1);
    work(pool, 0);
    for (unsigned left = atomic_load(&pool->unfinished.value); left;)
        left = await_change(&pool->unfinished, left, false);
}

void pool_for(Pool *pool, Task *task, const void *job, int count) {
    Turn *turn = &pool->turn;
    Cursor *cursor = turn->cursor;
    if (turn->paused || turn->loops++ < cursor->loop) return;
    while (cursor->task < count) {
        int tasks = MIN(turn->wave, count - cursor->task);
        run_wave(pool, task, job, cursor->task, tasks);
        cursor->task += tasks;
        if ((turn->paused = cursor->task < count && pool_now() > turn->deadline)) return;
    }
    cursor->loop++;
    cursor->task = 0;
}

void pool_rouse(Pool *pool) { add_and_wake(&pool->posted, 1); }

int pool_threads(const Pool *pool) { return pool->threads; }

static void open_counter(Counter *counter) {
    pthread_mutex_init(&counter->mutex, NULL);
    pthread_cond_init(&counter->changed, NULL);
}

static void close_counter(Counter *counter) {
    pthread_mutex_destroy(&counter->mutex);
    pthread_cond_destroy(&counter->changed);
}

EXPORT void nt_pool_close(Pool *pool) {
    atomic_store(&pool->closing, true);
    add_and_wake(&pool->posted, 1);
    for (int i = 1; i < pool->threads; i++) pthread_join(pool->workers[i].thread, NULL);
    close_counter(&pool->posted);
    close_counter(&pool->unfinished);
    free(pool);
}

// Returns NULL if the system refuses the threads.
EXPORT Pool *nt_pool_open(int threads, size_t stack_bytes) {
    size_t bytes = sizeof(Pool) + (size_t)threads * sizeof(Worker);
    Pool *pool = aligned_alloc(APART, bytes);
    if (!pool) return NULL;
    memset(pool, 0, bytes);
    open_counter(&pool->posted);
    open_counter(&pool->unfinished);

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, stack_bytes);
    // Workers inherit a full mask, so that Ctrl-C reaches a thread that Python is watching.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pool->threads = 1; pool->threads < threads; pool->threads++) {
        Worker *worker = &pool->workers[pool->threads];
        worker->pool = pool;
        if (pthread_create(&worker->thread, &attributes, serve, worker)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (pool->threads == threads) return pool;
    nt_pool_close(pool);
    return NULL;
}

EXPORT bool nt_run(const Step *step, const Call *calls, int count, Cursor *cursor,
                   int64_t nanoseconds) {
    Pool *pool = step->pool;
    int wave = step->rows < MANY_ROWS ? INT32_MAX : WAVE_TASKS_PER_THREAD * pool->threads;
    int64_t deadline = pool_now() + nanoseconds;
    while (cursor->call < count) {
        pool->turn = (Turn){.cursor = cursor, .deadline = deadline, .wave = wave};
        calls[cursor->call].kernel(step, calls[cursor->call].op);
        if (pool->turn.paused) break;
        *cursor = (Cursor){.call = cursor->call + 1};
        if (pool_now() > deadline) break;
    }
    return cursor->call == count;
}
