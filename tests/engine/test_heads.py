"""Draft heads and hybrids, from the files and the options to the text."""

import json
from contextlib import closing
from weakref import ref

import pytest
from click.testing import CliRunner

import ntransformer
from ntransformer.cli.plan import plan as plan_command
from ntransformer.engine.loading import Source
from ntransformer.engine.wiring import plan_model, start
from ntransformer.errors import InputError, ModelError
from ntransformer.formats.gguf.model_file import ModelFile, open_model
from ntransformer.options.loading import Options
from ntransformer.planning.account import total
from ntransformer.planning.drafts import HeadDraft, ModelDraft, SelfDraft
from ntransformer.planning.placement import Tier
from ntransformer.program.batch import Batch, SamplingParams, Span
from ntransformer.storage.memory import HUGE_PAGE, HostBuffer
from tests.engine.test_drafts import streaming
from tests.engine.test_wiring import card, small_machine, warnings  # noqa: F401 - fixtures
from tests.runtime.test_exactness import assert_same_bits
from tests.support.tiny import WITH_HEADS, write_tiny

PROMPT, SMALL = [97, 98, 99, 100], {"device": "cpu", "threads": 1, "ctx_size": 48}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")

    def write(family="qwen35", **how):
        path = folder / f"{family}{''.join(f'-{key}{value}' for key, value in how.items())}.gguf"
        return path if path.exists() else write_tiny(path, family=family, **how)

    return write


def generate(path, options):
    with Source(path).load(options) as model:
        return model.generate(PROMPT, max_tokens=10, temperature=0), model.plan


def guess(path, **given):
    source, options = Source(path), Options(**SMALL, **given)
    with closing(start(source.file, options, draft_file=source.draft(options))) as runner:
        assert isinstance(runner.plan.draft, HeadDraft)
        runner.step(Batch((Span(tuple(PROMPT), 0, (0,)),)))
        runner.draft.step(Batch((Span((5,), 4, (0,), parents=(-1,)),), (0,), (SamplingParams(),)))
        return runner.logits(range(1))


@pytest.mark.parametrize("family", WITH_HEADS)
def test_a_side_file_guesses_as_the_head_in_the_file_does(tiny, family):
    expected, side = guess(tiny(family, head=True)), tiny(family, head="side")
    for head in ("absent", False):
        assert_same_bits(guess(tiny(family, head=head), draft_model=side), expected)


def test_a_side_file_wins_over_the_files_own_head(tiny):
    other = tiny(head="side", seed=1)
    found = guess(tiny(head=True), draft_model=other, spec="mtp")
    assert_same_bits(found, guess(tiny(head="absent"), draft_model=other))
    assert (found != guess(tiny(head=True))).any()


@pytest.mark.parametrize("spec", ["off", "lookup"])
def test_no_head_is_loaded_unless_it_will_be_used(tiny, spec):
    plan = plan_model(open_model(tiny(head=True)), Options(spec=spec, **SMALL))
    assert plan.draft is None and plan.placement.program.draft is None


@pytest.mark.parametrize(
    ("model", "draft", "spec", "error", "words"),
    [
        ({"head": "absent"}, None, "mtp", InputError, "needs a draft head.*--draft-model"),
        ({"family": "llama"}, None, "mtp", InputError, "needs a draft head"),
        ({"head": True}, {"head": True}, "mtp", InputError, "names a whole model"),
        ({"head": "side"}, None, "auto", ModelError, "only a draft head.*with -m"),
        ({"family": "llama"}, {"head": "side"}, "auto", ModelError, "'qwen35', and.*'llama'"),
        ({}, {"head": "side", "layers": 8}, "auto", ModelError, "layers = 8, and this one has"),
        ({}, {"head": "side", "width": 128}, "auto", ModelError, "width = 128"),
    ],
)
def test_a_head_that_cannot_be_had_is_named(tiny, model, draft, spec, error, words):
    with pytest.raises(error, match=words):
        ntransformer.load(tiny(**model), draft_model=draft and tiny(**draft), spec=spec, **SMALL)


def test_two_ways_to_draft_are_refused():
    with pytest.raises(InputError, match="--spec mtp and --self-spec"):
        Options(spec="mtp", self_spec=True)


