import random

import pytest

from ntransformer.formats.quant import F32
from ntransformer.formats.tensor import Tensor
from ntransformer.program.batch import LOOKBACK, Span
from ntransformer.program.ngrams import NgramTable

END, MULTIPLIERS = 3, (2**63 + 11, 2**45 + 7, 977, 5)
SIZES, OFFSETS = (11, 13, 17, 19, 23, 29), (0, 11, 24, 41, 60, 83)
TABLE = NgramTable(
    *("table", F32, (1, 6 * 32)),
    stored=Tensor("table", F32, (112, 32)),
    multipliers=MULTIPLIERS,
    offsets=OFFSETS,
    sizes=SIZES,
    end_token=END,
)


def rows_of_last(text):
    gram = [text[-1]]
    for token in reversed([END] * 3 + text[:-1]):
        gram.append(END if END in gram[1:] else token)
    rows, mixed = [], gram[0] * MULTIPLIERS[0] % 2**64
    for age in (1, 2, 3):
        mixed ^= gram[age] * MULTIPLIERS[age] % 2**64
        rows += (mixed % SIZES[head] + OFFSETS[head] for head in (2 * age - 2, 2 * age - 1))
    return rows


def test_each_token_is_hashed_with_those_on_its_own_path():
    rng = random.Random(0)
    for _ in range(200):
        chain = rng.choices(range(6), k=rng.randrange(12))
        nodes = rng.choices(range(6), k=rng.randrange(1, 9))
        parents, texts = tuple(rng.randrange(-1, node) for node in range(len(nodes))), {-1: chain}
        for node, parent in enumerate(parents):
            texts[node] = [*texts[parent], nodes[node]]
        old, last = rng.randrange(len(nodes)), tuple(chain[-LOOKBACK:])
        tree = Span(
            tuple(nodes[old:]), len(chain) + old, (), parents, earlier=(*last, *nodes[:old])
        )
        straight = Span(tuple(nodes), len(chain), (), earlier=last)
        expected = [rows_of_last(texts[node]) for node in range(old, len(nodes))]
        expected += (rows_of_last(chain + nodes[: n + 1]) for n in range(len(nodes)))
        assert TABLE.rows_for([tree, straight]).tolist() == expected


def test_a_span_must_bring_the_tokens_before_it():
    with pytest.raises(ValueError, match="lacks the tokens"):
        TABLE.rows_for([Span((1,), 9, (), earlier=(1, 2))])
