"""A prompt's state, read from one engine and written to another, gives the same text."""

import logging
import shutil
from functools import partial

import pytest

import ntransformer
from ntransformer.decoding.loop import Loop
from ntransformer.decoding.sequence import Request, Sequence
from ntransformer.engine import saved_prompts
from ntransformer.engine.prompt_file import PromptFile, Sizes
from ntransformer.engine.saved_prompts import SavedPrompts
from tests.runtime.test_exactness import cuda_targets, start
from tests.support.devices import Target
from tests.support.guessable import write_guessable
from tests.support.tiny import write_tiny

PROMPT = list(range(70))


@pytest.fixture(scope="module")
def path(tmp_path_factory, cache_home):
    return write_tiny(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture
def run(path, tmp_path):
    """Each call is a new load."""

    def run(prompt=PROMPT, save=False, model=path, **options):
        options = {"device": "cpu", "threads": 1, "prompt_cache": tmp_path / "kv"} | options
        with ntransformer.load(model, **options) as loaded:
            return loaded.generate(prompt, max_tokens=8, save_prompt=save)

    return run


@cuda_targets
def test_a_gpus_pages_come_back_bit_for_bit(tmp_path, target):
    path = write_tiny(tmp_path / "tiny.gguf")

    def logits(loop, prompt):
        sequence = Sequence(Request(prompt=prompt, max_tokens=0, logits_from=len(prompt) - 1), 48)
        rows = [update.logits for updates in loop.run([sequence]) for update in updates]
        return rows[-1].tobytes(), sequence.stats.cached_tokens

    outcomes = []
    for first in (True, False):
        runner = start(path, target, "V")
        loop = Loop(runner)
        store = SavedPrompts(tmp_path, "model", loop, Sizes(len(runner.read_page(0)), 0))
        # The second time, another prompt moves the pages to other places in the pool.
        logits(loop, PROMPT[:32] if first else [9] * 16)
        outcomes.append(logits(loop, PROMPT[:33]))
        store.save(PROMPT[:33])
        loop.close()
    assert outcomes[0] == outcomes[1] and outcomes[1][1] == 32


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_a_later_load_computes_only_what_differs(run, kv_type):
    first = run(save=True, kv_type=kv_type)
    again = run(kv_type=kv_type)
    assert (first.stats.cached_tokens, again.stats.cached_tokens) == (0, 64)
    assert again.tokens == first.tokens
    branch = PROMPT[:40] + [1] * 20
    result = run(branch, kv_type=kv_type)
    assert result.stats.cached_tokens == 32
    assert result.tokens == run(branch, kv_type=kv_type, prompt_cache=None).tokens


def test_pages_that_were_evicted_are_read_again(path, tmp_path):
    with ntransformer.load(path, device="cpu", threads=1, prompt_cache=tmp_path) as model:
        model.generate(PROMPT, max_tokens=1, save_prompt=True)
        model.generate([5] * 255, max_tokens=1)
        assert model.generate(PROMPT, max_tokens=1).stats.cached_tokens == 64


def test_another_model_or_kv_type_does_not_use_it(run, path, tmp_path, caplog):
    run(save=True, model=(model := shutil.copy(path, tmp_path / "m.gguf")))
    assert run(model=model, kv_type="q8_0").stats.cached_tokens == 0
    assert run(model=write_tiny(model, seed=1)).stats.cached_tokens == 0
    assert "was saved with this model" in caplog.text


@pytest.mark.parametrize(
    ("damage", "cached"),
    [
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), 48),
        (lambda data: data[:-1], 0),
        (lambda data: data[:9], 0),
        (lambda data: data[:8] + b"\x63" + data[9:], 0),
    ],
    ids=["flipped bit", "cut short", "no header", "later version"],
)
def test_a_damaged_file_costs_only_time(run, tmp_path, caplog, damage, cached):
    expected = run(save=True).tokens
    (file,) = (tmp_path / "kv").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    with caplog.at_level(logging.WARNING):
        result = run(save=True)
    assert (result.tokens, result.stats.cached_tokens) == (expected, cached)
    assert "Not using" in caplog.text
    assert run().stats.cached_tokens == 64


