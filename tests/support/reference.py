"""Every op, and a whole program, in NumPy's float64. Weights are decoded by `gguf`."""

import copy
from collections import defaultdict
from itertools import zip_longest

import gguf
import numpy as np

from ntransformer.formats.quant import Q1_0, Q2_0
from ntransformer.program import ops
from ntransformer.program.ngrams import NgramTable


def decode(type, data):
    """Stored rows, as [rows, row bytes], to [rows, columns]."""
    rows = np.ascontiguousarray(data)
    if type in (Q1_0, Q2_0):  # `gguf` decodes neither.
        blocks = rows.reshape(-1, type.block_bytes)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float64)
        codes = 2 * bits if type == Q1_0 else bits[:, ::2] + 2 * bits[:, 1::2]
        scales = blocks[:, :2].copy().view(np.float16)
        return ((codes - 1) * scales).reshape(*rows.shape[:-1], -1)
    return gguf.quants.dequantize(rows, gguf.GGMLQuantizationType(type.code)).astype(np.float64)


def rms_norm(x, weight, epsilon):
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * weight


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def silu(x):
    return x * sigmoid(x)


def activate(activation, gate, up):
    match activation:
        case ops.Activation.SILU:
            return silu(gate) * up
        case ops.Activation.GELU:
            return gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2 * up
        case ops.Activation.CLAMPED:
            gate = np.minimum(gate, 7)
            return gate * sigmoid(1.702 * gate) * (np.clip(up, -7, 7) + 1)
        case ops.Activation.CAPPED:
            return 4 * np.tanh(gate / 4) * sigmoid(gate) * 25 * np.tanh(up / 25)


def combine(op, products, residual=None):
    """A Linear's result from its products, biases included."""
    if op.activation:
        return activate(op.activation, *products)
    return np.hstack(products) * op.scale + (0 if residual is None else residual)


