// Runs the jobs that a GPU posts, for a whole pass. See program/mailbox.py.
// Split:  the caller polls, and is then thread 0 of the pool.
#define _GNU_SOURCE
#include <time.h>

#include "pool.h"

enum {
    // A GPU that takes longer than this is waiting for the link, and the cores are better given up.
    EAGER_NANOSECONDS = 2000000,
    NAP_NANOSECONDS = 20000,
    ROUSE_NANOSECONDS = 50000,
};

// The job's number, or 0 if no more are expected.
static uint32_t await_job(const Step *step, const Server *server, uint32_t served) {
    int64_t began = pool_now(), roused = 0;
    for (unsigned spin = 0;; spin++) {
        if (served >= __atomic_load_n(server->expected, __ATOMIC_RELAXED)) return 0;
        uint32_t job = __atomic_load_n(server->posted, __ATOMIC_ACQUIRE);
        if (job) return job;
        pool_relax();
        if (spin % 64) continue;
        int64_t time = pool_now();
        if (time - began > EAGER_NANOSECONDS) {
            nanosleep(&(struct timespec){0, NAP_NANOSECONDS}, NULL);
        } else if (time - roused > ROUSE_NANOSECONDS) {
            pool_rouse(step->pool);
            roused = time;
        }
    }
}

// Returns the nanoseconds that it spent on jobs.
EXPORT int64_t nt_serve(const Step *step, const Server *server) {
    int64_t busy = 0;
    for (uint32_t served = 0, job; (job = await_job(step, server, served)); served++) {
        int64_t began = pool_now();
        __atomic_store_n(server->posted, 0, __ATOMIC_RELAXED);
        const CallList *list = &server->jobs[job];
        nt_run(step, list->calls, list->count, &(Cursor){0}, INT64_MAX / 2);
        __atomic_store_n(server->answered, job, __ATOMIC_RELEASE);
        busy += pool_now() - began;
    }
    return busy;
}
