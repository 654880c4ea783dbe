"""`--draft-model auto`, and the advice to use it. The rates are made up, and the hub is a mock."""

import json
import logging
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from huggingface_hub import constants

import ntransformer
from ntransformer.cli.generate import generate
from ntransformer.cli.plan import plan as plan_command
from ntransformer.engine import draft_search
from ntransformer.engine.draft_advice import advise, advise_once
from ntransformer.engine.draft_search import drafts_on_disk, nbytes
from ntransformer.engine.loading import Source
from ntransformer.engine.wiring import plan_model
from ntransformer.errors import BudgetError, InputError
from ntransformer.formats.architectures.shape import Shape
from ntransformer.formats.gguf.model_file import ModelFile, open_model
from ntransformer.formats.quant import F32, Q4_0
from ntransformer.formats.synth.shapes import describe
from ntransformer.formats.synth.vocabulary import CHATML
from ntransformer.hardware.machine import Machine
from ntransformer.models import trace
from ntransformer.options.loading import Options
from ntransformer.planning import draft_worth, planner
from ntransformer.planning.rates import Rates
from ntransformer.sources import known_drafts, ollama
from ntransformer.sources.known_drafts import KNOWN_DRAFTS, KnownDraft, known_draft
from ntransformer.sources.store import models_folder
from tests.engine.test_drafts import streaming
from tests.sources.mock_hub import hub  # noqa: F401 - a fixture
from tests.support.tiny import write_tiny

REPO = "someone/Tiny-GGUF"
NAME = f"hf:{REPO}:Q8_0"
DRAFT = {"layers": 1, "tied": True}
SHAPE = Shape(1, 256, 512, 4, 2, 64, vocabulary=300, context=256, tied=True)
RATES = Rates(disk=1e8, ram=2e10, cpu=1e10, cpu_many=2e9)


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path, hub, every_draft_is_loaded):  # noqa: F811
    monkeypatch.setattr(planner, "objection", draft_worth.objection)
    monkeypatch.setattr(Machine, "rates", lambda *_, **__: RATES)
    monkeypatch.setattr(ollama, "STORES", ())
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "models/model.gguf", layers=12)


@pytest.fixture
def published(hub, monkeypatch, tmp_path):  # noqa: F811
    known = KnownDraft(REPO, "Q8_0", SHAPE, ("llama",))
    monkeypatch.setattr(known_drafts, "KNOWN_DRAFTS", (known,))
    hub.repo = REPO
    hub.files = {"tiny-Q8_0.gguf": write(tmp_path / "published/d.gguf", **DRAFT).read_bytes()}
    return hub


def write(path, **how):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_tiny(path, **how)


def tight(model, share=0.5, **given):
    return replace(streaming(open_model(model), share), **given)


def load(model, share=0.5, **given):
    options = tight(model, share)
    given = {"ram": options.ram, "ctx_size": options.ctx_size, "draft_model": "auto"} | given
    with ntransformer.load(model, device="cpu", threads=1, **given) as loaded:
        return loaded.plan, loaded.generate([97, 98], max_tokens=6, temperature=0).tokens


def chosen(model, share=0.5, **given):
    file = Source(model).draft(tight(model, share, draft_model="auto", **given))
    return file and file.paths[0]


def run(command, model, *more, share=0.5):
    options = tight(model, share)
    words = ["-m", model, "--device", "cpu", "--ram", f"{options.ram}b", "-c", options.ctx_size]
    logger = logging.getLogger("ntransformer")
    handlers, level = logger.handlers, logger.level
    try:
        words += ["--threads", 1, *more]
        return CliRunner().invoke(command, list(map(str, words)), catch_exceptions=False)
    finally:
        logger.handlers = handlers
        logger.setLevel(level)


def warned(caplog):
    """That a model streams is told at every load, whatever becomes of its draft."""
    lines = (record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)
    return [line for line in lines if "stream from the disk, for about" not in line]


def test_a_draft_beside_the_model_is_taken_and_changes_no_token(model, published, caplog):
    write(model.with_name("small.gguf"), **DRAFT)
    plan, tokens = load(model)
    assert plan.draft.kind == "model" and not published.fetched and not warned(caplog)
    assert tokens == load(model, draft_model=None, spec="off")[1]


@pytest.mark.parametrize("place", ["ours", "hub"])
def test_the_caches_are_searched(model, place):
    folder = {
        "ours": models_folder() / "hf/a/b",
        "hub": Path(constants.HF_HUB_CACHE) / "models--a--b/snapshots/1/Q8_0",
    }[place]
    assert chosen(model) is None
    draft = write(folder / "d.gguf", **DRAFT)
    assert chosen(model) == draft


