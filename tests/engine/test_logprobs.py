import numpy as np
import pytest

from ntransformer.engine.logprobs import score


@pytest.mark.parametrize(("best", "tokens"), [(0, []), (4, [700, 0, 1, 2])])
def test_ties_go_to_the_lowest_ids_on_any_cpu(best, tokens):
    logits = np.zeros(1000, np.float32)
    logits[700] = np.log(1001)
    found = score(logits, 700, best)
    assert found.logprob == pytest.approx(np.log(1001 / 2000))
    assert [token for token, _ in found.best] == tokens
    assert [value for _, value in found.best[1:]] == pytest.approx([-np.log(2000)] * (best - 1))


def test_more_than_the_vocabulary_gives_all_of_it():
    assert [token for token, _ in score(np.float32([1, 3, 2]), 0, 20).best] == [1, 2, 0]
