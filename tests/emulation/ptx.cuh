// The host's version of devices/cuda/kernels/ptx.cuh, which documents these functions.
// Each CUDA thread is a fibre: see runtime.cpp.
#pragma once
#include "machine.h"

#define DEVICE inline
#define KERNEL(threads, blocks_per_sm) \
    static constexpr u32 emulated_most_threads = (threads); \
    static void
#define KERNEL_WITH_REGISTERS(threads, registers) KERNEL(threads, 1)
#define BY_VALUE const
#define DEVICE_TABLE static const

// Declared here because <cmath> takes longer to parse than a kernel takes to compile.
extern "C" {
float fmaf(float, float, float), fmaxf(float, float), fminf(float, float), powf(float, float);
float copysignf(float, float), fmodf(float, float), ldexpf(float, int);
float fabsf(float), sqrtf(float), floorf(float), ceilf(float), rintf(float), roundf(float);
float truncf(float), expf(float), exp2f(float), expm1f(float), logf(float), log2f(float);
float log1pf(float), sinf(float), cosf(float), tanhf(float), erff(float);
double fma(double, double, double), fmax(double, double), fmin(double, double);
double pow(double, double), fmod(double, double), fabs(double), sqrt(double), floor(double);
double rint(double), exp(double), exp2(double), log(double), log2(double), sin(double), cos(double);
void sincosf(float, float*, float*), sincos(double, double*, double*);
}

#define CALLER emulation::Site site = {__builtin_FILE(), __builtin_LINE()}

DEVICE u8* shared_memory() { return emulation::shared; }

// Barriers and exchanges.

DEVICE int count_in_block(bool holds, CALLER) {
    emulation::registers->a[0] = holds;
    emulation::meet(emulation::SYNC_BLOCK, site);
    return emulation::registers->d[0];
}

DEVICE void sync_block(CALLER) { count_in_block(false, site); }
DEVICE void sync_block_from_any_branch() { sync_block(); }
DEVICE void sync_warp(CALLER) { emulation::meet(emulation::SYNC_WARP, site); }

DEVICE u32 shuffle(u32 value, int lane, CALLER) {
    emulation::registers->a[0] = value;
    emulation::registers->b[0] = lane & 31;
    emulation::meet(emulation::SHUFFLE, site);
    return emulation::registers->d[0];
}

DEVICE u32 shuffle_xor(u32 value, int mask, CALLER) {
    return shuffle(value, threadIdx.x ^ mask, site);
}

DEVICE u32 atomic_add(u32* address, u32 value) { return (*address += value) - value; }
DEVICE void fence_device() {}

DEVICE void allow_next_kernel() {}
DEVICE void await_previous_kernel(CALLER) { emulation::await_previous(site); }

// Bits and conversions.

DEVICE float as_float(u32 bits) { return emulation::as_float(bits); }
DEVICE u32 as_bits(float value) { return emulation::as_bits(value); }
DEVICE int count_ones(u32 bits) { return __builtin_popcount(bits); }
DEVICE float inverse_sqrt(float value) { return 1.0f / sqrtf(value); }
DEVICE float fast_divide(float a, float b) { return a / b; }
DEVICE float max_or_nan(float a, float b) { return a != a || a > b ? a : b; }
DEVICE float fast_exp2(float value) { return value < -126.0f ? 0.0f : exp2f(value); }
DEVICE float half_to_float(u32 bits) { return emulation::half_to_float(bits); }

DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
    u64 bytes = (u64)high << 32 | low;
    u32 result = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        i8 byte = (i8)(bytes >> 8 * (selector & 7));
        result |= (u32)(u8)(selector & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
}

DEVICE u32 mask_and_flip(u32 word, u32 mask, u32 flip) { return (word & mask) ^ flip; }

inline u32 emulated_half(float value) {
    u32 sign = as_bits(value) >> 16 & 0x8000, rest = as_bits(value) & 0x7fffffff;
    if (value != value) return 0x7fff;
    if (as_float(rest) >= 65520.0f) return sign | 0x7c00;
    if (as_float(rest) < 0x1p-14f) return sign | (u32)rintf(as_float(rest) * 0x1p24f);
    return sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
}

DEVICE u32 pack_halves(float low, float high) {
    return emulated_half(low) | emulated_half(high) << 16;
}