def test_a_longer_prompt_replaces_its_start_and_the_number_is_limited(run, tmp_path, monkeypatch):
    monkeypatch.setattr(saved_prompts, "MOST_PROMPTS", 1)
    for prompt in (PROMPT[:40], PROMPT, PROMPT[:20]):
        run(prompt, save=True)
    with pytest.raises(ntransformer.StorageError, match="already holds 1"):
        run([3] * 20, save=True)
    assert len(list((tmp_path / "kv").iterdir())) == 1


def test_saving_needs_a_folder(run, path):
    with pytest.raises(ntransformer.InputError, match="nowhere to save"):
        run(save=True, prompt_cache=None)
    with pytest.raises(ntransformer.StorageError, match="as a folder"):
        run(prompt_cache=path)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_hybrid_starts_from_the_last_checkpoint_that_it_shares(run, tmp_path, device):
    if device == "cuda":
        Target("gpu").open().close()
    model = write_guessable(tmp_path / "hybrid.gguf")
    run = partial(run, model=model, device=device, ctx_size=2048)
    prompt = [65 + n * n % 23 for n in range(1200)]
    first, again = run(prompt, save=True), run(prompt)
    assert (again.tokens, again.stats.cached_tokens) == (first.tokens, 1168)
    branch = run(prompt[:1100])
    assert branch.stats.cached_tokens == 1024
    assert branch.tokens == run(prompt[:1100], prompt_cache=None).tokens


@pytest.mark.parametrize(("damaged", "cached"), [(False, 1024), (True, 0)])
def test_a_hybrids_longer_prompt_inherits_the_checkpoints_of_the_file_that_it_replaces(
    run, tmp_path, damaged, cached
):
    run = partial(run, model=write_guessable(tmp_path / "hybrid.gguf"), ctx_size=2048, spec="off")
    prompt = [65 + n * n % 23 for n in range(1300)]
    run(prompt[:1200], save=True)
    if damaged:
        (file,) = (tmp_path / "kv").iterdir()
        data, saved = bytearray(file.read_bytes()), PromptFile.read(file, file.read_bytes()[12:44])
        data[-saved.sizes.checkpoint - 5] ^= 1
        file.write_bytes(data)
    assert run(prompt, save=True).stats.cached_tokens == 1168
    assert len(list((tmp_path / "kv").iterdir())) == 1
    branch = run(prompt[:1100])
    assert branch.stats.cached_tokens == cached
    assert branch.tokens == run(prompt[:1100], prompt_cache=None).tokens


@pytest.mark.parametrize(("family", "length"), [("llama", 15), ("qwen35", 64)])
def test_a_prompt_that_is_too_short_to_save_says_so(run, tmp_path, caplog, family, length):
    run(PROMPT[:length], save=True, model=write_tiny(tmp_path / "m.gguf", family=family))
    assert "was not saved" in caplog.text and not any((tmp_path / "kv").iterdir())


def test_a_damaged_checkpoint_costs_only_time(run, tmp_path, caplog):
    run = partial(run, model=write_tiny(tmp_path / "hybrid.gguf", family="qwen35"))
    expected = run(save=True).tokens
    (file,) = (tmp_path / "kv").iterdir()
    file.write_bytes(file.read_bytes()[:-4] + b"\1\2\3\4")
    result = run(save=True)
    assert (result.tokens, result.stats.cached_tokens) == (expected, 0)
    assert "it is damaged" in caplog.text
    assert run().stats.cached_tokens == 32


@pytest.mark.parametrize(("family", "cached"), [("qwen35", 32), ("glm4moe", 64)])
@pytest.mark.parametrize("specs", [("off", "mtp"), ("mtp", "off")])
def test_a_prompt_serves_with_and_without_the_draft_head(run, tmp_path, family, cached, specs):
    model = write_tiny(tmp_path / "m.gguf", family=family, head=True)
    first, again = (run(save=True, model=model, spec=spec, draft_nodes=3) for spec in specs)
    assert (again.tokens, again.stats.cached_tokens) == (first.tokens, cached)
