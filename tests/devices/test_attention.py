import functools

import numpy as np
import pytest

from ntransformer.program.batch import PAGE_SIZE, Batch, Capacity, Span
from ntransformer.program.ops import Attention, Rope, RopeTable, StoreKv
from ntransformer.program.states import KvState
from tests.devices import tolerance
from tests.support import reference
from tests.support.devices import REAL_GPU, Sketch, begin, pages_for, slow_if_emulated

both_kv_types = pytest.mark.parametrize("kv_type", ["f16", "q8_0"])


class Layers:
    """Attention ops and their reference, over sequences whose pages lie shuffled in the pool."""

    def __init__(
        self, rig, rng, kv_type="f16", *, heads=4, kv_heads=2, head_size=64,
        rotated=None, layers=1, sequences=1, context=160, rows=130, window=None, sinks=False,
        temperature=(), latent=0, extent=0, widest_group=0,
    ):  # fmt: skip
        sketch, self._rng, self._kv_type = Sketch(32), rng, kv_type
        self._rope = Rope(rotated or head_size, 1e4)
        angles = sketch.add(RopeTable(self._rope, sketch.value(self._rope.dims))).dst
        kv, ops = KvState(kv_heads, head_size, window, latent), []
        self._sinks = rng.normal(3, 2, heads).astype(np.float32) if sinks else None
        held = (head_size**-0.5, sketch.vector(self._sinks) if sinks else None, *temperature)
        for state in range(layers):
            qkv = sketch.input((heads + kv.sides * kv_heads) * head_size)
            dst = sketch.value(heads * kv.value_size)
            bias = sketch.input(heads * (extent + 1)) if extent else None
            ops.append(sketch.add(Attention(qkv, angles, dst, heads, kv, state, *held, bias=bias)))
        if widest_group:
            qkv, dst = (sketch.input((widest_group + n) * head_size) for n in (2, 0))
            sketch.add(Attention(qkv, angles, dst, widest_group, KvState(1, head_size), layers, 1))
        self._program = sketch.program()
        self.pages = rng.permutation(sequences * pages_for(context)).reshape(sequences, -1)
        capacity = Capacity(rows, 1, sequences, context, self.pages.size, kv_type)
        self._executor = rig.executor(self._program, capacity)
        self._layers = [
            (op, rig.bind(self._executor, [op], sketch.stored), reference.KvCache()) for op in ops
        ]

    def span(self, start, count, sequence=0, parents=None):
        pages = self.pages[sequence, : pages_for(start + count)]
        return Span((0,) * count, start, tuple(pages.tolist()), parents)

    def step(self, *spans, sharpness=2.5, census=False, verify=True):
        """`sharpness` is the deviation of the scores.

        In a `census` all scores are equal and each token's value is one-hot, so the result counts
        the tokens that were seen, and a single one lost from a long context shows.
        """
        batch, executor = Batch(spans), self._executor
        rotation = reference.angles(self._rope, reference.positions(batch)).astype(np.float32)
        begin(executor, self._program, batch)
        executor.write(self._layers[0][0].angles, rotation)
        for op, subgraph, cache in self._layers:
            qkv = self._rng.standard_normal((batch.rows, op.qkv.width), np.float32)
            qkv[:, : op.heads * op.kv.head_size] *= 0 if census else sharpness
            if census:
                indices = np.concatenate([np.arange(span.start, span.end) for span in spans])
                one_hot = np.tile(np.eye(op.kv.head_size)[indices % op.kv.head_size], op.kv.heads)
                qkv[:, -one_hot.shape[1] :] = one_hot
            executor.write(op.qkv, qkv)
            extras = {"sinks": self._sinks}
            if op.bias:
                extras["bias"] = self._rng.normal(0, 2, (batch.rows, op.bias.width)).astype("f4")
                executor.write(op.bias, extras["bias"])
            subgraph.run()
            queries = cache.store(op, batch, qkv.astype(np.float64), rotation)
            if verify:
                error = functools.partial(tolerance.attention, self._kv_type)
                tolerance.assert_within(
                    executor.read(op.dst),
                    cache.each_head(op, batch, queries, **extras),
                    cache.each_head(op, batch, queries, error, **extras),
                    f"layer {op.state}, tokens {[(span.start, span.end) for span in spans]}",
                )
        executor.finish()

    def extend(self, start, *counts, sequence=0, **options):
        for count in counts:
            self.step(self.span(start, count, sequence), **options)
            start += count

    def move(self, moves):
        self._executor.move_kv(moves)
        for _, _, cache in self._layers:
            cache.move(moves)

    def stage(self, pages, through):
        """As if they lay in RAM."""
        table = self._executor.pages
        table.staged = (pages, table.frames[0, through]) if len(pages) else None


