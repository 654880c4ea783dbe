"""The policy of the expert cache."""

import numpy as np
import pytest

from ntransformer.planning.frequencies import DECAY, ONE_TOKEN, Frequencies, Recency
from ntransformer.program.batch import Span
from ntransformer.tools.routing import draw_routing


def chain(rows):
    return Span((0,) * rows, 0, ())


def tree(rows):
    return Span((0,) * rows, 0, (), tuple(range(-1, rows - 1)))


def record(frequencies, experts, *spans):
    frequencies.record(0, np.array(experts)[None, :, None], Recency.of(spans))


def test_a_chain_counts_as_its_tokens_one_by_one():
    experts = np.random.default_rng(0).integers(0, 4, 30)
    together, singly = Frequencies(1, 4), Frequencies(1, 4)
    record(together, experts, chain(30))
    for expert in experts:
        singly.record(0, np.array([[[expert]]]), ONE_TOKEN)
    np.testing.assert_allclose(together.scores, singly.scores)


@pytest.mark.parametrize(("rows", "tokens"), [(1, 1), (4, 3), (257, 3)])
def test_a_tree_counts_as_a_few_tokens(rows, tokens):
    found, expected = Frequencies(1, 2), Frequencies(1, 2)
    found.scores[0] = expected.scores[0] = 10
    record(found, [1] * rows, tree(rows))
    record(expected, [1] * tokens, chain(tokens))
    np.testing.assert_allclose(found.scores, expected.scores)


def test_a_sequences_place_in_the_batch_does_not_count():
    frequencies = Frequencies(1, 200)
    record(frequencies, range(200), *[chain(1)] * 198, tree(2))
    np.testing.assert_allclose(frequencies.scores, (1 - DECAY**200) / (1 - DECAY) / 200)


def test_equal_scores_go_by_their_order():
    frequencies, numbers = Frequencies(1, 4000), np.random.default_rng(0).permutation(4000)
    far, near = numbers[:3000], numbers[3000:]
    frequencies.scores[far] = 5
    frequencies.scores[far[-1]] = 6
    assert frequencies.swaps(far, near, 20, 20) == list(
        zip([far[-1], *far[:19]], near[:20], strict=True)
    )
    assert frequencies.weaker(far[0], near) == near[0]


def test_frequency_outweighs_one_recent_use_and_then_fades():
    frequencies, near, far = Frequencies(1, 3), np.array([0]), np.array([1, 2])
    record(frequencies, [0] * 20 + [1], chain(21))
    assert frequencies.swaps(far, near, 2, 2) == []
    for _ in range(20):
        record(frequencies, [2], chain(1))
    assert frequencies.swaps(far, near, 2, 2) == [(2, 0)]
    assert frequencies.swaps(far, near, 0, 2) == []


@pytest.mark.parametrize("local", [False, True])
def test_swaps_go_on_only_while_they_pay(local):
    layers, count, most = 48, 128, 14
    chosen = draw_routing(layers, count, 8, 400, local=local).chosen.astype(np.intp)
    frequencies, numbers = Frequencies(layers, count), np.arange(layers * count)
    near, swaps, hits = numbers % count < count // 4, [], []
    for token in range(400):
        hits.append(near[chosen[:, token] + count * np.arange(layers)[:, None]].mean())
        frequencies.record(0, chosen[:, token : token + 1], ONE_TOKEN)
        pairs = []
        if frequencies.time_to_swap():
            pairs = frequencies.swaps(numbers[~near], numbers[near], most, most)
        for coming, going in pairs:
            near[coming], near[going] = True, False
        swaps.append(len(pairs))
    assert (np.mean(swaps[:60]) > most / 2) == local
    assert np.mean(swaps[-100:]) < most / 4
    assert np.mean(hits[-100:]) == pytest.approx(0.48 if local else 0.25, abs=0.02)


def test_clear_leaders_may_come_in_greater_numbers():
    frequencies, far, near = Frequencies(1, 16), np.arange(8), np.arange(8, 16)
    frequencies.scores[:8] = [9, 8, 7, 6, 2, 2, 2, 2]
    counts = [len(frequencies.swaps(far, near, *each)) for each in ((1, 8), (2, 8), (2, 3), (6, 8))]
    assert counts == [3, 4, 3, 6]
