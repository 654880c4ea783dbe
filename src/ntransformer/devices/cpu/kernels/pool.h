// The thread pool, as the kernels see it.
#pragma once

#include "common.h"

typedef void Task(const void *job, int index);

// Runs task(job, 0) ... task(job, count - 1) and returns when all are done. A thread mostly gets
// consecutive indices, so a task may prefetch for the next one.
//
// A long call is paused by skipping its remaining loops, and resumed by calling the kernel again
// and skipping those that are done. So whatever a kernel does outside its tasks must be harmless
// to repeat, and must not read what they compute.
void pool_for(Pool *pool, Task *task, const void *job, int count);

int pool_threads(const Pool *pool);

// Has the workers spin for a while longer, for a job that is about to come.
void pool_rouse(Pool *pool);

// In nanoseconds.
int64_t pool_now(void);

// Between two polls.
void pool_relax(void);

// Goes on from `cursor`, and returns whether all calls are done. It returns early once
// `nanoseconds` have passed, so that Python can see a signal. One run at a time for each pool.
EXPORT bool nt_run(const Step *step, const Call *calls, int count, Cursor *cursor,
                   int64_t nanoseconds);
