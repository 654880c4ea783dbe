// Rotates the new keys and stores them, with the values, ahead of attention over many tokens.
// Split:  a block per tile and KV head.   Limit: VRAM bandwidth.
#include "attention.cuh"

KERNEL(256, 1) store_kv(BY_VALUE Attention op) {
    await_previous_kernel();
    allow_next_kernel();
    const Tile tile = op.tiles[blockIdx.x];
    store_tokens(op, tile, blockIdx.y, tile.start, tile.start + tile.tokens);
}
