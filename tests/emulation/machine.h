// What a kernel's library and the emulator's runtime know of each other.
// It includes nothing, which keeps the many kernel builds quick.
#pragma once

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

namespace emulation {

struct Index { u32 x, y, z; };
struct Site { const char* file; int line; };

// Why a thread stopped. Those from SYNC_WARP on need a whole warp.
enum Stop {
    RUNNABLE, EXITED, AWAITING, SYNC_BLOCK,
    SYNC_WARP, SHUFFLE, LOAD_MATRICES, LOAD_MATRICES_TRANSPOSED,
    MMA_I8_K32, MMA_I8_K16, MMA_F16_K16, MMA_TF32_K8, MMA_TF32_K4,
};

// One lane's operands, and then its results in `d`.
struct Registers {
    u32 a[4], b[2], d[4];
    const void* address;
};

struct Entry {
    void (*call)(const void* arguments);
    u32 most_threads, argument_bytes;
};

extern u8* shared;
extern Registers* registers;

void meet(Stop stop, Site site);
void await_previous(Site site);
void start_copy(void* target, const u32 (&data)[4], Site site);
void commit_group();
void land_groups(int pending);
// Abandons the launch. It does not return, but saying so would make AddressSanitizer look for a
// stack that it does not know.
void fail(Site site, const char* format, ...);

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }

inline float half_to_float(u32 bits) {
    u32 sign = (bits & 0x8000) << 16, rest = bits & 0x7fff;
    u32 normal = (rest << 13) + (rest >= 0x7c00 ? 224u << 23 : 112u << 23);
    return as_float(sign | (rest < 0x400 ? as_bits((int)rest * 0x1p-24f) : normal));
}

}  // namespace emulation

extern emulation::Index threadIdx, blockIdx, blockDim, gridDim;