def test_ollamas_store_is_searched(model, tmp_path, monkeypatch):
    store, digest = tmp_path / "store", "a" * 64
    write(store / f"blobs/sha256-{digest}", **DRAFT)
    (folder := store / "manifests/registry.ollama.ai/library/tiny").mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    (folder / "1b").write_text(json.dumps({"layers": [layer]}))
    (folder / "0b").write_text("damaged")
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    assert load(model)[0].draft.kind == "model"
    assert "--draft-model auto takes ollama:tiny:1b" in run(plan_command, model).stdout


def test_unsuitable_files_are_passed_over(model):
    def beside(name, **how):
        return write(model.with_name(f"{name}.gguf"), **(DRAFT | how))

    tokens = list(open_model(model).metadata["tokenizer.ggml.tokens"])
    tokens[270], tokens[271] = tokens[271], tokens[270]
    beside("other-tokens", metadata={"tokenizer.ggml.tokens": tokens})
    beside("more-tokens", vocabulary=400)
    beside("no-tokens", metadata={"tokenizer.ggml.tokens": None})
    beside("unsupported", metadata={"general.architecture": "gemma3"})
    beside("embeddings", metadata={"llama.pooling_type": 3})
    beside("untraceable", metadata={"llama.block_count": 2})
    beside("large", layers=6)
    beside("head", family="qwen35", layers=2, head="side")
    cut = beside("cut")
    cut.write_bytes(cut.read_bytes()[:-4096])
    model.with_name("empty.gguf").touch()
    model.with_name("folder.gguf").mkdir()
    model.with_name("dangling.gguf").symlink_to("nowhere")
    model.with_name("alias.gguf").symlink_to(model)
    assert chosen(model) is None
    good = beside("good", layers=2)
    assert chosen(model) == good


def test_the_model_at_fewer_bits_is_no_draft(tmp_path):
    model = open_model(write(tmp_path / "f32.gguf", type=F32))
    assert nbytes(open_model(write(tmp_path / "q4.gguf", type=Q4_0))) < nbytes(model) / 4
    assert drafts_on_disk(model, None) == []


def test_the_header_of_another_size_of_vocabulary_is_not_parsed(model, monkeypatch):
    write(model.with_name("other.gguf"), vocabulary=400, **DRAFT)
    same, opened = write(model.with_name("same.gguf"), **DRAFT), []
    monkeypatch.setattr(draft_search, "open_model", lambda p: opened.append(p) or open_model(p))
    assert chosen(model) == same and opened == [same]


def test_the_models_own_family_comes_before_a_smaller_draft(model):
    write(model.with_name("qwen.gguf"), family="qwen3", **DRAFT)
    write(model.with_name("larger.gguf"), layers=3)
    own = write(model.with_name("own.gguf"), layers=2)
    assert chosen(model) == own


@pytest.mark.parametrize(("share", "spec"), [(0.6, "auto"), (0.6, "mtp"), (2, "auto")])
def test_a_side_file_wins(tmp_path, share, spec):
    how = {"family": "qwen35", "layers": 12}
    model = write(tmp_path / "model.gguf", head="absent", **how)
    write(tmp_path / "small.gguf", **DRAFT)
    write(tmp_path / "mtp-other.gguf", family="qwen35", head="side")
    side = write(tmp_path / "MTP/head.gguf", head="side", **how)
    assert chosen(model, share, spec=spec) == side
    assert load(model, share, spec=spec)[0].draft.kind == "head"


def test_spec_mtp_takes_no_whole_model(model, published):
    write(model.with_name("small.gguf"), **DRAFT)
    with pytest.raises(InputError, match="needs a draft head"):
        load(model, spec="mtp")
    assert not published.fetched


def test_a_file_named_auto_is_that_file_and_a_plain_folder_is_not(model, tmp_path):
    small = write(model.with_name("small.gguf"), **DRAFT)
    (tmp_path / "auto").mkdir()
    assert chosen(model) == small
    (tmp_path / "auto").rmdir()
    named = write(tmp_path / "auto", layers=2)
    assert chosen(model) == named
    assert f"--draft-model {shlex.quote(str(small))} takes" in run(plan_command, model).stdout


