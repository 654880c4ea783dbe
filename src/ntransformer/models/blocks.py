"""The parts that families share. Each ends a group, the unit that the planner places."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ntransformer.formats.tensor import Tensor
from ntransformer.models.delta_net import gated_delta_net
from ntransformer.models.experts import mixture
from ntransformer.models.indexer import chosen_tokens
from ntransformer.models.rope import original_context, read_rope
from ntransformer.models.scope import Scope
from ntransformer.program.ops import Activation, Rope
from ntransformer.program.states import KvState
from ntransformer.program.tracer import Node


class Block(Scope):
    """One layer."""

    def __init__(self, net: "Net", layer: int) -> None:
        super().__init__(net.tracer, net.settings, net.spec, layer)
        self.layer = layer

    def attention(
        self,
        x: Node,
        rope: Rope | None,
        *,
        halves: bool = False,
        normed: bool = False,
        gated: bool = False,
        sinks: bool = False,
        scale: float | None = None,
        full_every: int = 0,
    ) -> Node:
        """Biases, a window, an indexer and a matrix of gates are used where the file has them.

        halves: RoPE pairs a value with the one half the rotated width away, not with its neighbour.
        normed: each query and key has an RMSNorm.
        gated: each query comes with a gate for its head's output.
        full_every: the file must give a window, and every such layer goes without it.
        """
        tracer, heads, size = self.tracer, self.spec.heads, self.spec.head_size
        kv = KvState(self.spec.kv_heads, size, self.window(full_every))
        self.check_heads(kv)
        queries, keys = heads * size * (2 if gated else 1), kv.heads * size
        if self.has("attn_qkv"):
            projected = self.project(x, attn_qkv=queries + 2 * keys)
        else:
            projected = self.project(x, attn_q=queries, attn_k=keys, attn_v=keys)
        query_norm, key_norm = (self.rms(f"attn_{n}_norm", size) if normed else None for n in "qk")
        rope = rope or Rope(size, 1.0, scale=0.0)
        moved = rope.dims if halves else 0
        qkv = tracer.qk_norm(projected, heads, kv, moved, (query_norm, key_norm), gated)
        scores = self.vector("attn_sinks.weight", heads) if sinks else None
        chosen = chosen_tokens(self, x, rope)
        temperature = self._temperature()
        is_plain = not (kv.window or temperature[0])
        self.settings.require(is_plain or not chosen, "an indexer with a window or a temperature")
        mixed = tracer.attend(
            qkv, heads, kv, rope, scale or size**-0.5, scores, temperature, chosen
        )
        if gated:
            mixed = tracer.gate(mixed, projected, size)
        elif self.has("attn_gate"):
            mixed = tracer.gate(mixed, self.project(x, attn_gate=mixed.width), size)
        return self.end("attention", self.project(mixed, attn_output=x.width))

    def delta_net(self, x: Node, *, sigmoid_gate: bool = False) -> Node:
        return self.end("attention", gated_delta_net(self, x, sigmoid_gate))

    def ffn(
        self,
        x: Node,
        *,
        sigmoid: bool = False,
        normalized: bool = True,
        activation: Activation = Activation.SILU,
    ) -> Node:
        """A mixture of experts in the layers where the file has one, else a gated FFN.

        `sigmoid` and `normalized` are `Route`'s, for a file that does not say.
        """
        first = self.settings.count("leading_dense_block_count", 0)
        if self.settings.has("expert_count") and self.layer >= first:
            return self.end("experts", mixture(self, x, sigmoid, normalized, activation))
        return self.end("ffn", self.gated_ffn(x, activation))

    def check_heads(self, kv: KvState, heads: int | None = None) -> None:
        heads, size, require = heads or self.spec.heads, kv.head_size, self.settings.require
        require(heads % kv.heads == 0, f"{heads} heads over {kv.heads} KV heads")
        fits = size % 16 == 0 and size <= 256 and kv.latent % 16 == 0
        fits |= (size, kv.value_size) in ((512, 512), (576, 512))
        require(fits, f"a head size of {size}, not a multiple of 16 up to 256, or 512")

    def slides(self, full_every: int) -> bool:
        return self.settings.holds_for(self.layer, "attention.sliding_window_pattern", full_every)

    def _temperature(self) -> tuple[float, int]:
        """Past its original context, Ministral 3 makes each query sharper by its position."""
        if not (growth := self.settings.number("attention.temperature_scale", 0.0)):
            return 0.0, 1
        return growth, min(original_context(self.settings), 1 << 30)

    def window(self, full_every: int) -> int | None:
        window = self.settings.count("attention.sliding_window", None if full_every else 0)
        return window if 0 < window < self.spec.context and self.slides(full_every) else None

    def end(self, kind: str, out: Node) -> Node:
        self.tracer.end_group(kind, self.layer)
        return out


class Net(Scope):
    """The model around its layers."""

    def embed(self) -> Node:
        return self.tracer.embed(self.table())

    def rope(self, whole_pairs: bool = True) -> Rope:
        rope = read_rope(self.settings, self.spec.head_size, whole_pairs)
        if self.has("rope_freqs"):
            return replace(rope, factors=self.vector("rope_freqs.weight", rope.dims // 2))
        return rope

    def blocks(self) -> Iterator[Block]:
        return (Block(self, layer) for layer in range(self.spec.layers))

    def ignore_prediction_layers(self) -> None:
        """NextN, or MTP: layers after the last, which guess at the tokens beyond the next one."""
        for layer in range(self.spec.layers, self.settings.count("block_count")):
            self.tracer.ignore(Block(self, layer).prefix)

    def head(self, x: Node) -> Node:
        """With no `output` tensor, the embedding table is the head."""
        return self._logits(x, self, "output" if self.has("output") else "token_embd")

    def capped(self, logits: Node) -> Node:
        limit = self.settings.number("final_logit_softcapping", 0.0)
        return self.tracer.cap(logits, limit) if limit else logits

    def draft_head(self, layer: Callable[[Block, Node], Node]) -> Node:
        """From a token and the hidden state before it, the logits of the token after it.

        `layer` is the family's own. Each next guess starts from the head's last hidden state.
        """
        block, tracer, width = Block(self, self.spec.layers), self.tracer, self.spec.width
        table = self.table()
        if block.has("nextn.embed_tokens"):
            table = block.matrix("nextn.embed_tokens", table.rows, width)
        token = block.norm(tracer.embed(table), "nextn.enorm")
        hidden, state = tracer.recall(width)
        both = tracer.concatenate(token, block.norm(hidden, "nextn.hnorm"))
        x = layer(block, block.project(both, **{"nextn.eh_proj": width}))
        if block.has("nextn.shared_head_norm"):
            x = block.norm(x, "nextn.shared_head_norm")
        else:
            x = self.norm(x, "output_norm")
        tracer.remember(x, state)
        if block.has("nextn.shared_head_head"):
            return self._logits(x, block, "nextn.shared_head_head")
        return self.head(x)

    def _logits(self, x: Node, scope: Scope, name: str) -> Node:
        matrix = self._unpadded(scope.matrix(name, self._stored_table().rows, x.width))
        bias = scope.bias(name, matrix.rows)
        logits = self.tracer.linear(self.tracer.gather(x), matrix, biases=(bias,))
        self.tracer.end_group("head", None)
        return logits

    def table(self) -> Tensor:
        return self._unpadded(self._stored_table())

    def _stored_table(self) -> Tensor:
        return self.matrix("token_embd", None, self.spec.width)

    def _unpadded(self, matrix: Tensor) -> Tensor:
        """Without the rows past the last token, where the file says that those are only padding."""
        rows = min(matrix.rows, self.settings.count("vocab_size_unpadded", matrix.rows))
        return replace(matrix, shape=(rows, matrix.columns))
