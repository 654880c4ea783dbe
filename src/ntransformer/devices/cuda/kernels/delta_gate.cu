// Norms and gates `dst` in place, after a delta_rule whose blocks each had only part of a head.
// Limit: VRAM bandwidth.
#include "delta.cuh"

KERNEL(THREADS, 4) delta_gate(BY_VALUE DeltaRule op) {
    await_previous_kernel();
    allow_next_kernel();
    const int item = blockIdx.x * DELTA_TOKENS + threadIdx.x / QUADS, last = op.rows * op.heads - 1;
    const int token = least(item, last) / op.heads, head = least(item, last) % op.heads;
    Float4* output = output_of(op, token, head);
    const Float4 out = normed_and_gated(op, item <= last ? *output : Float4{}, gate_of(op, token, head));
    if (item <= last) *output = out;
}
