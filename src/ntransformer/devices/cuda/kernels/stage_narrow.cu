// Quantizes the input of a narrow matmul.
// Layout: see staged_narrow.cuh.
// Split:  a block per step of a token, a warp per slice. The norm's division is left to the matmul,
//         so that no warp waits for another.   Limit: latency.
#include "staged_narrow.cuh"

KERNEL_WITH_REGISTERS(STAGE_NARROW_THREADS, STAGE_NARROW_REGISTERS) stage_narrow(BY_VALUE Linear op) {
    // At once, so that the matmul's weights are on their way while this kernel waits and works.
    allow_next_kernel();
    const int step = blockIdx.x, token = blockIdx.y, lane = threadIdx.x % 32;
    const int column = step * NARROW_STEP_COLUMNS + 8 * threadIdx.x;
    float v[8] = {}, norm[8] = {}, squares = 0;
    if (op.norm && column < op.columns) load_8(norm, op.norm + column);
    await_previous_kernel();
    if (column < op.columns && token < op.tokens) load_8(v, op.src + token * op.columns + column);
    if (op.norm) weigh_8(v, norm, squares);
    squares = sum_lanes(squares);
    const Quantized q = quantize_8<true>(v);

    StagedSlice& slice = ((StagedSlice*)op.staged)[4 * (step * op.padded_tokens + token) + threadIdx.x / 32];
    ((Word2*)slice.quants)[lane] = q.bytes;
    if (lane % 4 == 0) ((Float2*)slice.scale_and_sum)[lane / 4] = {q.scale, q.sum};
    if (lane < 4) slice.squares[lane] = squares;
}
