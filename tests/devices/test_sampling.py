"""A draw depends only on the logits and its key, so every device must give the exact token."""

from dataclasses import replace

import numpy as np
import pytest

from ntransformer.errors import DeviceError
from ntransformer.program.batch import MAX_PENALIZED, MAX_RANKED, SamplingParams
from tests.support import reference
from tests.support.devices import Sketch, begin, capacity_for, chain, slow_if_emulated

SMALL, LARGE = 300, 128256
MOST_DRAWS = 32
both_vocabularies = pytest.mark.parametrize("vocabulary", [SMALL, *slow_if_emulated(LARGE)])


class Sampler:
    def __init__(self, rig, vocabulary):
        self._program = Sketch(32).program(vocabulary)
        self._executor = rig.executor(self._program, capacity_for(MOST_DRAWS, MOST_DRAWS))

    def step(self, logits, draws, ranked=0):
        """`logits` is a row for each draw, or one for all."""
        rows = np.broadcast_to(logits, (len(draws), logits.shape[-1])).astype(np.float32, "C")
        batch = replace(chain(len(draws), range(len(draws)), draws), ranked=ranked)
        begin(self._executor, self._program, batch)
        self._executor.write(self._program.logits, rows)
        return self._executor.finish()

    def logits(self, rows=None):
        return self._executor.read(self._program.logits, rows)

    def check(self, logits, draws):
        rows = np.broadcast_to(logits, (len(draws), logits.shape[-1])).astype(np.float32)
        tokens = self.step(rows, draws).tokens
        expected = [reference.choose(row, draw) for row, draw in zip(rows, draws, strict=True)]
        assert list(zip(tokens, draws, strict=True)) == list(zip(expected, draws, strict=True))
        return tokens


def keyed(rng, draws):
    return [replace(draw, key=int(rng.integers(1 << 64, dtype=np.uint64))) for draw in draws]


def key_favouring(token):
    """Gives the token so much noise that it wins if the filters keep it."""
    return int(reference.gumbel_noise(np.arange(1 << 20), token).argmax())


def test_the_noise_is_splitmix64():
    first_output_from_seed_zero = 0xE220A8397B1DCDAF
    u = ((first_output_from_seed_zero >> 41) + 0.5) / 2**23
    assert reference.gumbel_noise(0, 0) == -np.log(-np.log(u))


