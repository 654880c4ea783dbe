"""What only the CUDA device has: graphs, pinned checkpoints, and launches of limited size."""

import numpy as np
import pytest

from ntransformer.devices.cuda import attention, checkpoints, executor, states
from ntransformer.devices.cuda import step as cuda_step
from ntransformer.devices.cuda.gpu import STRUCTS
from ntransformer.devices.cuda.walks import most_path_nodes, paths
from ntransformer.errors import BudgetError, DeviceError
from ntransformer.program.batch import MAX_PENALIZED, MAX_RANKED, PAGE_SIZE, Replay, SamplingParams
from ntransformer.program.ops import Activation
from ntransformer.program.sampling import rank_tokens
from tests.devices.test_attention import Layers, random_tree
from tests.devices.test_recurrent import SMALL, Layer, chain, path_to, tree
from tests.devices.test_sampling import Sampler, keyed
from tests.emulation import EmulatedGpu
from tests.support.devices import REAL_GPU, Target

emulated = pytest.mark.parametrize("target", [Target("emulated")], ids=["emulated"])
both_cards = pytest.mark.parametrize(
    "target", [pytest.param(Target("emulated"), id="emulated"), REAL_GPU]
)


def test_the_kernels_share_the_programs_numbers():
    ours = {"PAGE_SIZE": PAGE_SIZE, "MAX_PENALIZED": MAX_PENALIZED, **Activation.__members__}
    assert {name: STRUCTS.constants[name] for name in ours} == ours


