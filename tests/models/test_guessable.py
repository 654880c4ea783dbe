"""The model whose head guesses well has what the tests of speculation rely on."""

import numpy as np
import pytest

from ntransformer.formats.gguf.model_file import open_model
from ntransformer.program.batch import Batch, Capacity, Replay, SamplingParams, Span
from tests.models.programs import on_device
from tests.support.devices import Target
from tests.support.guessable import ALPHABET, write_guessable

pytestmark = pytest.mark.parametrize("target", [Target("cpu")], ids=["cpu"])

PROMPT, LENGTH, GUESSES, PAGES = b"Hello there", 200, 3, tuple(range(14))


@pytest.fixture
def generate(rig, tmp_path):
    def run(family="qwen35", fault=None):
        """The text, and how many guesses each pass accepted."""
        file = open_model(write_guessable(tmp_path / f"{fault}.gguf", family=family))
        capacity = Capacity(16, 16, 1, 224, len(PAGES), states=2, journal=GUESSES + 1)
        executor, step = on_device(rig, file, capacity)

        def best(tokens, start, nodes=0, draft=False, slot=0):
            parents = tuple(range(-1, nodes - 1)) or None
            span, rows = Span(tuple(tokens), start, PAGES, parents, slot), range(len(tokens))
            batch = Batch((span,), tuple(rows), (SamplingParams(),) * len(rows))
            return step(batch, draft).argmax(axis=1).tolist()

        text, accepted = [*PROMPT, best(PROMPT, 0)[-1]], []
        executor.copy_state(1, 0)
        while len(text) < LENGTH:
            start, chain = len(text) - 1, text[-1:]
            for guess in range(GUESSES):
                chain += best(chain[-1:], start + guess, guess + 1, True, int(fault == "stale"))
            drawn = best(chain, start, len(chain))
            accepted.append([*np.equal(chain[1:], drawn[:-1]), False].index(False))
            text += drawn[: accepted[-1] + 1]
            kept = len(chain) if fault == "no rollback" else accepted[-1] + 1
            executor.replay([Replay(0, tuple(range(kept)))])
        return bytes(text[len(PROMPT) : LENGTH]), np.array(accepted)

    return run


@pytest.mark.parametrize("family", ["qwen35", "qwen35moe"])
def test_the_head_guesses_well_and_lookup_cannot(generate, family):
    text, accepted = generate(family)
    assert 2 < accepted.mean() < 2.8
    assert set(accepted) == {0, 1, 2, 3}
    assert set(text) <= set(ALPHABET)
    # Lookup guesses what followed the last two tokens when they were last seen.
    seen = [text.rfind(text[at - 2 : at], 0, at - 1) for at in range(2, len(text))]
    assert (
        np.mean([at >= 0 and text[at + 2] == x for at, x in zip(seen, text[2:], strict=True)])
        < 0.25
    )


def test_a_wrong_rollback_or_a_wrong_hidden_state_shows(generate):
    text = generate()[0]
    assert generate(fault="no rollback")[0][:40] != text[:40]
    same, accepted = generate(fault="stale")
    assert same == text
    assert accepted.mean() < 0.5
