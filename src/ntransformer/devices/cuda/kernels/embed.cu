// dst[token] = the token's row of the embedding table, as F32.
// Layout: the rows as the file stores them, one after another, from a 16-byte boundary.
// Split:  a thread per 8 values.   Limit: launch latency.
#if IS_FLOAT
#include "float_formats.cuh"
#else
#include "formats.cuh"
#endif

struct Embed {
    const u8* rows;
    float* dst;
    int eighths;
    float scale;
};

KERNEL(256, 1) embed(BY_VALUE Embed op) {
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    float v[8];
#if IS_FLOAT
    await_previous_kernel();
    allow_next_kernel();
    if (at >= op.eighths) return;
    TYPE::load(v, op.rows + (u64)at * 8 * TYPE::BYTES);
#else
    const Table table = fill_table<TYPE, 256>(shared_memory());
    sync_block();
    await_previous_kernel();
    allow_next_kernel();
    if (at >= op.eighths) return;
    const TYPE::Block block{op.rows, at / 4 / TYPE::UNITS * TYPE::BYTES};
    const int unit = at / 4 % TYPE::UNITS;
    const Scales s = TYPE::scales(block, unit);
    const float scale = at & 2 ? s.scale[1] : s.scale[0], offset = at & 2 ? s.offset[1] : s.offset[0];
#pragma unroll
    for (int i = 0; i < 8; i++)
        v[i] = fmaf((i8)(TYPE::word(block, unit, at % 4 * 2 + i / 4, table) >> i % 4 * 8), scale, offset);
#endif
#pragma unroll
    for (int i = 0; i < 8; i++) v[i] *= op.scale;
    Float4* dst = (Float4*)op.dst + 2 * (u64)at;
    dst[0] = {v[0], v[1], v[2], v[3]};
    dst[1] = {v[4], v[5], v[6], v[7]};
}