def test_a_broken_head_stops_only_those_who_insist(tiny, caplog):
    whole = open_model(tiny(head=True))
    tensors = {name: each for name, each in whole.tensors.items() if "hnorm" not in name}
    file = ModelFile(whole.paths, whole.metadata, tensors)
    with closing(start(file, Options(**SMALL))) as runner:
        assert runner.draft is None
    assert ["hnorm" in text and "left out" in text for text in warnings(caplog)] == [True]
    with pytest.raises(ModelError, match="hnorm"):
        start(file, Options(spec="mtp", **SMALL))


def test_a_hybrid_may_draft_and_wins_over_the_head(tiny):
    options = Options(draft_model=tiny(), draft_nodes=3, **SMALL)
    result, plan = generate(tiny(head=True), options)
    assert isinstance(plan.draft, ModelDraft) and result.stats.accepted_tokens
    assert result.tokens == generate(tiny(head=True), Options(spec="off", **SMALL))[0].tokens


def test_a_hybrid_drafts_for_itself(tiny):
    path = tiny(head=True, layers=8)
    options = streaming(open_model(path), 0.8, self_spec=True, draft_nodes=3)
    result, plan = generate(path, options)
    assert isinstance(plan.draft, SelfDraft) and result.stats.accepted_tokens
    assert result.tokens == generate(path, Options(spec="off", **SMALL))[0].tokens


@pytest.mark.parametrize("mode", [{"skip_threshold": 0.01}, {"early_exit": 0.01}], ids=str)
def test_a_head_keeps_a_lossy_models_text(tiny, mode):
    path = tiny(head=True, layers=8)
    exact, lossy, (drafted, plan) = (
        generate(path, Options(**SMALL, **given))
        for given in ({"spec": "off"}, {"spec": "off", **mode}, {"draft_nodes": 3, **mode})
    )
    assert isinstance(plan.draft, HeadDraft) and drafted.stats.drafted_tokens
    assert drafted.tokens == lossy[0].tokens != exact[0].tokens


def test_requantizing_leaves_the_head_and_the_output_matrix_as_they_are(tiny):
    path, side = tiny(head="absent", layers=8), tiny(head="side", layers=8)
    given = {"draft_model": side, "requant_q4k": True, "draft_nodes": 3}
    options = streaming(open_model(path), 0.5, "cpu", open_model(side), **given)
    result, plan = generate(path, options)
    assert "cuts" in plan.losses[0] and plan.disk_bytes and result.stats.drafted_tokens
    assert all(" as " not in matrix.name for matrix in plan.placement.draft_matrices)


@pytest.mark.parametrize("family", WITH_HEADS)
def test_a_run_allocates_what_the_account_says(tiny, card, family, monkeypatch):  # noqa: F811
    file, options = open_model(tiny(family, head=True)), {"spec": "mtp", "ctx_size": 16}
    whole = plan_model(file, Options(**options))
    vram = total(whole.account, Tier.VRAM) - whole.vram_bytes // 3
    options |= {"vram": vram, "cpu_assist": "on"}
    plan_model(file, Options(**options))  # Measures the rates, in memory of its own.
    buffers, create = [], HostBuffer.__init__
    monkeypatch.setattr(
        HostBuffer,
        "__init__",
        lambda self, n: create(self, n) or buffers.append(ref(self.array.base)),
    )
    with closing(start(file, Options(**options))) as runner:
        lines = [line for line in runner.plan.account if line.item != "driver"]
        used = sum(n for address, n in card.allocations.items() if address not in card.mapped)
        assert 0 <= total(lines, Tier.VRAM) - used < 16 << 10
        used = sum(held.nbytes - HUGE_PAGE for buffer in buffers if (held := buffer()) is not None)
        assert 0.7 < used / total(lines, Tier.RAM) <= 1 and runner.plan.mailbox_rows
        assert runner.plan.placement.passing_vram


def test_plan_shows_the_head_and_the_states(tiny):
    def plan(*flags):
        words = ["-m", str(tiny(head=True)), "--vram", "1GiB", "--spec", "mtp", *flags]
        return CliRunner().invoke(plan_command, words, catch_exceptions=False).stdout

    text, found = plan(), json.loads(plan("--json"))
    assert "\nmtp        V\n" in text and "The draft head (MTP) is resident" in text
    assert f"{found['states']} live" in text and f"{found['checkpoints']} in RAM" in text
    assert found["draft"] == "head" and found["draft_bytes"] and found["journal_rows"]
    assert found["memory"]["ram"]["checkpoints"] and found["memory"]["vram"]["states"]
    assert found["predicted_full_context_tok_s"] < found["predicted_decode_tok_s"]