DEVICE u32 shift_and_scale_halves(u32 pair, u32 minus, u32 by) {
    const auto one = [&](int at) {
        const u32 difference = emulated_half(half_to_float(pair >> at) - half_to_float(minus >> at));
        return half_to_float(difference) * half_to_float(by >> at);
    };
    return pack_halves(one(0), one(16));
}

DEVICE u32 round_to_tf32(float value) {
    return value != value ? 0x7fffe000 : (as_bits(value) + 0x1000) & ~0x1fffu;
}

DEVICE int dot4(u32 a, u32 b, int sum) {
    return (u32)sum + (i8)a * (i8)b + (i8)(a >> 8) * (i8)(b >> 8) + (i8)(a >> 16) * (i8)(b >> 16) +
           (i8)(a >> 24) * (i8)(b >> 24);
}

DEVICE u32 dot4_unsigned(u32 a, u32 b, u32 sum) {
    for (int bit = 0; bit < 32; bit += 8) sum += (a >> bit & 255) * (b >> bit & 255);
    return sum;
}

// Global to shared memory.

DEVICE void copy_async_16(void* shared, const void* global, CALLER) {
    if ((u64)global % 16) emulation::fail(site, "cp.async from misaligned address %p", global);
    u32 data[4];
    __builtin_memcpy(data, global, 16);
    emulation::start_copy(shared, data, site);
}

DEVICE void copy_async_16_if(bool wanted, void* shared, const void* global) {
    if (wanted) copy_async_16(shared, global);
}

DEVICE void commit_copies() { emulation::commit_group(); }

template <int PENDING_GROUPS>
DEVICE void wait_for_copies() { emulation::land_groups(PENDING_GROUPS); }

DEVICE void prefetch_to_l2(const void*) {}

// Tensor cores.

inline void emulated_load(emulation::Stop stop, u32 (&r)[4], const void* row, emulation::Site site) {
    emulation::registers->address = row;
    emulation::meet(stop, site);
    __builtin_memcpy(r, emulation::registers->d, 16);
}

DEVICE void load_matrices(u32 (&r)[4], const void* shared_row, CALLER) {
    emulated_load(emulation::LOAD_MATRICES, r, shared_row, site);
}

DEVICE void load_matrices_transposed(u32 (&r)[4], const void* shared_row, CALLER) {
    emulated_load(emulation::LOAD_MATRICES_TRANSPOSED, r, shared_row, site);
}

__attribute__((noinline)) inline void emulated_mma(
    emulation::Stop stop, void* d, const u32 (&a)[4], u32 b0, u32 b1, emulation::Site site) {
    emulation::Registers* mine = emulation::registers;
    __builtin_memcpy(mine->a, a, 16);
    __builtin_memcpy(mine->d, d, 16);
    mine->b[0] = b0;
    mine->b[1] = b1;
    emulation::meet(stop, site);
    __builtin_memcpy(d, mine->d, 16);
}

DEVICE void mma_i8_m16n8k32(int (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, int start, CALLER) {
    d[0] = d[1] = d[2] = d[3] = start;
    emulated_mma(emulation::MMA_I8_K32, d, a, b0, b1, site);
}

DEVICE void mma_i8_m16n8k16(int (&d)[4], u32 a0, u32 a1, u32 b, int start, CALLER) {
    d[0] = d[1] = d[2] = d[3] = start;
    emulated_mma(emulation::MMA_I8_K16, d, {a0, a1}, b, 0, site);
}

DEVICE void mma_i8_m16n8k32(int (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, CALLER) {
    emulated_mma(emulation::MMA_I8_K32, d, a, b0, b1, site);
}

DEVICE void mma_f16_m16n8k16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, CALLER) {
    emulated_mma(emulation::MMA_F16_K16, d, a, b0, b1, site);
}

DEVICE void mma_tf32_m16n8k8(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, CALLER) {
    emulated_mma(emulation::MMA_TF32_K8, d, a, b0, b1, site);
}

DEVICE void mma_tf32_m16n8k4(float (&d)[4], u32 a0, u32 a1, u32 b, CALLER) {
    emulated_mma(emulation::MMA_TF32_K4, d, {a0, a1}, b, 0, site);
}

#undef CALLER