def test_the_known_draft_is_fetched_once(model, published):
    assert load(model)[0].draft.kind == "model" and "tiny-Q8_0.gguf" in published.fetched
    published.fetched.clear()
    assert load(model)[0].draft.kind == "model" and not published.fetched


def test_a_failed_fetch_is_tried_once_and_the_server_starts_without(model, published, caplog):
    published.refusal = (403, "")
    source = Source(model)
    with source.load(source.for_server(tight(model, draft_model="auto"))) as loaded:
        assert loaded.plan.draft is None
    [cause] = [line for line in warned(caplog) if "without a draft" in line]
    assert f"Cannot download {REPO}" in cause and "403" in cause


def test_a_fetched_draft_with_other_tokens_is_not_used(model, published, tmp_path, caplog):
    other = write(tmp_path / "published/d.gguf", vocabulary=400, **DRAFT)
    published.files["tiny-Q8_0.gguf"] = other.read_bytes()
    assert load(model)[0].draft is None and "has 400 tokens" in warned(caplog)[-1]


def test_with_no_known_draft_the_run_goes_on(model, caplog):
    assert load(model)[0].draft is None
    [line] = warned(caplog)
    assert "none is known" in line


def test_a_resident_model_fetches_nothing_unless_trees_are_insisted_on(model, published, caplog):
    assert load(model, 2)[0].draft is None and not published.fetched
    [line] = warned(caplog)
    assert "resident" in line
    assert load(model, 2, draft_nodes=4)[0].draft.kind == "model"


def test_a_model_with_a_head_keeps_it(tmp_path, published, caplog):
    model = write(tmp_path / "model.gguf", family="qwen35", layers=12, head=True)
    write(tmp_path / "small.gguf", **DRAFT)
    assert load(model, 0.6)[0].draft.kind == "head" and not published.fetched
    [line] = warned(caplog)
    assert "draft head of its own" in line
    assert "Tip" not in run(plan_command, model, share=0.6).stdout


def test_a_draft_with_no_room_is_neither_fetched_nor_advised(model, published, caplog):
    with pytest.raises(BudgetError) as refusal:
        load(model, ram=1 << 10)
    least = str(refusal.value).partition("--ram ")[2].partition(".")[0]
    large = KnownDraft(REPO, "Q8_0", replace(SHAPE, layers=4), ("llama",))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(known_drafts, "KNOWN_DRAFTS", (large,))
        plan = load(model, ram=least)[0]
        assert plan.draft is None and not published.fetched and "no room" in warned(caplog)[-1]
        assert advise(open_model(model), tight(model, ram=least), plan) is None


def test_plan_projects_what_the_draft_then_gives_and_fetches_nothing(model, published):
    plain = json.loads(run(plan_command, model, "--json").stdout)
    tip = plain["suggested_draft"]
    assert (tip["model"], tip["on_disk"], tip["flags"]) == (NAME, False, "--draft-model auto")
    text = run(plan_command, model).stdout
    assert f"--draft-model auto fetches {NAME}" in text and "(a projection)" in text
    assert not published.fetched

    drafted = json.loads(run(plan_command, model, "--json", *tip["flags"].split()).stdout)
    speed = drafted["predicted_round"]["tok_s"]
    # An outline has no offsets, so it lacks their padding, which shows in a draft this small.
    assert tip["projected_tok_s"] == pytest.approx(speed, rel=0.02)
    assert tip["projected_gain"] == tip["projected_tok_s"] / plain["predicted_decode_tok_s"]
    assert drafted["suggested_draft"] is None
    assert published.sent["tiny-Q8_0.gguf"] < len(published.files["tiny-Q8_0.gguf"]) / 4
    load(model)
    assert json.loads(run(plan_command, model, "--json").stdout)["suggested_draft"]["on_disk"]


def test_plan_chooses_for_the_machine_that_it_is_asked_about(model, published, monkeypatch):
    monkeypatch.setattr("ntransformer.engine.wiring._open_gpu", lambda *_, **__: None)
    monkeypatch.setattr(Machine, "rates", lambda *_, **__: replace(RATES, vram=1e12, link=1e8))
    write(model.with_name("small.gguf"), **DRAFT)
    card = ("--device", "auto", "--cpu-assist", "off", "--ram", "1GiB", "-c", "256")
    whole = json.loads(run(plan_command, model, *card, "--vram", "8GiB", "--json").stdout)
    vram = sum(whole["memory"]["vram"].values()) - whole["vram_bytes"] // 3
    text = run(plan_command, model, *card, "--vram", f"{vram}b", "--draft-model", "auto").stdout
    assert "with small.gguf" in text


