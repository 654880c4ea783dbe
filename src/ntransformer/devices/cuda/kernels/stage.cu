// Norms and quantizes the input of a many-row matmul.
// Layout: see staged.cuh. Columns past the last are zero; tokens past the last are left alone.
// Split:  a block per token or choice, four lanes per unit.   Limit: VRAM bandwidth.
#include "staged.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 4) stage(BY_VALUE Linear op) {
    await_previous_kernel();
    allow_next_kernel();
    const int token = op.sorted ? Sorted(op).place_of[blockIdx.x] : blockIdx.x, eighths = op.columns / 8;
    if (token < 0) return;
    const float* src = op.src + (u64)(op.sorted ? blockIdx.x / op.choices_per_row : blockIdx.x) * op.columns;

    float squares = 0;
    if (op.norm) {
        float* by_warp = (float*)shared_memory();
#pragma unroll 4
        for (int at = threadIdx.x; at < 2 * eighths; at += THREADS) {
            const Float4 v = ((const Float4*)src)[at];
            squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
        }
        squares = sum_lanes(squares);
        if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = squares;
        sync_block();
        squares = sum_lanes<THREADS / 32>(by_warp[threadIdx.x % (THREADS / 32)]);
    }
    const float factor = norm_factor(op, squares);

    const int padded = round_up(eighths, STEP_COLUMNS / 8);
    for (int at = threadIdx.x; (at & ~31) < padded; at += THREADS) {
        float v[8] = {};
        if (at < eighths) load_8(v, src + 8 * at);
        if (at < eighths && op.norm) {
            float norm[8];
            load_8(norm, op.norm + 8 * at);
            weigh_8(v, norm, squares);
        }
        const Quantized q = quantize_8<true>(v);
        if (at >= padded) continue;
        u8* step = staged_step(op, at / 16);
        const int unit = at / 4 % 4;
        ((Word2*)(step + quant_offset(token, at / 2 % 8)))[at % 2] = q.bytes;
        if (at % 4) continue;
        const auto plane = [&](int start) { return (u32*)(step + start * op.padded_tokens); };
        plane(SCALE_PLANE)[scale_index(token, unit)] = as_bits(q.scale * factor);
        plane(SUM_PLANE)[sum_index(token, unit)] = round_to_tf32(q.sum * factor);
        plane(HALF_SUM_PLANE)[sum_index(token, unit)] = round_to_tf32(q.half_sum * factor);
    }
}
