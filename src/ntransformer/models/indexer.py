"""An indexer: it chooses for each token the blocks of earlier ones that attention is to read."""

from ntransformer.models.scope import Scope
from ntransformer.program.ops import Rope
from ntransformer.program.states import KvState
from ntransformer.program.tracer import Node

MAX_HEADS, MAX_BLOCK, MAX_CHOSEN_BLOCKS = 8, 16, 2048


def chosen_tokens(scope: Scope, x: Node, rope: Rope) -> Node | None:
    """None for a layer that attends to all."""
    settings, tracer = scope.settings, scope.tracer
    if not scope.has("indexer.q_proj"):
        return None
    # All such layers share one, and the list may end before a head from a side file.
    block = max(settings.counts("attention.compress_ratios"))
    heads, size, budget = (
        settings.count(f"attention.indexer.{key}") for key in ("head_count", "key_length", "top_k")
    )
    settings.require(heads <= MAX_HEADS, f"an indexer of {heads} heads (the limit is {MAX_HEADS})")
    settings.require(
        size in range(16, 257, 16) and size >= rope.dims, f"an indexer with heads {size} wide"
    )
    settings.require(
        1 < block <= MAX_BLOCK and budget % block == 0 and budget <= block * MAX_CHOSEN_BLOCKS,
        f"an indexer that chooses {budget} tokens in blocks of {block}",
    )
    block = min(max(block, 2), MAX_BLOCK)
    both = scope.project(x, **{"indexer.q_proj": heads * size, "indexer.k_proj": size})
    kv = KvState(1, size, latent=size)  # It has keys alone.
    norms = (scope.rms(f"indexer.{n}_norm", size) for n in "qk")
    pooled = tracer.pool_key(both, size, block)
    qkv = tracer.qk_norm(pooled, heads, kv, rope.dims, (next(norms), next(norms)), gated=False)
    return tracer.index(qkv, heads, kv, rope, block, budget)