def random_tree(rng, nodes):
    return tuple(int(rng.integers(max(-1, node - 6), node)) for node in range(nodes))


@pytest.mark.parametrize(
    ("head_size", "heads", "kv_heads", "rotated", "kv_type"),
    [
        (64, 9, 3, 64, "f16"),
        (80, 8, 2, 20, "f16"),
        (256, 2, 2, 128, "q8_0"),
        *slow_if_emulated(
            (16, 4, 4, 16, "f16"),
            (64, 9, 3, 64, "q8_0"),
            (64, 2, 2, 16, "q8_0"),
            (128, 8, 2, 128, "f16"),
            (128, 8, 1, 64, "f16"),
            (128, 16, 2, 128, "q8_0"),
            (256, 4, 1, 256, "f16"),
        ),
    ],
)
def test_head_shapes(rig, rng, head_size, heads, kv_heads, rotated, kv_type):
    shape = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size, "rotated": rotated}
    Layers(rig, rng, kv_type, **shape).extend(0, 1, 1, 37, 1, 3, 33, 1)


@pytest.mark.parametrize(
    ("head_size", "latent", "heads", "kv_heads", "kv_type"),
    [
        (96, 64, 20, 1, "f16"),
        (576, 512, 3, 1, "f16"),
        *slow_if_emulated(
            (576, 512, 20, 1, "q8_0"), (512, 0, 8, 1, "f16"), (512, 0, 4, 2, "q8_0"),
        ),
    ],
)  # fmt: skip
def test_wide_heads_and_latents(rig, rng, head_size, latent, heads, kv_heads, kv_type):
    shape = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size, "latent": latent}
    layers = Layers(
        rig, rng, kv_type, **shape, rotated=32 if latent else None, context=352, rows=300
    )
    layers.extend(0, 1, 3, 35)
    layers.extend(39, 251, verify=False)
    layers.extend(290, 1)
    for nodes in (3, 12):
        layers.step(layers.span(291, nodes, parents=random_tree(rng, nodes)))
    slot = layers.span(291, 12).slot
    layers.move([(slot(300), slot(291))])
    layers.extend(292, 1)


@both_kv_types
def test_every_row_count(rig, rng, kv_type):
    Layers(rig, rng, kv_type, context=277).extend(0, 130, 65, 33, 17, 9, 8, 5, 4, 3, 2, 1)


@pytest.mark.parametrize("kv_type", ["q8_0", *slow_if_emulated("f16")])
def test_pages_that_are_staged(rig, rng, kv_type):
    layers = Layers(rig, rng, kv_type, layers=2, sequences=4)
    layers.step(layers.span(0, 79), layers.span(0, 17, 1), verify=False)
    far = layers.pages[:2, 1:].ravel()
    layers.stage(far, layers.pages[2:, 1:].ravel())
    for more in range(3):
        layers.step(layers.span(79 + more, 1), layers.span(17 + more, 1, 1))
    layers.step(layers.span(82, 5, parents=random_tree(rng, 5)), layers.span(20, 2, 1))
    layers.extend(22, 37, sequence=1)
    layers.stage((), ())
    layers.step(layers.span(82, 1), layers.span(59, 1, 1))


def test_decoding_across_page_and_tile_borders(rig, rng):
    Layers(rig, rng).extend(0, 14, 1, 1, 1, 45, 1, 1, 1, 61, 1, 1, 1)


def test_queries_grow_with_their_positions(rig, rng):
    layers = Layers(rig, rng, temperature=(0.5, 20))
    layers.extend(0, 19, 1, 1, 36)
    layers.step(layers.span(57, 9, parents=random_tree(rng, 9)))