def turns(rope, positions, factors=None):
    """In radians, as [positions, pairs]."""
    scale = rope.scale
    if rope.ramp:
        scale = np.interp(np.arange(rope.dims // 2), rope.ramp, (1, rope.scale))
    frequencies = scale * rope.base ** (-np.arange(0, rope.dims, 2) / rope.dims)
    return np.outer(
        np.add(positions, rope.shift), frequencies if factors is None else frequencies / factors
    )


def angles(rope, positions, factors=None):
    radians = turns(rope, positions, factors)
    pairs = rope.magnitude * np.stack([np.cos(radians), np.sin(radians)], axis=-1)
    return pairs.reshape(len(radians), -1)


def positions(batch):
    """A token's position is the number of tokens that it sees, less its own."""
    return np.concatenate(
        [
            np.arange(span.start, span.end) if span.parents is None else visible(span).sum(1) - 1
            for span in batch.spans
        ]
    )


def visible(span, window=None):
    """Whether each new token sees each token."""
    seen = np.arange(span.end) <= np.arange(span.start, span.end)[:, None]
    if span.parents is not None:
        root = span.end - len(span.parents)
        seen[:, root:] = False
        for row, index in enumerate(range(span.start, span.end)):
            node = index - root
            while node >= 0:
                seen[row, root + node] = True
                node = span.parents[node]
    if window:
        seen &= seen[:, ::-1].cumsum(1)[:, ::-1] <= window
    return seen


def head_linear(x, weight):
    multiplied, passed = np.split(x.reshape(len(x), len(weight), -1), [weight.shape[2]], axis=2)
    products = np.einsum("thc,hrc->thr", multiplied, weight)
    return np.concatenate([passed, products], axis=2).reshape(len(x), -1)


def qk_norm(op, src, query_norm=None, key_norm=None):
    """The norms are the op's weights."""
    heads = src.reshape(len(src), -1, op.kv.head_size)
    step = 2 if op.gated else 1
    queries, rest = heads[:, : step * op.heads : step], heads[:, step * op.heads :]
    keys, values = rest[:, : op.kv.heads], rest[:, -op.kv.heads :]
    if op.value_epsilon:
        values = rms_norm(values, 1, op.value_epsilon)
    if op.query_norm:
        queries = rms_norm(queries, query_norm, op.query_norm.epsilon)
    if op.key_norm:
        keys = rms_norm(keys, key_norm, op.key_norm.epsilon)
    order = np.arange(op.kv.head_size)
    order[: op.halves] = np.arange(op.halves).reshape(2, -1).T.ravel() if op.halves else []
    return np.hstack([queries[..., order], keys[..., order], values]).reshape(len(src), -1)


def gate(op, src, gates):
    if gates.shape == src.shape:
        return src * sigmoid(gates)
    paired = gates[:, : 2 * src.shape[1]].reshape(len(src), -1, 2, op.head_size)
    return src * sigmoid(paired[:, :, 1].reshape(src.shape))


def convolve(x, weight, earlier=None, dilation=1, then=silu):
    """One sequence. Returns the result and what `earlier` is for the tokens that follow."""
    taps = weight.shape[1]
    zeros = np.zeros(((taps - 1) * dilation, x.shape[1]))
    padded = np.vstack([zeros if earlier is None else earlier, x])
    sums = sum(padded[tap * dilation :][: len(x)] * weight[:, tap] for tap in range(taps))
    return then(sums), padded[len(x) :]


def convolution(op, x, weight, earlier=None):
    """One sequence of any `Convolve`, without its residual."""
    x, own = np.hsplit(x, [op.dst.width])
    if not op.gain:
        return convolve(x, weight, earlier, op.dilation)
    sums, state = convolve(x, weight, earlier, op.dilation, then=np.asarray)
    taps = weight.shape[1]
    for age in range(taps * bool(op.heads)):
        only = np.tile(np.eye(taps)[-1 - age], (len(weight), 1))
        older = convolve(x, only, earlier, op.dilation, then=np.asarray)[0]
        sums = sums + older * own[:, age : op.heads * taps : taps].repeat(
            len(weight) // op.heads, 1
        )
    return (sums + x) * op.gain, state


def mix_blocks(op, src, blocks, queries):
    states = rms_norm(src, 1, op.epsilon)[:, None]
    if blocks is not None:
        states = np.hstack([by_stream(blocks, op.src.width), states])
    shares = softmax(states @ queries.reshape(-1, op.src.width)[op.row] / np.sqrt(op.src.width))
    return (shares[..., None] * states).sum(1)


def blend(src, gates):
    (x, message), (gain, forget) = np.hsplit(src, 2), np.hsplit(np.tanh(gates), 2)
    return x * (1 - forget) + message * gain


def clipped(x, limit):
    return x * np.minimum(1, limit / (np.linalg.norm(x, axis=-1, keepdims=True) + 1e-6))


def as_queries(op, x, gains, positions):
    growth = 1 + op.growth * np.log(np.maximum(1, (np.array(positions) + 1) / op.period))
    return clipped(by_stream(x, gains.shape[1]) * gains, op.limit) * growth[:, None, None]


def clip_heads(op, queries, keys, values, gains, positions):
    keys, values = (by_stream(x, gains.shape[1]) for x in (keys, values))
    queries = as_queries(op, queries[:, : gains.size], gains, positions)
    parts = queries, clipped(keys, op.limit), rms_norm(values, 1, op.epsilon)
    return np.hstack(parts).reshape(len(keys), -1)


def distance_bias(op, src, gains, table, positions):
    vectors, sinks = np.hsplit(src[:, -gains.size - len(gains) :], [gains.size])
    biases = as_queries(op, vectors, gains, positions) @ table[::-1].T
    return np.dstack([biases, sinks]).reshape(len(src), -1)


def pool_key(op, x, earlier=None):
    size = op.head_size
    even = np.full((size, op.block), 1 / op.block)
    mean, state = convolve(x[:, -size:], even, earlier, then=np.asarray)
    return np.hstack([x[:, :-size], mean]), state


def by_stream(x, width):
    return x.reshape(len(x), x.shape[1] // width, width)


def mix_streams(op, src, gates):
    return by_stream(src * sigmoid(gates), op.dst.width).mean(1)


def add_to_streams(op, src, branch, gates):
    measures = 2 * sigmoid(gates[:, -op.src.width // op.branch.width :])
    return src + (measures[..., None] * branch[:, None]).reshape(src.shape)


def gate_by_key(op, src, keys, queries):
    match = by_stream(keys * queries, op.src.width).sum(2, keepdims=True) / np.sqrt(op.src.width)
    return (src[:, None] * sigmoid(np.sign(match) * np.sqrt(np.abs(match)))).reshape(keys.shape)


def table_rows(table, stored, spans):
    """Each new token's, as they are stored. `stored` has the table's bytes."""
    if not isinstance(table, NgramTable):
        tokens = [token for span in spans for token in span.tokens]
        return np.frombuffer(stored, np.uint8).reshape(-1, table.row_bytes)[tokens]
    rows = table.rows_for(spans)
    return (
        np.frombuffer(stored, np.uint8).reshape(table.stored.rows, -1)[rows].reshape(len(rows), -1)
    )


def delta_rule(op, qkv, gates, decay, decay_bias, norm, state=None):
    """One sequence. Returns the result and the state."""
    size, heads, read = op.head_size, op.heads, np.arange(op.heads) % op.key_heads
    read = np.sort(read) if op.grouped else read
    parts = np.split(qkv.reshape(len(qkv), -1, size), [op.key_heads, 2 * op.key_heads], axis=1)
    queries, keys = (
        (x / np.sqrt((x * x).sum(-1, keepdims=True) + op.norm.epsilon))[:, read] for x in parts[:2]
    )
    z, b, a = np.split(gates[:, -heads * (size + 2) :], [heads * size, heads * (size + 1)], axis=1)
    if op.grouped:
        both = np.hstack([b, a]).reshape(len(b), op.key_heads, 2, -1)
        b, a = (both[:, :, each].reshape(b.shape) for each in range(2))
    kept, rate = np.exp(decay * np.logaddexp(0, a + decay_bias)), sigmoid(b)
    state = np.zeros((heads, size, size)) if state is None else state
    out = np.empty_like(parts[2])
    for token, (query, key, value) in enumerate(zip(queries, keys, parts[2], strict=True)):
        state = state * kept[token, :, None, None]
        change = rate[token, :, None] * (value - np.einsum("hk,hkv->hv", key, state))
        state = state + key[:, :, None] * change[:, None, :]
        out[token] = np.einsum("hk,hkv->hv", query, state) / np.sqrt(size)
    opening = sigmoid(z) if op.sigmoid_gate else silu(z)
    return rms_norm(out, norm, op.norm.epsilon).reshape(z.shape) * opening, state


def recall(x, earlier=None):
    """One sequence, as `convolve`. Its state is also what `Remember` keeps."""
    return np.vstack([np.zeros(x.shape[1]) if earlier is None else earlier, x[:-1]]), x[-1:]


def route(op, logits, bias=None, imposed=None):
    scores = sigmoid(logits) if op.sigmoid else softmax(logits)
    keys = (scores + (0 if bias is None else bias)).reshape(len(scores), op.groups, -1)
    places = np.argsort(-np.sort(keys)[..., -2:].sum(2), axis=1, kind="stable").argsort(1)
    keys = np.where(places[..., None] < op.groups_used, keys, -np.inf).reshape(scores.shape)
    ranked = np.argsort(-keys, axis=1, kind="stable")
    chosen = ranked[:, : op.used] if imposed is None else imposed
    weights = np.take_along_axis(scores, chosen, axis=1)
    if op.normalized:
        weights = weights / weights.sum(1, keepdims=True)
    return np.hstack([chosen, weights * op.scale])


def experts(op, x, choices, weight):
    """`x` is normed already, and `weight` decodes a tensor."""
    out = np.empty((len(x), op.used, x.shape[1]))
    wholes = {stack: weight(stack.tensor) for stack in op.stacks}

    def multiply(stack, expert, rows):
        matrix = wholes[stack][expert, stack.first_row : stack.first_row + stack.rows]
        factor = weight(stack.multiplier)[expert] if stack.multiplier else 1
        return rows @ matrix.T * factor + (weight(stack.bias)[expert] if stack.bias else 0)

    for expert in np.unique(choices[:, : op.used]).astype(int):
        where = np.nonzero(choices[:, : op.used] == expert)
        products = (multiply(stack, expert, x[where[0]]) for stack in (op.gate, op.up))
        hidden = activate(op.activation, *products)
        out[where] = multiply(op.down, expert, hidden)
    return out.reshape(len(x), -1)


def combine_experts(op, results, choices, shared=None, shared_gate=None, residual=None):
    weights = choices[:, choices.shape[1] // 2 :, None]
    total = (results.reshape(*weights.shape[:2], -1) * weights).sum(1)
    if shared is not None:
        total = total + shared * (1 if shared_gate is None else sigmoid(shared_gate))
    return total * op.scale + (0 if residual is None else residual)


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


def attention_weights(queries, keys, seen, scale, sinks=-np.inf):
    """In place of a sink, each query may have a head's part of `Attention.bias`."""
    scores = queries @ keys.T * scale
    if np.ndim(sinks) == 2:
        biases, sinks = sinks[:, -2::-1], sinks[:, -1]
        distances = seen[:, ::-1].cumsum(1)[:, ::-1] - 1
        reached = np.take_along_axis(biases, distances.clip(0, biases.shape[1] - 1), 1)
        scores = scores + np.where(distances < biases.shape[1], reached, 0)
    scores = np.where(seen, scores, -np.inf)
    return softmax(np.column_stack([scores, np.broadcast_to(sinks, len(scores))]))[:, :-1]


def attend(queries, keys, values, seen, scale, sinks=-np.inf):
    """One KV head of one sequence."""
    return attention_weights(queries, keys, seen, scale, sinks) @ values


class KvCache:
    """One layer's keys and values by slot, unrounded."""

    def __init__(self):
        self._slots = {}

    def store(self, op, batch, qkv, rotation):
        """Returns the queries, rotated and scaled by their positions."""
        heads = qkv.reshape(len(qkv), -1, op.kv.head_size)
        queries, keys, values = np.split(heads, [op.heads, op.heads + op.kv.heads], axis=1)
        slots = [span.slot(index) for span in batch.spans for index in range(span.start, span.end)]
        if keys.size:
            keys = rotate(keys, rotation)
            both = np.stack([keys, keys if op.kv.latent else values], 1)
            self._slots.update(zip(slots, both, strict=True))
        steps = np.array(positions(batch)) // getattr(op, "period", 1)
        sharper = 1 + getattr(op, "growth", 0) * np.log1p(steps)
        return rotate(queries, rotation) * sharper[:, None, None]

    def move(self, moves):
        for source, target in moves:
            self._slots[target] = self._slots[source]

    def block_scores(self, op, batch, qkv, rotation):
        """For each row, the indices of the tokens that it sees, and the scores of its blocks."""
        queries = iter(rotate(by_stream(qkv, op.kv.head_size)[:, : op.heads], rotation))
        for span in batch.spans:
            keys = np.array([self._slots[span.slot(index)][0, 0] for index in range(span.end)])
            for seen in map(np.flatnonzero, visible(span)):
                products = keys[seen[op.block - 1 :: op.block]] @ next(queries).T
                yield seen, np.maximum(products, 0).sum(1)

    def index(self, op, batch, qkv, rotation):
        out = np.zeros((len(qkv), op.dst.width))
        for row, (seen, scores) in zip(
            out, self.block_scores(op, batch, qkv, rotation), strict=True
        ):
            blocks = [*np.argsort(-scores, kind="stable")[: op.kept], len(scores)]
            chosen = seen[np.isin(np.arange(len(seen)) // op.block, blocks)]
            row[: 1 + len(chosen)] = len(chosen), *chosen
        return out

    def each_head(self, op, batch, queries, function=attend, sinks=None, chosen=None, bias=None):
        """Applies `function` as Attention applies `attend`."""
        out, first, group = np.empty_like(queries), 0, op.heads // op.kv.heads
        for span in batch.spans:
            rows = slice(first, first + len(span.tokens))
            seen = visible(span, op.kv.window)
            if chosen is not None:
                seen = np.array(
                    [np.isin(range(span.end), c[1 : 1 + int(c[0])]) for c in chosen[rows]]
                )
            seen = seen.repeat(group, axis=0)
            held = np.array([self._slots[span.slot(index)] for index in range(span.end)])
            for head, (keys, values) in enumerate(held.transpose(2, 1, 0, 3).copy()):
                readers = (rows, slice(head * group, (head + 1) * group))
                stacked = queries[readers].reshape(len(seen), -1)
                own = -np.inf if sinks is None else np.tile(sinks[readers[1]], len(span.tokens))
                if bias is not None:
                    own = by_stream(bias, op.extent + 1)[readers].reshape(len(seen), -1)
                mixed = function(stacked, keys, values, seen, op.scale, own)
                out[readers] = mixed.reshape(-1, group, op.kv.head_size)
            first = rows.stop
        return out[..., -op.kv.value_size :].reshape(len(out), -1)


class RecurrentStates:
    """Keeps a whole state for each node of a tree, so it shares no method with a device's journal.

    A slot, or a row of the journal, maps each state's number to its value. A missing one is zero.
    """

    def __init__(self):
        self.slots, self._journal = defaultdict(dict), defaultdict(dict)

    def run(self, number, batch, step):
        """`step` takes some rows and a state, and gives their result and the next state."""
        results, first = [], 0
        for span in batch.spans:
            run_span = self._chain if span.parents is None else self._tree
            results += run_span(number, span, first, step)
            first += len(span.tokens)
        return np.vstack(results)

    def recall(self, number, batch, x):
        """Changes nothing. `x` is NaN where the op has no source."""
        trial = copy.deepcopy(self)
        return trial.run(number, batch, lambda rows, state: recall(x[rows], state))

    def remember(self, number, batch, x):
        return self.run(number, batch, lambda rows, _: (x[rows, :0], x[rows][-1:]))

    def replay(self, paths):
        for slot, rows in paths:
            if rows:
                self.slots[slot] |= self._journal[rows[-1]]

    def copy(self, target, source):
        self.slots[target] = {} if source is None else dict(self.slots[source])

    def _chain(self, number, span, first, step):
        state, done = self.slots[span.recurrent].get(number) if span.start else None, span.start
        for length, slot in (*span.checkpoints, (span.end, span.recurrent)):
            if length > done:
                rows = slice(first + done - span.start, first + length - span.start)
                result, state = step(rows, state)
                yield result
            self.slots[slot][number], done = state, length

    def _tree(self, number, span, first, step):
        nodes = range(len(span.parents) - len(span.tokens), len(span.parents))
        for row, node in enumerate(nodes, first):
            parent = span.parents[node]
            above = (
                self._journal[span.journal + parent] if parent >= 0 else self.slots[span.recurrent]
            )
            result, state = step(slice(row, row + 1), above.get(number))
            self._journal[span.journal + node][number] = state
            yield result


def gumbel_noise(keys, tokens):
    """`keys` and `tokens` broadcast against each other."""
    with np.errstate(over="ignore"):
        h = np.uint64(keys) + (np.uint64(tokens) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        h = (h ^ h >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        h = (h ^ h >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    h ^= h >> np.uint64(31)
    return -np.log(-np.log(((h >> np.uint64(41)) + 0.5) / 2**23))


def choose(logits, draw):
    """The token that `SamplingParams`'s docstring describes."""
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
        self._recurrent = RecurrentStates()
        self.replay, self.copy_state = self._recurrent.replay, self._recurrent.copy

    def step(self, batch, draft=False):
        """Returns the logits of the batch's outputs: the program's, or its draft's."""
        values = {}
        for op in (self._program.draft if draft else self._program).ops:
            values[op.dst] = self._run(op, batch, values)
        return values[self._program.logits]

    def move_kv(self, moves):
        for cache in self._caches:
            cache.move(moves)

    def _weight(self, tensor):
        data = np.frombuffer(self._stored[tensor.name], np.uint8).reshape(-1, tensor.row_bytes)
        return decode(tensor.type, data[: tensor.rows]).reshape(tensor.shape)

    def _normed(self, op, values):
        x = values[op.src]
        return rms_norm(x, self._weight(op.norm.weight), op.norm.epsilon) if op.norm else x

    def _run(self, op, batch, values):
        def weight(tensor):
            return tensor and self._weight(tensor)

        recurrent = self._recurrent
        match op:
            case ops.Embed():
                rows = table_rows(op.table, self._stored[op.table.name], batch.spans)
                return decode(op.table.type, rows) * op.scale
            case ops.RopeTable():
                return angles(op.rope, positions(batch), weight(op.rope.factors))
            case ops.RmsNorm():
                parts = by_stream(values[op.src], op.src.width // op.groups)
                normed = rms_norm(parts, 1, (op.norm or op).epsilon).reshape(-1, op.src.width)
                return (
                    normed * np.resize(weight(op.norm.weight), op.src.width) if op.norm else normed
                )
            case ops.Slice():
                x = values[op.src][:, op.first : op.first + op.dst.width]
                return silu(x) if op.activated else x
            case ops.MixStreams():
                return mix_streams(op, values[op.src], values[op.gates])
            case ops.AddToStreams():
                return add_to_streams(op, values[op.src], values[op.branch], values[op.gates])
            case ops.GateByKey():
                return gate_by_key(op, values[op.src], values[op.keys], values[op.queries])
            case ops.PoolKey():
                x = values[op.src]
                return recurrent.run(op.state, batch, lambda rows, s: pool_key(op, x[rows], s))
            case ops.Index():
                return self._caches[op.state].index(op, batch, values[op.qkv], values[op.angles])
            case ops.Cap():
                return op.limit * np.tanh(values[op.src] / op.limit)
            case ops.Add():
                return values[op.src] + values[op.branch]
            case ops.Scale():
                return values[op.src] * op.factor * (weight(op.weight) if op.weight else 1)
            case ops.Activate():
                return activate(op.activation, *np.hsplit(values[op.src], 2))
            case ops.Concatenate():
                return np.hstack([values[op.left], values[op.right]])
            case ops.Linear():
                x = self._normed(op, values)
                products = [
                    x @ weight(matrix).T * (weight(factor) if factor else 1)
                    + (weight(bias) if bias else 0)
                    for matrix, bias, factor in zip_longest(op.weights, op.biases, op.multipliers)
                ]
                return combine(op, products, values.get(op.residual))
            case ops.HeadLinear():
                return head_linear(values[op.src], weight(op.weight))
            case ops.QkNorm():
                norms = (norm and weight(norm.weight) for norm in (op.query_norm, op.key_norm))
                return qk_norm(op, values[op.src], *norms)
            case ops.Attention():
                cache = self._caches[op.state]
                queries = cache.store(op, batch, values[op.qkv], values[op.angles])
                extras = weight(op.sinks), values.get(op.chosen), values.get(op.bias)
                return cache.each_head(op, batch, queries, attend, *extras)
            case ops.StoreKv():
                self._caches[op.state].store(op, batch, values[op.qkv], values[op.angles])
                return np.empty((batch.rows, 0))
            case ops.Gate():
                return gate(op, values[op.src], values[op.gates])
            case ops.Convolve():
                x, taps = values[op.src], weight(op.weight)
                sums = recurrent.run(
                    op.state, batch, lambda rows, s: convolution(op, x[rows], taps, s)
                )
                return sums + values.get(op.residual, 0)
            case ops.MixBlocks():
                return mix_blocks(op, values[op.src], values.get(op.blocks), weight(op.queries))
            case ops.Blend():
                return blend(values[op.src], values[op.gates])
            case ops.ClipHeads():
                parts = (values[each] for each in (op.queries, op.keys, op.values))
                return clip_heads(op, *parts, weight(op.gains), positions(batch))
            case ops.DistanceBias():
                held = weight(op.gains), weight(op.table)
                return distance_bias(op, values[op.src], *held, positions(batch))
            case ops.DeltaRule():
                qkv, gates = values[op.qkv], values[op.gates]
                held = [weight(each) for each in (op.decay, op.decay_bias, op.norm.weight)]
                return recurrent.run(
                    op.state,
                    batch,
                    lambda rows, s: delta_rule(op, qkv[rows], gates[rows], *held, s),
                )
            case ops.Recall():
                x = values[op.src] if op.src else np.full((batch.rows, op.dst.width), np.nan)
                return recurrent.recall(op.state, batch, x)
            case ops.Remember():
                return recurrent.remember(op.state, batch, values[op.src])
            case ops.Route():
                imposed = batch.routing and batch.routing.chosen[op.layer]
                return route(op, values[op.logits], weight(op.bias), imposed)
            case ops.Experts():
                return experts(op, self._normed(op, values), values[op.choices], weight)
            case ops.CombineExperts():
                given = (op.results, op.choices, op.shared, op.shared_gate, op.residual)
                return combine_experts(op, *map(values.get, given))
            case ops.GatherRows():
                return values[op.src][list(batch.outputs)]
        raise TypeError(f"{op} has no meaning on one device")
