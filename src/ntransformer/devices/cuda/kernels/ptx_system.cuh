// Like ptx.cuh, for memory that the CPU or another device reads and writes while a kernel runs.
#pragma once
#include "ptx.cuh"

// Never served from a cache, and nothing after it moves ahead of it.
DEVICE u32 load_system(const u32* address) {
    u32 value;
    asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
    return value;
}

// 16 bytes that the CPU may have changed since an earlier kernel read them.
template <class T>
DEVICE T load_from_host(const T* address) {
    static_assert(sizeof(T) == 16);
    union {
        u32 words[4];
        T value;
    } loaded;
    asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(loaded.words[0]), "=r"(loaded.words[1]), "=r"(loaded.words[2]), "=r"(loaded.words[3])
                 : "l"(address)
                 : "memory");
    return loaded.value;
}

// Whoever sees the value also sees what this thread wrote, or saw written, before.
DEVICE void store_system(u32* address, u32 value) {
    asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

DEVICE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Exactly one write of exactly these bytes. There is no load to match: a GPU's read of a drive's
// registers has been seen to take the drive's link down.
DEVICE void store_register(u32* address, u32 value) {
    asm volatile("st.mmio.relaxed.sys.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

DEVICE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
    return now;
}

DEVICE void pause_nanoseconds(u32 count) { asm volatile("nanosleep.u32 %0;" ::"r"(count) : "memory"); }