@pytest.mark.parametrize(
    ("extent", "window", "kv_type"), [(70, None, "f16"), *slow_if_emulated((300, 300, "q8_0"))]
)
def test_a_bias_by_distance_and_a_sink_for_each_token(rig, rng, extent, window, kv_type):
    sizes = {"heads": 3, "kv_heads": 1, "sequences": 2, "context": 608, "rows": 300}
    layers = Layers(rig, rng, kv_type, **sizes, extent=extent, window=window)
    layers.extend(0, 1, 2, 66, 1, 1, 190, 1, 290, 1, sharpness=0.5)
    layers.step(layers.span(0, 5, 1), layers.span(553, 1), sharpness=0.5)
    for nodes in (4, 40):
        layers.step(layers.span(554, nodes, parents=random_tree(rng, nodes)), sharpness=0.5)


def test_scores_far_beyond_the_range_of_exp(rig, rng):
    Layers(rig, rng).extend(0, 70, 1, 4, sharpness=50)


@both_kv_types
def test_ragged_batches(rig, rng, kv_type):
    layers = Layers(rig, rng, kv_type, heads=6, sequences=5, layers=2)
    span = layers.span
    layers.step(span(0, 70, 0), span(0, 1, 1), span(0, 16, 2), span(0, 33, 3))
    layers.step(span(16, 1, 2), span(0, 41, 4), span(70, 1, 0), span(1, 18, 1), span(33, 2, 3))
    layers.step(span(71, 1, 0), span(19, 1, 1), span(17, 1, 2), span(35, 1, 3), span(41, 1, 4))
    layers.step(span(72, 1, 0), span(20, 1, 1), span(18, 1, 2))


def test_tiles_that_were_cut_for_another_layers_wider_group(rig, rng):
    layers = Layers(rig, rng, sequences=3, window=40, widest_group=8)
    layers.step(layers.span(0, 67), layers.span(0, 9, 1), layers.span(0, 33, 2))
    parents = random_tree(rng, 37)
    layers.step(layers.span(67, 1), layers.span(9, 37, 1, parents), layers.span(33, 16, 2))
    layers.step(layers.span(68, 37, 0, parents))


def test_reused_pages_hide_their_old_tokens(rig, rng):
    layers = Layers(rig, rng)
    layers.extend(0, 100)
    layers.extend(0, 3, 1, 20, 1)


def test_sequences_that_share_a_prefix(rig, rng):
    layers = Layers(rig, rng, sequences=2)
    layers.pages[1, :2] = layers.pages[0, :2]
    layers.extend(0, 40)
    layers.step(layers.span(40, 1, 0), layers.span(2 * PAGE_SIZE, 9, 1))


@pytest.mark.parametrize("census", [False, True], ids=["random", "census"])
@pytest.mark.parametrize("kv_type", ["f16", *slow_if_emulated("q8_0")])
def test_long_contexts(rig, rng, kv_type, census):
    layers = Layers(rig, rng, kv_type, heads=3, kv_heads=1, sequences=2, context=1120, rows=512)
    layers.extend(0, 511, 1, 1, 510, 1, 1, 5, 33, census=census)
    layers.step(layers.span(0, 1, 1), layers.span(1063, 1), census=census)
    layers.step(layers.span(1064, 20, parents=random_tree(rng, 20)), census=census)


@pytest.mark.parametrize(("chain", "nodes"), [(0, 7), (30, 4), (21, 33), (60, 100)])
def test_trees(rig, rng, chain, nodes):
    layers = Layers(rig, rng)
    if chain:
        layers.extend(0, chain)
    for census in (False, True):
        layers.step(layers.span(chain, nodes, parents=random_tree(rng, nodes)), census=census)


@pytest.mark.parametrize("census", [False, True], ids=["random", "census"])
@pytest.mark.parametrize("window", [*slow_if_emulated(5), 300])
def test_a_window_with_sinks(rig, rng, window, census):
    layers = Layers(rig, rng, heads=2, kv_heads=1, context=640, rows=512, window=window, sinks=True)
    layers.extend(0, 1, 3, 1, 1, 70, 1, 500, 1, 4, census=census)
    tree = random_tree(rng, 40)
    layers.step(layers.span(582, 37, parents=tree[:37]), census=census)
    layers.step(layers.span(619, 3, parents=tree), census=census)


