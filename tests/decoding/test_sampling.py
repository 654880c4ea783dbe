import math

import numpy as np
import pytest

from ntransformer.decoding.sampling import Sampler, Sampling
from ntransformer.errors import InputError
from ntransformer.program.batch import SamplingParams


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": math.nan},
        {"temperature": math.inf},
        {"temperature": "hot"},
        {"top_k": -1},
        {"top_k": 1.5},
        {"top_p": 1.1},
        {"min_p": -0.1},
        {"repeat_penalty": 0},
        {"seed": 2**64},
        {"seed": None},
    ],
)
def test_bad_settings_are_refused(setting):
    with pytest.raises(InputError, match="must be"):
        Sampling(**setting)


@pytest.mark.parametrize("temperature", [0, -1, 1e-40])
def test_no_temperature_is_greedy(temperature):
    assert Sampler(Sampling(temperature=temperature)).draw([1]) == SamplingParams()


def test_numpy_numbers_become_plain_ones():
    draw = Sampler(Sampling(top_k=np.int64(3), top_p=np.float32(0.5), seed=np.int32(-1))).draw([1])
    assert (type(draw.top_k), type(draw.top_p), type(draw.key)) == (int, float, int)


def test_seed_choice_and_position_each_change_the_key():
    keys = {
        Sampler(Sampling(seed=seed), choice).draw([0] * position).key
        for seed in range(-5, 5)
        for choice in range(10)
        for position in range(10)
    }
    assert len(keys) == 1000
    assert all(0 <= key < 2**64 for key in keys)


def test_the_penalty_covers_the_last_64_tokens_once_each():
    draw = Sampler(Sampling(repeat_penalty=1.3)).draw([*range(100), 99])
    assert (draw.penalty, sorted(draw.penalized)) == (1.3, list(range(37, 100)))
