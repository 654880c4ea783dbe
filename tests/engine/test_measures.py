"""What `perplexity` scores and what `bench` times."""

import math

import numpy as np
import pytest

import ntransformer
from ntransformer.engine.loading import Source
from ntransformer.formats.synth.vocabulary import LLAMA3
from ntransformer.options.loading import Options
from ntransformer.runtime.runner import Runner
from ntransformer.tools import bench, perplexity
from tests.support.tiny import write_tiny


@pytest.fixture(scope="module")
def path(tmp_path_factory, cache_home):
    folder = tmp_path_factory.mktemp("model")
    return write_tiny(folder / "tiny.gguf", dialect=LLAMA3, vocabulary=600, context=1024)


@pytest.fixture
def batches(monkeypatch):
    seen, step = [], Runner.step
    monkeypatch.setattr(Runner, "step", lambda self, batch: seen.append(batch) or step(self, batch))
    return seen


def test_perplexity_scores_the_second_half_of_whole_chunks(path):
    text = " ".join(str(n * n) for n in range(200))
    with ntransformer.load(path, device="cpu") as model:
        tokens = model.tokenize(text)
        assert len(tokens) % 301 and len(tokens) > 903
        losses = []
        for start in (0, 301, 602):
            chunk = [tokens[0], *tokens[start + 1 : start + 301]]
            logits = model.logits(chunk).astype(np.float64)
            logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
            losses += [-logits[i, chunk[i + 1]] for i in range(150, 300)]
    score = perplexity.measure(Source(path), Options(device="cpu", ctx_size=301), text + "\n")
    assert (score.chunks, score.scored_tokens) == (3, 450)
    assert score.perplexity == pytest.approx(math.exp(np.mean(losses)), rel=1e-6)


@pytest.mark.parametrize("kept_bytes", [1, 1 << 30])
def test_a_lossy_mode_is_scored_against_the_exact_model(
    tmp_path, monkeypatch, kept_bytes, cache_home
):
    """With no room for the exact logits, the two models take turns for every chunk."""
    monkeypatch.setattr(perplexity, "KEPT_LOGIT_BYTES", kept_bytes)
    path, text = write_tiny(tmp_path / "m.gguf", layers=6), "".join(map(str, range(70)))
    found = []
    for threshold in (None, 0.1):
        with ntransformer.load(path, device="cpu", threads=1, early_exit=threshold) as model:
            tokens = model.tokenize(text)
            rows = np.concatenate([model.logits(tokens[i : i + 39])[20:] for i in (0, 40)])
            found.append(rows - np.logaddexp.reduce(rows.astype(np.float64), 1, keepdims=True))
    exact, lossy = found
    options = Options(device="cpu", threads=1, ctx_size=40, early_exit=0.1)
    score = perplexity.measure(Source(path), options, text, most_chunks=2)
    divergence = (np.exp(exact) * (exact - lossy)).sum(axis=1).mean()
    assert score.kl_divergence == pytest.approx(divergence, rel=0.01) and divergence > 0.01
    assert score.top1_agreement == (exact.argmax(axis=1) == lossy.argmax(axis=1)).mean() < 1
    unchanged = perplexity.measure(Source(path), options.exact(), text, most_chunks=2)
    assert score.exact_perplexity == unchanged.perplexity != score.perplexity


def test_a_text_shorter_than_a_chunk_is_refused(path):
    with pytest.raises(ntransformer.InputError, match=r"3 tokens.* 512"):
        perplexity.measure(Source(path), Options(device="cpu"), "?!")


def test_bench_times_fresh_tokens_at_the_depth_asked(path, batches):
    workload = bench.Workload(prompt_tokens=(40, 0), new_tokens=5, depths=(0, 64), repeat=2)
    report = bench.bench(Source(path), Options(device="cpu", threads=1), workload)
    tests = [(timing.kind, timing.tokens, timing.depth) for timing in report.timings]
    assert tests == [("prefill", 40, 0), ("decode", 5, 0), ("prefill", 40, 64), ("decode", 5, 64)]
    assert all(len(timing.runs) == 2 for timing in report.timings)
    prefills = [span for batch in batches for span in batch.spans if len(span.tokens) > 1]
    shapes = [(span.start, len(span.tokens)) for span in prefills]
    assert shapes == [(0, 40)] * 3 + [(0, 104), (64, 40), (64, 40)]
    assert len({span.tokens for span in prefills}) == 6


def test_perplexity_warns_once_however_often_it_loads(path, caplog, monkeypatch):
    monkeypatch.setattr(perplexity, "KEPT_LOGIT_BYTES", 1)
    options = Options(device="cpu", threads=1, ctx_size=16, ram="999TiB", early_exit=0.9)
    assert perplexity.measure(Source(path), options, "some words " * 40, most_chunks=2).chunks == 2
    assert [record.getMessage().split()[0] for record in caplog.records] == [
        "--ram",
        "--early-exit",
    ]


def test_every_timed_pass_of_a_parallel_decode_is_full(path, batches):
    workload = bench.Workload(prompt_tokens=(300,), new_tokens=6, repeat=1)
    report = bench.bench(Source(path), Options(device="cpu", threads=1, parallel=4), workload)
    assert report.timings[1].depth == 300
    for batch in batches[-6 - bench.LEAD_IN :]:
        assert batch.rows == len(batch.spans) == 4
        assert len({span.start for span in batch.spans}) == 1


def test_bench_times_rounds_of_the_full_depth_and_size(path, batches):
    options = Options(device="cpu", threads=1, draft_model=path, draft_k=3, draft_nodes=20)
    workload = bench.Workload(prompt_tokens=(0,), new_tokens=6, repeat=1, speculate=True)
    (timing,) = bench.bench(Source(path), options, workload).timings
    assert timing.rounds.drafted_tokens == 20 and 1 < timing.rounds.tokens <= 4
    assert 0 < timing.rounds.draft_seconds < timing.rounds.seconds
    verified = [batch for batch in batches if batch.outputs and not batch.ranked]
    assert {batch.rows for batch in verified} == {1, 21}
