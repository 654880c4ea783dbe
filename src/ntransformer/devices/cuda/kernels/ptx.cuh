// Every instruction that plain C++ cannot express. No other file holds inline PTX or calls a CUDA
// intrinsic, so the tests can run the kernels on the host by replacing this one header.
// Beyond it, kernels use only threadIdx, blockIdx, blockDim, gridDim and C's float maths.
#pragma once

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, blocks_per_sm) \
    extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm)
#define KERNEL_WITH_REGISTERS(threads, registers) extern "C" __global__ void __maxnreg__(registers)
#define BY_VALUE const __grid_constant__
#define DEVICE_TABLE static __device__ const

// The launch's dynamic shared memory. Kernels declare no other. The whole warp must call it: the
// shuffle stops the compiler from working the address out again, slowly, at every use.
DEVICE u8* shared_memory() {
    extern __shared__ __align__(128) u8 bytes[];
    const u32 address = __shfl_sync(0xffffffffu, (u32)__cvta_generic_to_shared(bytes), 0);
    return (u8*)__builtin_assume_aligned(__cvta_shared_to_generic(address), 128);
}

// Barriers and exchanges. Every lane of the warp, or thread of the block, must take part.

DEVICE void sync_block() { __syncthreads(); }
// For warps with different jobs, which call it from different places.
DEVICE void sync_block_from_any_branch() { asm volatile("barrier.sync 0;" ::: "memory"); }
DEVICE int count_in_block(bool holds) { return __syncthreads_count(holds); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE u32 shuffle_xor(u32 value, int mask) { return __shfl_xor_sync(0xffffffffu, value, mask); }
DEVICE u32 shuffle(u32 value, int lane) { return __shfl_sync(0xffffffffu, value, lane); }
DEVICE u32 atomic_add(u32* address, u32 value) { return atomicAdd(address, value); }
DEVICE void fence_device() { __threadfence(); }

// With Hopper's dependent launch a kernel starts while the one before it drains. Until
// `await_previous_kernel` returns it may write nothing, and read only weights and the step's
// description. A kernel allows the next only after that, so no more than two overlap; only
// stage_narrow lets a third in.

DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Bits and conversions.

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }
DEVICE int count_ones(u32 bits) { return __popc(bits); }
DEVICE float inverse_sqrt(float value) { return rsqrtf(value); }

DEVICE float fast_divide(float a, float b) { return __fdividef(a, b); }

// Unlike fmaxf, it keeps a NaN.
DEVICE float max_or_nan(float a, float b) {
    float result;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
    return result;
}

DEVICE float fast_exp2(float value) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
    return result;
}

// Nibble i of `selector` picks byte i of the result from the 8 bytes of (high, low). If the
// nibble's top bit is set, the result is that byte's sign instead: 0x00 or 0xff.
DEVICE u32 permute_bytes(u32 low, u32 high, u32 selector) {
    u32 result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
    return result;
}

// (word & mask) ^ flip in one instruction, where the compiler would spend two.
DEVICE u32 mask_and_flip(u32 word, u32 mask, u32 flip) {
    u32 result;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(word), "r"(mask), "r"(flip));
    return result;
}

// Of the low 16 bits.
DEVICE float half_to_float(u32 bits) {
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"((u16)bits));
    return result;
}

DEVICE u32 pack_halves(float low, float high) {
    u32 result;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
    return result;
}

// (pair - minus) * by, in each half.
DEVICE u32 shift_and_scale_halves(u32 pair, u32 minus, u32 by) {
    u32 result;
    asm("{ .reg .b32 d; sub.rn.f16x2 d, %1, %2; mul.rn.f16x2 %0, d, %3; }" : "=r"(result) : "r"(pair), "r"(minus), "r"(by));
    return result;
}

DEVICE u32 round_to_tf32(float value) {
    u32 result;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(result) : "f"(value));
    return result;
}

// sum + the dot product of four signed bytes with four signed bytes.
DEVICE int dot4(u32 a, u32 b, int sum) { return __dp4a((int)a, (int)b, sum); }
DEVICE u32 dot4_unsigned(u32 a, u32 b, u32 sum) { return __dp4a(a, b, sum); }

// Global to shared memory, in the background. Both addresses are multiples of 16. A thread's
// copies are committed in groups, and have landed once it has waited for their group.

DEVICE void copy_async_16(void* shared, const void* global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :: "r"((u32)__cvta_generic_to_shared(shared)), "l"(global) : "memory");
}

// A predicate where `if` might give a branch, which would end the compiler's scheduling there.
DEVICE void copy_async_16_if(bool wanted, void* shared, const void* global) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }"
                 :: "r"((u32)__cvta_generic_to_shared(shared)), "l"(global), "r"((int)wanted) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING_GROUPS>
DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING_GROUPS) : "memory");
}

// A hint, harmless at any address.
DEVICE void prefetch_to_l2(const void* global) {
    asm volatile("prefetch.global.L2 [%0];" :: "l"(global));
}

// Tensor cores. Fragments are laid out as the PTX manual gives them for each instruction.

DEVICE void load_matrices(u32 (&r)[4], const void* shared_row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"((u32)__cvta_generic_to_shared(shared_row)) : "memory");
}

DEVICE void load_matrices_transposed(u32 (&r)[4], const void* shared_row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"((u32)__cvta_generic_to_shared(shared_row)) : "memory");
}

// d = a · b + start, in every element.
DEVICE void mma_i8_m16n8k32(int (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, int start) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%10, %10, %10, %10};"
        : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(start));
}

DEVICE void mma_i8_m16n8k16(int (&d)[4], u32 a0, u32 a1, u32 b, int start) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%7, %7, %7, %7};"
        : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
        : "r"(a0), "r"(a1), "r"(b), "r"(start));
}

// d += a · b

DEVICE void mma_i8_m16n8k32(int (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void mma_f16_m16n8k16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void mma_tf32_m16n8k8(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void mma_tf32_m16n8k4(float (&d)[4], u32 a0, u32 a1, u32 b) {
    asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a0), "r"(a1), "r"(b));
}
