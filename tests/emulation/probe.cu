// Small kernels, right and wrong, that test the emulation itself. `probe` picks one.
#include "ptx.cuh"

struct Arguments { const u32* in; u32* out; u64 probe; };
struct alignas(16) Quad { u32 word[4]; };

// `in` holds A as [16][8 words], then B transposed as [8][8 words]. Writes the 16 x 8 product.
DEVICE void multiply(const Arguments& p, int shape) {
    u32 lane = threadIdx.x, g = lane / 4, t = lane % 4;
    u8* tile = shared_memory();
    copy_async_16(tile + 16 * lane, p.in + 4 * lane);
    if (lane < 16) copy_async_16(tile + 512 + 16 * lane, p.in + 128 + 4 * lane);
    commit_copies();
    wait_for_copies<0>();
    sync_warp();
    u32 a[4], b[4];
    load_matrices(a, tile + lane % 16 * 32 + lane / 16 * 16);
    load_matrices(b, tile + 512 + lane % 8 * 32 + lane / 8 % 2 * 16);
    // For shape 5, B is [16][8 halves] instead.
    if (shape == 5) load_matrices_transposed(b, tile + 512 + lane % 16 * 16);
    int whole[4];
    float real[4] = {1, 1, 1, 1};
    if (shape == 0) mma_i8_m16n8k32(whole, a, b[0], b[1], 1);
    if (shape == 1) mma_i8_m16n8k16(whole, a[0], a[1], b[0], 1);
    if (shape == 2 || shape == 5) mma_f16_m16n8k16(real, a, b[0], b[1]);
    if (shape == 3) mma_tf32_m16n8k8(real, a, b[0], b[1]);
    if (shape == 4) mma_tf32_m16n8k4(real, a[0], a[1], b[0]);
    for (int i = 0; i < 4; i++)
        p.out[(g + i / 2 * 8) * 8 + 2 * t + i % 2] = as_bits(shape < 2 ? (float)whole[i] : real[i]);
}

DEVICE void convert(const Arguments& p) {
    u32 i = blockIdx.x * blockDim.x + threadIdx.x, x = p.in[i], y = p.in[i ^ 1], z = p.in[i ^ 2];
    u32* out = p.out + 8 * i;
    out[0] = as_bits(half_to_float(x));
    out[1] = pack_halves(as_float(x), as_float(y));
    out[2] = permute_bytes(x, y, z);
    out[3] = dot4(x, y, 7);
    out[4] = mask_and_flip(x, y, z);
    out[5] = shuffle_xor(x, 5);
    out[6] = count_in_block(x & 1);
    out[7] = round_to_tf32(as_float(x));
}

DEVICE void reverse(const Arguments& p, bool barrier) {
    u32* words = (u32*)shared_memory();
    words[threadIdx.x] = p.in[threadIdx.x];
    if (barrier) sync_block();
    p.out[threadIdx.x] = words[blockDim.x - 1 - threadIdx.x];
}

DEVICE void copy_two_groups(const Arguments& p) {
    u32* words = (u32*)shared_memory();
    words[4] = 0;
    for (int group = 0; group < 2; group++) {
        copy_async_16(words + 4 * group, p.in + 4 * group);
        commit_copies();
    }
    wait_for_copies<1>();
    p.out[0] = words[0];
    p.out[1] = words[4];
    wait_for_copies<0>();
    p.out[2] = words[4];
}

KERNEL(256, 1) probe(BY_VALUE Arguments p) {
    u32 thread = threadIdx.x, fragments[4], early = p.probe == 10 ? p.in[0] : 0;
    if (p.probe != 20) await_previous_kernel();
    switch (p.probe) {
    case 0: case 1: case 2: case 3: case 4: case 5: return multiply(p, p.probe);
    case 6: return convert(p);
    case 7: return reverse(p, true);
    case 8: return reverse(p, false);
    case 9: return copy_two_groups(p);
    case 10: p.out[0] = early; p.out[1] = p.in[0]; return;
    case 21: if (thread < 32) sync_block(); return;
    case 22:
        if (thread % 2) sync_warp();
        else sync_warp();
        return;
    case 23: *(Quad*)p.out = *(const Quad*)(p.in + 1); return;
    case 24: return copy_async_16(shared_memory() + 8, p.in);
    case 25: return copy_async_16(shared_memory(), p.in + 1);
    case 26: return load_matrices(fragments, shared_memory() + 64 * thread);
    case 27: shared_memory()[1024 + thread] = 0; return;
    case 28: p.out[1 << 16] = 0; return;
    case 29: p.out[0] = 1u << (thread + 1); return;
    }
}
