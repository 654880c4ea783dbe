"""Every source of drafts gives the plain text, through the public API and the real kernels."""

import os
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ntransformer
from ntransformer.compression.calibration_text import TEXT
from ntransformer.engine.loading import Source
from ntransformer.engine.wiring import plan_model, start
from ntransformer.formats.synth.vocabulary import LLAMA3
from ntransformer.options.loading import Options
from ntransformer.program.batch import Batch, SamplingParams, Span
from ntransformer.sources.checkpoints import convert_checkpoint
from tests.engine.test_drafts import device, small_machine  # noqa: F401 - fixtures
from tests.runtime.test_exactness import assert_same_bits
from tests.support.tiny import write_tiny

# ruff: noqa: F811 - the fixtures' names are arguments too

SOURCES = ("lookup", "draft", "self")


def load(path, share=None, device="cpu", **given):
    """With memory for that share of the weights, beside all else."""
    source = Source(path)
    options = Options(device=device, ctx_size=256, threads=1, cpu_assist="off", **given)
    if share:
        whole = plan_model(source.file, options, draft_file=source.draft(options))
        placement = whole.placement
        room = placement.budget.vram_overhead + placement.workspace + whole.draft_bytes
        room += int(share * (whole.vram_bytes + whole.ram_bytes))
        options = replace(options, **{"ram" if device == "cpu" else "vram": room})
    return source.load(options)


def speculating(source, path, draft, **given):
    flags = {
        "lookup": {"spec": "lookup"},
        "draft": {"draft_model": draft},
        "self": {"self_spec": True},
    }
    return load(path, 0.85, **flags[source], **given)