@both_kv_types
def test_a_tree_grown_over_steps_beside_other_sequences(rig, rng, kv_type):
    layers = Layers(rig, rng, kv_type, sequences=3)
    span, tree, other = layers.span, random_tree(rng, 41), random_tree(rng, 9)
    layers.step(span(0, 27, 0), span(0, 5, 1))
    layers.step(span(27, 11, 0, tree[:11]), span(5, 1, 1))
    layers.step(span(0, 19, 2), span(6, 9, 1, other), span(38, 29, 0, tree[:40]))
    layers.step(span(67, 1, 0, tree))


@both_kv_types
def test_moving_an_accepted_path_into_the_chain(rig, rng, kv_type):
    layers = Layers(rig, rng, kv_type, layers=2)
    layers.extend(0, 13)
    tree = layers.span(13, 7, parents=(-1, -1, 1, 1, 2, 4, 0))
    layers.step(tree)
    # The first two moves each read a slot that the next one overwrites.
    layers.move([(tree.slot(13 + node), tree.slot(13 + i)) for i, node in enumerate((1, 2, 4, 5))])
    layers.extend(17, 1, 6)


@pytest.mark.parametrize("size", [32, 96])
def test_a_latent_moves_with_an_odd_number_of_scales(rig, rng, size):
    layers = Layers(rig, rng, "q8_0", heads=2, kv_heads=1, head_size=size, latent=size)
    layers.extend(0, 12)
    slot = layers.span(0, 12).slot
    layers.move([(slot(6 + index), slot(index)) for index in range(5)])
    layers.extend(5, 1)


def test_moves_happen_one_after_the_other(rig, rng):
    layers = Layers(rig, rng)
    layers.extend(0, 130)
    slot = layers.span(0, 130).slot
    layers.move([])
    layers.move([(slot(0), slot(20)), (slot(20), slot(21)), (slot(3), slot(3))])
    layers.move([(slot(index + 1), slot(index)) for index in range(30, 129)])
    layers.extend(130, 9)


@pytest.mark.parametrize("target", [REAL_GPU])
@pytest.mark.parametrize(("heads", "kv_heads", "kv_type"), [(32, 8, "f16"), (16, 2, "q8_0")])
def test_real_sizes(rig, rng, heads, kv_heads, kv_type):
    shape = {"heads": heads, "kv_heads": kv_heads, "head_size": 128, "context": 4224, "rows": 512}
    layers = Layers(rig, rng, kv_type, **shape)
    layers.extend(0, 512)
    layers.extend(512, *[512] * 7, verify=False)
    layers.extend(4096, 1, 4)
    layers.step(layers.span(4101, 40, parents=random_tree(rng, 40)))


@pytest.mark.parametrize("target", [REAL_GPU])
def test_no_token_of_a_real_context_is_lost(rig, rng):
    layers = Layers(rig, rng, heads=4, kv_heads=1, head_size=128, context=8224, rows=512)
    layers.extend(0, *[512] * 16, census=True, verify=False)
    layers.extend(8192, 1, 4, 17, census=True)


@pytest.mark.parametrize("kv_type", ["f16", *slow_if_emulated("q8_0")])
def test_store_kv_leaves_the_pages_that_attention_does(rig, rng, kv_type):
    sketch, kv = Sketch(32), KvState(2, 64)
    qkv, angles = sketch.input(7 * 64), sketch.input(32)
    attend = sketch.add(Attention(qkv, angles, sketch.value(3 * 64), 3, kv, 0, 0.125))
    store = sketch.add(StoreKv(qkv, angles, sketch.value(0), 3, kv, 1))
    program = sketch.program()
    executor = rig.executor(program, Capacity(40, 1, 2, 32, 3, kv_type))
    subgraph = executor.bind([attend, store], {})
    for spans in [
        (Span((0,) * 19, 0, (2, 0)), Span((0,) * 16, 0, (1,))),
        (Span((0,), 19, (2, 0)),),
        (Span((0,) * 12, 20, (2, 0), random_tree(rng, 12)),),
    ]:
        batch = Batch(spans)
        begin(executor, program, batch)
        for value in (qkv, angles):
            executor.write(value, rng.standard_normal((batch.rows, value.width), np.float32))
        subgraph.run()
        executor.finish()
    for page in range(3):
        attended, stored = np.frombuffer(executor.read_page(page), np.uint8).reshape(2, -1)
        assert attended.any()
        np.testing.assert_array_equal(stored, attended)
