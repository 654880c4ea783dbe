// The host's version of devices/cuda/kernels/ptx_system.cuh. The other party is a real thread.
#pragma once
#include <time.h>

#include "ptx.cuh"

DEVICE u32 load_system(const u32* address) { return __atomic_load_n(address, __ATOMIC_ACQUIRE); }
template <class T> DEVICE T load_from_host(const T* address) { return *address; }
DEVICE void store_system(u32* address, u32 value) { __atomic_store_n(address, value, __ATOMIC_RELEASE); }
DEVICE void fence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
DEVICE void store_register(u32* address, u32 value) { __atomic_store_n(address, value, __ATOMIC_RELAXED); }

DEVICE u64 nanoseconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

DEVICE void pause_nanoseconds(u32 count) {
    const timespec length = {0, count};
    nanosleep(&length, nullptr);
}
