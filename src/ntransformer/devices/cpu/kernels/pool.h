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