def outcome(result):
    return result.tokens, result.text, result.finish_reason


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A model, and the same cut short by a layer, which drafts well enough to be accepted."""
    folder = tmp_path_factory.mktemp("speculative")
    return write_tiny(folder / "model.gguf", layers=5), write_tiny(folder / "draft.gguf", layers=4)


SAMPLING = st.fixed_dictionaries(
    {
        "max_tokens": st.integers(2, 20),
        "temperature": st.sampled_from([0, 0.7, 1.5]),
        "top_k": st.sampled_from([0, 3, 40]),
        "top_p": st.sampled_from([0.5, 1]),
        "min_p": st.sampled_from([0, 0.1]),
        "repeat_penalty": st.sampled_from([1, 1.3]),
        "seed": st.integers(0, 2**32),
    }
)


@pytest.mark.parametrize("nodes", [None, 7])
@pytest.mark.parametrize("source", SOURCES)
def test_any_sampling_and_stop_string_give_the_plain_text(tiny, source, nodes):
    accepted = 0

    @settings(
        max_examples=12, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
    )
    @given(st.lists(st.integers(97, 100), min_size=1, max_size=20), SAMPLING, st.integers(0, 20))
    def check(start, sampling, stop_at):
        nonlocal accepted
        # With a reply of its own in the prompt, lookup has something to find.
        prompt = start + plain.generate(start, max_tokens=12, temperature=0).tokens + start
        expected = plain.generate(prompt, **sampling)
        result = model.generate(prompt, **sampling)
        assert outcome(result) == outcome(expected)
        stats = result.stats
        assert stats.decode_tokens == stats.decode_passes + stats.accepted_tokens
        accepted += stats.accepted_tokens
        if stop := expected.text[stop_at : stop_at + 2]:
            ours, theirs = (m.generate(prompt, stop=stop, **sampling) for m in (model, plain))
            assert outcome(ours) == outcome(theirs)

    with (
        load(tiny[0], spec="off") as plain,
        speculating(source, *tiny, draft_nodes=nodes, draft_k=3) as model,
    ):
        check()
    assert accepted or nodes is None


@pytest.mark.parametrize("vocabulary", [290, 310])
def test_a_draft_may_pad_its_vocabulary_differently(tiny, tmp_path, vocabulary):
    draft = write_tiny(tmp_path / "draft.gguf", layers=1, vocabulary=vocabulary)
    sampling = {"max_tokens": 30, "temperature": 2, "top_k": 0, "repeat_penalty": 1.1}
    with (
        load(tiny[0], spec="off") as plain,
        load(tiny[0], draft_model=draft, draft_nodes=32, draft_k=2) as model,
    ):
        found, expected = (each.generate([295, 299, 7], **sampling) for each in (model, plain))
    assert outcome(found) == outcome(expected) and found.stats.drafted_tokens


@pytest.mark.parametrize(
    ("differing", "fault"),
    [({"vocabulary": 400}, "has 400 tokens"), ({"dialect": LLAMA3, "vocabulary": 600}, "600")],
)
def test_a_draft_with_another_vocabulary_is_refused(tiny, tmp_path, differing, fault):
    draft = write_tiny(tmp_path / "draft.gguf", layers=1, **differing)
    with pytest.raises(ntransformer.ModelError, match=f"cannot draft for model.gguf.*{fault}"):
        ntransformer.load(tiny[0], draft_model=draft)


def test_a_draft_that_numbers_its_tokens_otherwise_is_refused(tiny, tmp_path):
    tokens = list(Source(tiny[0]).file.metadata["tokenizer.ggml.tokens"])
    tokens[97:99] = tokens[98], tokens[97]
    draft = write_tiny(tmp_path / "d.gguf", layers=1, metadata={"tokenizer.ggml.tokens": tokens})
    with pytest.raises(
        ntransformer.ModelError, match="its token 97 is 'b', and the model's is 'a'"
    ):
        ntransformer.load(tiny[0], draft_model=draft)


@pytest.mark.parametrize(("share", "warned"), [(0.85, False), (0.5, True)])
def test_a_self_draft_that_lacks_room_is_warned_of(tiny, caplog, share, warned):
    with load(tiny[0], share, self_spec=True) as model:
        assert bool(model.plan.draft.dropped) == warned == ("guess poorly" in caplog.text)


def tree_and_path_logits(path, device, prompt, nodes):
    """Each node of a tree of the model's own best tokens, all in one pass and a row at a time.

    A last row follows the path of the last node, once that has been committed.
    """
    rng, pages, first = np.random.default_rng(0), tuple(range(32))[::-1], len(prompt) - 1
    options = Options(device=device, ctx_size=512, cpu_assist="off", draft_nodes=nodes, threads=1)
    with closing(start(Source(path).file, options)) as runner:

        def step(span):
            rows = len(span.tokens)
            runner.step(Batch((span,), tuple(range(rows)), (SamplingParams(),) * rows))
            return runner.logits(range(rows))

        runner.step(Batch((Span(tuple(prompt[:first]), 0, pages),)))
        tokens, parents, line = [prompt[-1]], [-1], [0]
        alone = [step(Span((prompt[-1],), first, pages))]
        for node in range(1, nodes + 1):
            if len(line) > 16 or node % 5 == 0:
                del line[rng.integers(1, len(line)) :]
            tokens.append(int(np.argsort(-alone[line[-1]][0])[parents.count(line[-1])]))
            parents.append(line[-1])
            alone.append(step(Span((tokens[-1],), first + len(line), pages)))
            line.append(node)
        after = Span((int(alone[-1].argmax()),), first + len(line), pages)
        alone.append(step(after))

        tree = Span(tuple(tokens), first, pages, tuple(parents))
        together = step(tree)
        runner.move_kv([(tree.slot(first + n), tree.slot(first + d)) for d, n in enumerate(line)])
        return np.concatenate([together, step(after)]), np.concatenate(alone)


def assert_within_tolerance(found, expected):
    """Mean KL divergence 0.005 and top-1 agreement 96%."""
    p, q = (
        x - np.logaddexp.reduce(x, axis=1, keepdims=True)
        for x in map(np.float64, (expected, found))
    )
    divergence = (np.exp(p) * (p - q)).sum(axis=1).mean()
    agreement = (p.argmax(axis=1) == q.argmax(axis=1)).mean()
    print(f"{len(p)} rows: KL divergence {divergence:.5f}, top-1 agreement {agreement:.1%}")
    assert divergence <= 0.005 and agreement >= 0.96


def test_a_trees_logits_are_those_of_its_paths(tmp_path, device, request):
    nodes, layers = (6, 1) if "emulated" in request.node.name else (256, 2)
    path = write_tiny(tmp_path / "m.gguf", layers=layers, context=512)
    check = assert_same_bits if device == "cpu" else assert_within_tolerance
    check(*tree_and_path_logits(path, device, list(range(90, 105)), nodes))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["gpu"], indirect=True)
@pytest.mark.parametrize("source", SOURCES)
def test_a_gpu_runs_whole_rounds(tiny, device, source):
    """Tokens may differ at near-ties, so each is judged by the logits of its own prefix."""
    with speculating(source, *tiny, device=device, draft_nodes=64, draft_k=6) as model:
        prompt = [97, 98, *model.generate([97, 98], max_tokens=12, temperature=0).tokens, 97, 98]
        result = model.generate(prompt, max_tokens=60, temperature=0)
        logits = model.logits(prompt + result.tokens[:-1])[len(prompt) - 1 :]
    assert (logits.max(axis=1) - logits[range(60), result.tokens]).max() < 0.5
    assert result.stats.accepted_tokens


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory, cache_home):
    """At Q8_0, and at Q4_0 as its draft. Offline, SMOLLM2_GGUFS names the two, with a colon."""
    if given := os.environ.get("SMOLLM2_GGUFS"):
        return given.split(":")
    folder = tmp_path_factory.mktemp("smollm2")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return [convert_checkpoint(name, folder / f"{type}.gguf", type) for type in ("q8_0", "q4_0")]


@pytest.mark.oracle
@pytest.mark.parametrize("source", SOURCES)
def test_a_real_model_gives_the_plain_text(smollm2, source):
    chat = [{"role": "user", "content": "Repeat three times: the red fox ran over the old bridge."}]
    with (
        load(smollm2[0], spec="off") as plain,
        speculating(source, *smollm2, draft_nodes=8, draft_k=4) as model,
    ):
        for sampling in ({"temperature": 0}, {"seed": 7, "repeat_penalty": 1.1}):
            found, expected = (m.chat(chat, max_tokens=24, **sampling) for m in (model, plain))
            assert outcome(found) == outcome(expected)
            assert found.stats.accepted_tokens


@pytest.mark.oracle
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
)
def test_a_real_models_tree_logits_are_those_of_its_paths(smollm2, device):
    text = Source(smollm2[0]).prompter(pre=None).tokenizer.encode(TEXT)
    if device == "cpu":
        assert_same_bits(*tree_and_path_logits(smollm2[0], device, text[:70], 32))
        return
    # One tree's share of top tokens is uncertain by more than a point, so eight are pooled.
    trees = [tree_and_path_logits(smollm2[0], device, text[:n], 256) for n in range(70, 150, 10)]
    assert_within_tolerance(*map(np.concatenate, zip(*trees, strict=True)))