@pytest.mark.parametrize("vocabulary", [1, SMALL, 49153, LARGE])
def test_greedy_takes_the_lowest_id_among_equals(rig, rng, vocabulary):
    sampler, last = Sampler(rig, vocabulary), vocabulary - 1
    winners = [[0], [last], [last // 2, last], rng.integers(0, vocabulary, 9), range(vocabulary)]
    logits = rng.uniform(-9, -2, (len(winners), vocabulary))
    for row, ids in zip(logits, winners, strict=True):
        row[list(ids)] = -1
    assert sampler.check(logits, [SamplingParams()] * len(winners)) == [min(ids) for ids in winners]
    assert sampler.check(logits[1], [SamplingParams(top_k=5, top_p=0.5, min_p=0.5, key=1)]) == [
        last
    ]


@both_vocabularies
def test_runners_up_are_ranked_by_the_score_that_the_draw_maximizes(rig, rng, vocabulary):
    logits = (4 * rng.standard_normal(vocabulary)).astype(np.float32)
    draws = keyed(
        rng,
        [
            SamplingParams(),
            SamplingParams(0.7, top_k=40),
            SamplingParams(1.3, top_k=5),
            SamplingParams(1.0, top_k=1),
        ],
    )
    result = Sampler(rig, vocabulary).step(logits, draws, ranked=MAX_RANKED)
    for draw, token, ranked in zip(draws, result.tokens, result.ranked, strict=True):
        kept = np.argsort(-logits)[: draw.top_k or None]
        scores = logits[kept] - logits.max()
        scores = scores + draw.temperature * reference.gumbel_noise(draw.key, kept)
        order = np.argsort(-scores)[:MAX_RANKED]
        assert [each for each, _ in ranked] == kept[order].tolist()
        np.testing.assert_allclose([score for _, score in ranked], scores[order], atol=1e-4)
        assert token == ranked[0][0] == reference.choose(logits, draw)


def test_zeros_of_either_sign_are_equal(rig):
    logits = np.full(SMALL, -1.0)
    logits[[3, 200]] = -0.0, 0.0
    draws = [SamplingParams(), SamplingParams(1.0, top_k=1, key=key_favouring(3))]
    assert Sampler(rig, SMALL).check(logits, draws) == [3, 3]


@both_vocabularies
def test_filters_alone_and_together(rig, rng, vocabulary):
    draws = [
        *(
            SamplingParams(),
            SamplingParams(1.0),
            SamplingParams(0.01),
            SamplingParams(50.0),
            SamplingParams(0.7, 40, 0.9),
            SamplingParams(1.5, 2000, 0.8, 0.01),
        ),
        *(SamplingParams(3.0, top_k=k) for k in (1, 40, 1025, vocabulary, vocabulary + 7)),
        *(SamplingParams(2.0, top_p=p) for p in (1e-6, 0.5, 0.999)),
        *(SamplingParams(2.0, min_p=p) for p in (0.05, 1.0)),
    ]
    sampler = Sampler(rig, vocabulary)
    for shift in (0, -40) if vocabulary == LARGE else (0, -40, 40, 1000):
        sampler.check(3 * rng.standard_normal((len(draws), vocabulary)) + shift, keyed(rng, draws))
    sampler.check(3 * rng.standard_normal(vocabulary), keyed(rng, [SamplingParams(0.7, 40, 0.9)]))


@pytest.mark.parametrize(
    ("vocabulary", "kept"),
    [
        (SMALL, 1),
        (SMALL, 40),
        (SMALL, 299),
        (LARGE, 3000),
        *slow_if_emulated((LARGE, 40), (LARGE, 1024)),
    ],
)
def test_each_filter_cuts_at_exactly_the_right_token(rig, rng, vocabulary, kept):
    # Evenly spaced, so that no cut falls between two tokens that F32 cannot tell apart.
    ranked = rng.permutation(vocabulary)
    logits = np.empty(vocabulary, np.float32)
    logits[ranked] = 1 - np.arange(vocabulary) / (kept + 100)
    weights = np.exp((logits[ranked].astype(np.float64) - 1) / 0.8)
    mass = np.cumsum(weights)
    reaching, wider = mass[kept - 1] - weights[kept - 1] / 2, min(2 * kept, vocabulary)
    filters = [
        SamplingParams(0.8, top_k=kept),
        SamplingParams(0.8, top_p=reaching / mass[-1]),
        SamplingParams(0.8, top_k=wider, top_p=reaching / mass[wider - 1]),
        SamplingParams(0.8, min_p=weights[kept - 1 : kept + 1].mean()),
    ]
    inside, outside = ranked[kept - 1 : kept + 1]
    keys = key_favouring(inside), key_favouring(outside)
    draws = [replace(draw, key=key) for key in keys for draw in filters]
    tokens = Sampler(rig, vocabulary).check(logits, draws)
    assert tokens[:4] == [inside] * 4
    assert outside not in tokens


@both_vocabularies
def test_tokens_tied_at_a_cut_are_all_kept(rig, rng, vocabulary):
    logits = rng.uniform(-30, -20, vocabulary)
    ids = rng.permutation(vocabulary)[: 2 + vocabulary // 50]
    logits[ids] = [1.0, 0.5, *[0.0] * (len(ids) - 2)]
    tied = [ids[2:].min(), ids[2:].max()]
    filters = [SamplingParams(1.0, top_k=3), SamplingParams(1.0, top_p=0.6)]
    draws = [replace(draw, key=key_favouring(token)) for draw in filters for token in tied]
    assert Sampler(rig, vocabulary).check(logits, draws) == tied * 2


@both_vocabularies
@pytest.mark.parametrize("spread", [0, 1e-3])
def test_flat_distributions(rig, rng, vocabulary, spread):
    draws = [
        SamplingParams(1.0),
        SamplingParams(0.7, 40, 0.9),
        SamplingParams(1.0, 1500),
        SamplingParams(1.0, 0, 0.9),
        SamplingParams(1.0, min_p=0.5),
    ]
    logits = 2.5 + spread * rng.standard_normal(vocabulary)
    Sampler(rig, vocabulary).check(logits, keyed(rng, draws))


@both_vocabularies
def test_penalties(rig, rng, vocabulary):
    sampler = Sampler(rig, vocabulary)
    logits = rng.standard_normal((8, vocabulary)).astype(np.float32)
    logits[1::2] -= 10
    best = np.argsort(-logits)[:, :MAX_PENALIZED].tolist()
    draws = [
        SamplingParams(temperature, 40, 0.9, penalty=1.8, penalized=tuple(ids[:count]))
        for ids, temperature, count in zip(
            best, [0, 0, 0.3, 0.3] * 2, [1] * 4 + [MAX_PENALIZED] * 4, strict=True
        )
    ]
    tokens = sampler.check(logits, keyed(rng, draws))
    assert tokens[:2] == [ids[1] for ids in best[:2]]
    rewarded = SamplingParams(penalty=0.25, penalized=(best[0][9],))
    harmless = SamplingParams(penalty=1.0, penalized=tuple(best[0]))
    assert sampler.check(logits[0], [rewarded, harmless]) == [best[0][9], best[0][0]]

    sampler.step(logits, draws)
    kept = sampler.logits()
    for rows in (range(1), range(3, 8), range(2, 2)):
        np.testing.assert_array_equal(sampler.logits(rows), logits[rows])
    sampler.step(logits + 1, draws)
    np.testing.assert_array_equal(kept, logits)


@pytest.mark.slow_if_emulated
def test_draws_follow_the_distribution(rig, rng):
    sampler, ids = Sampler(rig, SMALL), rng.permutation(SMALL)[:8]
    logits = np.full(SMALL, -1.0)
    logits[ids] = np.linspace(0, 2, 8)
    draws = [SamplingParams(0.8, top_k=8, key=key) for key in range(32 * MOST_DRAWS)]
    tokens = [
        token
        for first in range(0, len(draws), MOST_DRAWS)
        for token in sampler.step(logits, draws[first : first + MOST_DRAWS]).tokens
    ]
    counts = np.bincount(tokens, minlength=SMALL)[ids]
    expected = len(draws) * reference.softmax(logits[ids] / 0.8)
    assert counts.sum() == len(draws)
    chi_square_at_one_in_a_thousand = 24.32  # With 7 degrees of freedom.
    assert ((counts - expected) ** 2 / expected).sum() < chi_square_at_one_in_a_thousand


@both_vocabularies
@pytest.mark.parametrize(
    "draw", [SamplingParams(), SamplingParams(0.7, 40, 0.9)], ids=["greedy", "sampled"]
)
def test_a_non_finite_logit_is_an_error(rig, rng, vocabulary, draw):
    sampler, logits = Sampler(rig, vocabulary), rng.standard_normal((2, vocabulary))
    for bad, row, token in [(np.nan, 0, 0), (np.nan, 1, -1), (np.inf, 1, 77), (-np.inf, 0, 150)]:
        spoiled = logits.copy()
        spoiled[row, token] = bad
        with pytest.raises(DeviceError):
            sampler.step(spoiled, [draw] * 2)
    sampler.check(logits, [draw] * 2)