def test_paths_cover_each_new_node_once_within_their_bound(rng):
    broom = (*range(-1, 15), *[15] * 16)
    for parents in (broom, (-1,), *(random_tree(rng, 32) for _ in range(20))):
        for first_new in (0, len(parents) // 2):
            found = list(paths(parents, first_new))
            own = [node for path in found for node in path.nodes[path.borrowed :]]
            assert sorted(own) == list(range(first_new, len(parents)))
            assert sum(len(path.nodes) for path in found) <= most_path_nodes(len(parents))


@both_cards
def test_one_graph_serves_every_batch_of_its_shape(rig, rng, monkeypatch):
    monkeypatch.setattr(executor, "FEWEST_FOR_GRAPH", 1)
    layer = Layer(rig, rng, *SMALL)
    layer.step(chain(0, 0, 3), chain(1, 0, 2))
    steps = [
        chain(2, 0, 4),
        tree(0, 3, (-1, 0, 1, 2), 5),
        chain(1, 2, 4, [(3, 4), (6, 3)]),
        tree(0, 3, (-1, 0, 1, 2, 1, 4, 5, 6), 5, known=4),
        tree(1, 6, (-1, -1, -1, -1), 20),
        tree(2, 4, (-1, 0, 0, 1), 0),
        tree(1, 6, (-1, -1, -1, -1, 0, 2, 2, 5), 20, known=4),
    ]
    shapes = []
    for span in steps:
        before = layer.executor.set_up_seconds
        layer.step(span)
        shapes.append(shape := layer.executor.shape)
        assert (layer.executor.set_up_seconds > before) == (shapes.count(shape) <= 2)
    assert len(set(shapes)) == 2
    for slot in range(5):
        layer.state(slot)


@both_cards
def test_a_node_gets_the_bits_of_a_chain(rig, rng):
    layer, parents = Layer(rig, rng, 64, 1, 2, 4), random_tree(rng, 30)
    layer.step(chain(0, 0, 5))
    x, path = layer.inputs(30), path_to(29, parents)
    results = layer.step(tree(0, 5, parents), x=x)
    np.testing.assert_array_equal(layer.step(chain(0, 5, len(path)), x=x[path]), results[path])


@emulated
def test_a_replay_is_one_launch_if_its_arguments_fit(rig, rng, monkeypatch):
    layer, launched = Layer(rig, rng, *SMALL), rig.device._gpu.launched
    layer.step(tree(0, 0, tuple(range(-1, 8))))
    layer.replay(Replay(0, tuple(range(8))), Replay(1, (0, 1)), Replay(2, (0,)))
    assert launched[states.REPLAY] == 1
    whole = [layer.state(slot) for slot in range(3)]

    monkeypatch.setattr(states, "REPLAY_ROWS", 3)
    for slot in range(3):
        layer.copy(slot, None)
    layer.replay(Replay(1, (0,)), Replay(1, (1,)), Replay(0, tuple(range(8))), Replay(2, (0,)))
    assert launched[states.REPLAY] == 1 + 5
    np.testing.assert_array_equal([layer.state(slot) for slot in range(3)], whole)


def limit_pinning(monkeypatch, most):
    map_host = EmulatedGpu.map_host

    def limited(gpu, *arguments, **options):
        if len(gpu.link.pinned) >= most:
            raise DeviceError("refused")
        return map_host(gpu, *arguments, **options)

    monkeypatch.setattr(EmulatedGpu, "map_host", limited)


@emulated
@pytest.mark.parametrize("most", [0, 2])
def test_a_refusal_to_pin_at_load_leaves_fewer_checkpoints(rig, rng, monkeypatch, most):
    limit_pinning(monkeypatch, most)
    layer = Layer(rig, rng, *SMALL)
    assert layer.executor.capacity.checkpoints == most
    layer.step(chain(0, 0, 3))
    layer.executor.close()
    assert not rig.device.link.pinned


@both_cards
def test_later_checkpoints_are_pinned_on_use_and_take_turns_if_refused(rig, rng, monkeypatch):
    limit_pinning(monkeypatch, 2)
    monkeypatch.setattr(checkpoints, "PINNED_AT_LOAD", 0)
    layer = Layer(rig, rng, *SMALL)
    assert layer.executor.capacity.checkpoints == 5
    layer.step(chain(0, 0, 4, [(1, 4), (3, 5)]))
    layer.copy(3, 4)
    layer.copy(6, 0)
    layer.copy(1, 5)
    for slot in (1, 3, 4, 5, 6):
        assert layer.state(slot).any()
    if rig.target.kind == "emulated":
        with pytest.raises(BudgetError, match="refused to pin"):
            layer.step(chain(0, 4, 3, [(5, 3), (6, 4), (7, 5)]))


@both_cards
@pytest.mark.parametrize(("head_size", "kv_type"), [(256, "f16"), (128, "q8_0")])
def test_trees_of_every_size_split_their_keys(rig, rng, head_size, kv_type):
    shape = {"heads": 6, "kv_heads": 1, "head_size": head_size, "context": 288, "rows": 254}
    layers = Layers(rig, rng, kv_type, **shape)
    layers.extend(0, 254, verify=False)
    for nodes in (2, 4, 5, 12):
        layers.step(layers.span(254, nodes, parents=random_tree(rng, nodes)))


@both_cards
@pytest.mark.parametrize(("head_size", "kv_type"), [(64, "q8_0"), (128, "f16"), (256, "q8_0")])
def test_tall_tiles_deep_in_a_prompt(rig, rng, head_size, kv_type, monkeypatch):
    monkeypatch.setattr(cuda_step, "TALL_DEPTH", 20)
    shape = {"heads": 6, "kv_heads": 1, "head_size": head_size, "sequences": 2, "sinks": True}
    layers = Layers(rig, rng, kv_type, **shape)
    layers._executor._writer._tall_tiles = 2
    layers.step(layers.span(0, 20), layers.span(0, 9, 1))
    layers.step(layers.span(20, 70), layers.span(9, 4, 1, parents=random_tree(rng, 4)))
    assert layers._executor.shape.tile_rows == cuda_step.TALL_ROWS


@both_cards
def test_many_ranges_are_merged_in_groups(rig, rng, monkeypatch):
    monkeypatch.setattr(attention, "LEAST_RANGE", 64)
    usual = attention.tiling
    if rig.target.kind == "emulated":
        monkeypatch.setattr(attention, "tiling", lambda *given: usual(*given)._replace(blocks=20))
    layers = Layers(rig, rng, heads=2, kv_heads=1, head_size=16, context=2400, rows=2400)
    layers.extend(0, 2300, verify=False, census=True)
    layers.extend(2300, 1, 1, 3, census=True)


@both_cards
def test_ranking_when_one_thread_has_all_the_best(rig, rng):
    logits = rng.standard_normal(20000).astype(np.float32)
    logits[5 :: STRUCTS.constants["SAMPLE_THREADS"]][:11] += 16
    filters = [{}, {"top_p": 0.9999}, {"top_k": 100, "top_p": 0.99}, {"top_k": 300}]
    draws = keyed(rng, [SamplingParams(1.5, **each) for each in filters])
    result = Sampler(rig, len(logits)).step(logits, draws, ranked=MAX_RANKED)
    for draw, ranked in zip(draws, result.ranked, strict=True):
        np.testing.assert_allclose(ranked, rank_tokens(logits, draw, MAX_RANKED), atol=1e-4)