@pytest.mark.parametrize(
    ("share", "flags"), [(2, ()), (0.5, ("--spec", "off")), (0.5, ("--self-spec",))]
)
def test_no_advice_where_none_is_wanted(model, published, share, flags):
    assert "Tip" not in run(plan_command, model, *flags, share=share).stdout


def test_advice_under_lookup_turns_drafts_on(model, published):
    assert "--draft-model auto --spec auto" in run(plan_command, model, "--spec", "lookup").stdout


def test_only_the_first_run_that_is_not_quiet_advises(model, published):
    prompt = ("-p", "a", "-n", 2)
    assert "Tip" not in run(generate, model, *prompt, "-q").stderr
    first = run(generate, model, *prompt)
    lines = first.stderr.splitlines()
    assert any(line.startswith(f"Tip: --draft-model auto fetches {NAME}") for line in lines)
    assert lines[-1].startswith("Decode:") and "Tip" not in first.stdout
    assert "Tip" not in run(generate, model, *prompt, share=0.6).stderr
    assert "Tip" in run(plan_command, model).stdout and not published.fetched


def test_a_fruitless_search_is_repeated_only_for_another_budget(model):
    def advised(share):
        file, options = open_model(model), tight(model, share)
        return advise_once(file, options, plan_model(file, options))

    assert advised(0.5) is None
    write(model.with_name("small.gguf"), **DRAFT)
    assert advised(0.5) is None and advised(0.6).on_disk


def test_advice_measures_nothing_and_needs_no_cache(model, published, monkeypatch, tmp_path):
    file, options = open_model(model), tight(model)
    plan = plan_model(file, options)
    monkeypatch.setattr(Machine, "rates", lambda *_, **__: pytest.fail("measured"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(model))
    assert advise_once(file, options, plan).draft.name == NAME


def test_a_70b_on_a_desktop_is_told_of_the_1b(tmp_path, monkeypatch):
    rates = Rates(vram=850e9, link=26e9, ram=50e9, cpu=40e9, cpu_many=8e9)
    monkeypatch.setattr("ntransformer.engine.wiring._open_gpu", lambda *_, **__: None)
    monkeypatch.setattr(Machine, "rates", lambda *_, **__: rates)
    big = describe("llama-70b", "q4_k_m")
    file = ModelFile((tmp_path / "70b.gguf",), big.metadata, big.tensors)
    options = Options(vram="23GiB", ram="42GiB")
    draft = advise(file, options, plan_model(file, options)).draft
    assert "Llama-3.2-1B" in draft.name and draft.gain > 2


@pytest.mark.parametrize("known", KNOWN_DRAFTS, ids=lambda known: known.repo)
def test_every_known_draft_can_be_planned_and_is_documented(known):
    outline = known.outline()
    assert trace(outline.metadata, outline.tensors)[1].table.rows == known.shape.vocabulary
    assert f"`{known.name}`" in (Path(__file__).parents[2] / "docs/speculation.md").read_text()


@pytest.mark.parametrize(
    ("architecture", "tokens", "pre", "name", "expected"),
    [
        ("llama", 128_256, "llama-bpe", "", "Llama-3.2-1B"),
        ("llama", 131_072, "tekken", "", "Ministral"),
        ("llama", 49_152, CHATML.pre_tokenizer, "", "SmolLM2"),
        ("llama", 49_152, "refact", "Granite Code", None),
        ("llama", 32_000, "default", "Mistral 7B", None),
        ("qwen2", 152_064, "qwen2", "Qwen2.5 72B Instruct", "Qwen2.5-0.5B"),
        ("qwen2", 152_064, "qwen2", "Qwen2.5 Coder 32B Instruct", "Qwen2.5-Coder"),
        ("qwen3moe", 151_936, "qwen2", "Qwen3 Coder", "Qwen3-0.6B"),
        ("qwen35", 248_320, "qwen35", "", "Qwen3.5-0.8B"),
        ("granite", 49_159, "refact", "", "granite-3.1"),
        ("gpt-oss", 201_088, "gpt-4o", "", None),
    ],
)
def test_a_header_leads_to_its_familys_draft(architecture, tokens, pre, name, expected):
    found = known_draft(
        {
            "general.architecture": architecture,
            "general.name": name,
            "tokenizer.ggml.pre": pre,
            "tokenizer.ggml.tokens": ["a"] * tokens,
        }
    )
    assert expected in found.repo if expected else found is None
