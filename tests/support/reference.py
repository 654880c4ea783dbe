"""Every op, and a whole program, in NumPy's float64. Weights are decoded by `gguf`."""

import gguf
import numpy as np

from ntransformer.program.ops import Angles, Attention, Embed, Linear, Pick


def decode(type, data):
    """Stored rows, as [rows, row bytes], to [rows, columns]."""
    rows = np.ascontiguousarray(data)
    return gguf.quants.dequantize(rows, gguf.GGMLQuantizationType(type.code)).astype(np.float64)


def rms_norm(x, weight, epsilon):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * weight


def silu(x):
    return x * np.exp(-np.logaddexp(0, -x))


def combine(op, products, residual=None):
    """A Linear's result from its products."""
    if op.gated:
        return silu(products[0]) * products[1]
    return np.hstack(products) + (0 if residual is None else residual)


def turns(rope, positions, factors=None):
    """In radians, as [positions, pairs]."""
    frequencies = rope.scale * rope.base ** (-np.arange(0, rope.dims, 2) / rope.dims)
    return np.outer(positions, frequencies if factors is None else frequencies / factors)


def angles(rope, positions, factors=None):
    radians = turns(rope, positions, factors)
    return np.stack([np.cos(radians), np.sin(radians)], axis=-1).reshape(len(radians), -1)


def positions(batch):
    """A token's position is the number of cells that it sees, less its own."""
    return np.concatenate(
        [
            np.arange(span.start, span.end) if span.parents is None else visible(span).sum(1) - 1
            for span in batch.spans
        ]
    )


def visible(span):
    """Whether each new token sees each cell."""
    seen = np.arange(span.end) <= np.arange(span.start, span.end)[:, None]
    if span.parents is not None:
        root = span.end - len(span.parents)
        seen[:, root:] = False
        for row, cell in enumerate(range(span.start, span.end)):
            node = cell - root
            while node >= 0:
                seen[row, root + node] = True
                node = span.parents[node]
    return seen


def rotate(heads, rotation):
    """`heads` is [rows, heads, head size], and `rotation` the result of `angles`."""
    dims = rotation.shape[1]
    cos, sin = rotation[:, None, 0::2], rotation[:, None, 1::2]
    even, odd = heads[..., 0:dims:2], heads[..., 1:dims:2]
    turned = heads.copy()
    turned[..., 0:dims:2] = even * cos - odd * sin
    turned[..., 1:dims:2] = even * sin + odd * cos
    return turned


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attend(queries, keys, values, seen, scale):
    """One KV head of one sequence."""
    return softmax(np.where(seen, queries @ keys.T * scale, -np.inf)) @ values


class KvCache:
    """One layer's keys and values by slot, unrounded."""

    def __init__(self):
        self._cells = {}

    def store(self, op, batch, qkv, rotation):
        """Returns the rotated queries."""
        heads = qkv.reshape(len(qkv), -1, op.kv.head_size)
        queries, keys, values = np.split(heads, [op.heads, op.heads + op.kv.heads], axis=1)
        slots = [span.slot(cell) for span in batch.spans for cell in range(span.start, span.end)]
        self._cells.update(zip(slots, np.stack([rotate(keys, rotation), values], 1), strict=True))
        return rotate(queries, rotation)

    def move(self, moves):
        for source, target in moves:
            self._cells[target] = self._cells[source]

    def each_head(self, op, batch, queries, function=attend):
        """Applies `function` as Attention applies `attend`."""
        out, first, group = np.empty_like(queries), 0, op.heads // op.kv.heads
        for span in batch.spans:
            rows, seen = slice(first, first + len(span.tokens)), visible(span).repeat(group, axis=0)
            cells = np.array([self._cells[span.slot(cell)] for cell in range(span.end)])
            for head, (keys, values) in enumerate(cells.transpose(2, 1, 0, 3).copy()):
                readers = (rows, slice(head * group, (head + 1) * group))
                stacked = queries[readers].reshape(len(seen), -1)
                mixed = function(stacked, keys, values, seen, op.scale)
                out[readers] = mixed.reshape(-1, group, op.kv.head_size)
            first = rows.stop
        return out.reshape(len(out), -1)


def gumbel_noise(keys, tokens):
    """`keys` and `tokens` broadcast against each other."""
    with np.errstate(over="ignore"):
        h = np.uint64(keys) + (np.uint64(tokens) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        h = (h ^ h >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        h = (h ^ h >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    h ^= h >> np.uint64(31)
    return -np.log(-np.log(((h >> np.uint64(41)) + 0.5) / 2**23))


def choose(logits, draw):
    """The token that `Draw`'s docstring describes."""
    logits, penalized = logits.astype(np.float64), list(draw.penalized)
    old = logits[penalized]
    logits[penalized] = np.where(old > 0, old / draw.penalty, old * draw.penalty)
    if draw.temperature == 0:
        return int(logits.argmax())
    z = (logits - logits.max()) / draw.temperature
    ranked = np.sort(z)[::-1]
    if 0 < draw.top_k < len(z):
        ranked = ranked[ranked >= ranked[draw.top_k - 1]]
    if draw.top_p < 1:
        mass = np.cumsum(np.exp(ranked))
        ranked = ranked[: np.searchsorted(mass, draw.top_p * mass[-1]) + 1]
    kept = np.flatnonzero((z >= ranked[-1]) & (np.exp(z) >= draw.min_p))
    return int(kept[(z[kept] + gumbel_noise(draw.key, kept)).argmax()])


class Model:
    """Runs a program. `stored` gives each tensor's bytes by name."""

    def __init__(self, program, stored):
        self._program = program
        self._stored = stored
        self._caches = [KvCache() for _ in program.states]

    def step(self, batch):
        """Returns the logits of the batch's outputs."""
        values = {}
        for op in self._program.ops:
            values[op.dst] = self._run(op, batch, values)
        return values[self._program.logits]

    def move_cells(self, moves):
        for cache in self._caches:
            cache.move(moves)

    def _weight(self, tensor):
        data = np.frombuffer(self._stored[tensor.name], np.uint8).reshape(tensor.rows, -1)
        return decode(tensor.type, data).reshape(tensor.shape)

    def _run(self, op, batch, values):
        match op:
            case Embed():
                return self._weight(op.table)[[t for span in batch.spans for t in span.tokens]]
            case Angles():
                factors = op.rope.factors and self._weight(op.rope.factors)
                return angles(op.rope, positions(batch), factors)
            case Linear():
                x = values[op.src]
                if op.norm:
                    x = rms_norm(x, self._weight(op.norm.weight), op.norm.epsilon)
                products = [x @ self._weight(weight).T for weight in op.weights]
                return combine(op, products, values.get(op.residual))
            case Attention():
                cache = self._caches[op.state]
                queries = cache.store(op, batch, values[op.qkv], values[op.angles])
                return cache.each_head(op, batch, queries)
            case Pick():
                return values[op.src][list(batch.outputs)]
