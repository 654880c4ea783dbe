"""The context that a model gets, and what its state costs."""

import json
import logging
import random
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import ntransformer
from ntransformer.cache.state import SequenceState
from ntransformer.decoding.crowd import Crowd
from ntransformer.engine import idle_prompts
from ntransformer.options.loading import Options
from ntransformer.planning.planner import plan
from tests.planning.models import described, hardware, with_draft_model
from tests.support.tiny import write_tiny

SMALL = {"width": 64, "heads": 2, "kv_heads": 1, "ffn": 64, "expert_ffn": 64, "context": 40_000}
WINDOW, PATTERN = "llama.attention.sliding_window", "llama.attention.sliding_window_pattern"
FAMILIES = {
    "dense": {},
    "windowed": {"family": "gpt-oss"},
    "hybrid": {"family": "qwen35"},
    "hybrid with windows": {"family": "inkling2_loop"},
}
CPU = {"device": "cpu", "threads": 1, "spec": "off"}


def text(seed, length):
    return random.Random(seed).choices(range(256), k=length)


def state_bytes(model):
    runner = model._loop._stepper
    return runner.room.pager.in_use * runner.executor.pages.layout.nbytes


def test_the_context_is_the_models_own_and_is_announced(tmp_path, cache_home, caplog):
    path = write_tiny(tmp_path / "m.gguf", **SMALL)
    with caplog.at_level(logging.INFO, "ntransformer"), ntransformer.load(path, **CPU) as model:
        assert "Context: 40,000 tokens." in caplog.text and state_bytes(model) == 0
        assert len(model.generate(text(0, 5000), max_tokens=2, temperature=0).tokens) == 2
        assert state_bytes(model) == pytest.approx(model.plan.kv_bytes * 5000 / 40_000, rel=0.01)


def test_a_context_that_memory_limits_can_be_filled(tmp_path, cache_home, caplog):
    path = write_tiny(tmp_path / "m.gguf", **SMALL | {"ffn": 1024, "kv_heads": 2})
    with (
        caplog.at_level(logging.INFO, "ntransformer"),
        ntransformer.load(path, ram="8MiB", **CPU) as model,
    ):
        context = model.plan.placement.capacity.context
        assert f"Context: {context:,} tokens, all that memory holds of 40,000." in caplog.text
        assert model.generate(text(0, context - 1), max_tokens=1).finish_reason == "length"
        with pytest.raises(ntransformer.ContextError):
            model.generate(text(0, context))


@pytest.mark.parametrize(
    ("window", "pattern", "layers"), [(128, 2, 2), (1024, 6, 6), (4096, None, 1)]
)
@pytest.mark.slow
def test_windows_hold_little_more_than_they_need(tmp_path, cache_home, window, pattern, layers):
    metadata = {WINDOW: window, PATTERN: pattern}
    path = write_tiny(tmp_path / "m.gguf", layers=layers, metadata=metadata, **SMALL)
    full = layers // pattern if pattern else 0
    need = 128 * (full * 32_768 + (layers - full) * window)
    with ntransformer.load(path, ctx_size=32_768, **CPU) as model:
        first = model.generate(prompt := text(0, 32_500), max_tokens=100, temperature=0)
        assert need * 0.98 <= state_bytes(model) <= 1.2 * need >= model.plan.kv_bytes
        for turn in (prompt + first.tokens + [1] * 50, prompt[:-20] + [1] * 50):
            assert model.generate(turn, max_tokens=1).stats.cached_tokens >= len(turn) - 70
        assert state_bytes(model) <= 1.2 * need


def test_a_windowed_model_resumes_at_a_fork_and_soon_before_an_edit(tmp_path, cache_home):
    with ntransformer.load(write_tiny(tmp_path / "m.gguf", family="gpt-oss", **SMALL), **CPU) as m:

        def cached(prompt):
            return m.generate(prompt, max_tokens=1).stats.cached_tokens

        system = text(0, 1600)
        assert [cached(system + text(n, 900)) for n in (1, 2, 3)] == [0, 1024, 1600]
        assert cached(system + text(1, 500) + [7] * 30) == 2048


@pytest.mark.parametrize("family", FAMILIES)
def test_idle_conversations_wait_in_ram_and_then_on_the_disk(tmp_path, cache_home, family):
    path = write_tiny(tmp_path / "m.gguf", **SMALL, **FAMILIES[family])
    chats = [text(n, 1200) for n in range(12)]

    def next_turns(count, **given):
        with ntransformer.load(path, ctx_size=1280, **CPU | given) as model:
            replies = [model.generate(chat, max_tokens=8, temperature=0) for chat in chats[:count]]
            turns = [chat + r.tokens + [1, 2] for chat, r in zip(chats, replies, strict=False)]
            return [model.generate(turn, max_tokens=8, temperature=0) for turn in turns]

    again, in_ram = next_turns(12), next_turns(2)
    on_disk = next_turns(12, prompt_cache=tmp_path / "kv")
    assert again[0].stats.cached_tokens == 0
    assert [each.tokens for each in on_disk] == [each.tokens for each in again]
    assert min(each.stats.cached_tokens for each in in_ram + on_disk) >= 1152
    assert not list((tmp_path / "kv").glob("*.kv"))


def test_chats_that_return_together_each_come_back_from_the_disk(tmp_path, cache_home):
    path, chats = write_tiny(tmp_path / "m.gguf", **SMALL), [text(n, 1200) for n in range(14)]
    with ntransformer.load(path, ctx_size=1280, prompt_cache=tmp_path / "kv", **CPU) as model:
        model.generate_many(chats, max_tokens=1)
        turns = model.generate_many([[*chat, 1] for chat in chats], max_tokens=1)
    assert {each.stats.cached_tokens for each in turns} == {1200}


def test_a_longer_saved_prompt_keeps_the_windows_of_those_it_replaces(tmp_path, cache_home):
    path, folder = write_tiny(tmp_path / "m.gguf", family="gpt-oss", **SMALL), tmp_path / "kv"

    def run(prompt, **given):
        with ntransformer.load(path, prompt_cache=folder, **CPU) as model:
            return model.generate(prompt, max_tokens=8, temperature=0, **given)

    system, other = text(0, 400), text(0, 400) + text(3, 50)
    plain = run(other)
    for length in (0, 300, 600):
        run(system + text(1, length) + [1], save_prompt=True)
    resumed = run(other)
    assert (resumed.tokens, resumed.stats.cached_tokens) == (plain.tokens, 400)
    assert len(list(folder.glob("*.kv"))) == 1


def test_many_short_requests_share_passes_on_a_windowed_model(tmp_path, cache_home):
    path = write_tiny(tmp_path / "m.gguf", metadata={WINDOW: 128, PATTERN: 2}, **SMALL)
    with ntransformer.load(path, ctx_size=8192, **CPU) as model:
        model.generate_many([text(n, 200) for n in range(30)], max_tokens=40, ignore_eos=True)
        assert model._loop.stats().passes < 60


def test_idle_conversations_keep_to_their_share_of_the_disk(tmp_path, cache_home, monkeypatch):
    path, folder = write_tiny(tmp_path / "m.gguf", **SMALL), tmp_path / "kv" / idle_prompts.FOLDER

    def held():
        return sum(each.stat().st_size for each in folder.iterdir())

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=(4 << 20) - held()))
    with ntransformer.load(path, ctx_size=1280, prompt_cache=folder.parent, **CPU) as model:
        for seed in range(18):
            model.generate(text(seed, 1200), max_tokens=1)
        assert 1 << 19 < held() <= 1.02 * (1 << 20)
        shutil.rmtree(folder)
        folder.write_text("in the way")
        assert model.generate(text(99, 1200), max_tokens=1).finish_reason == "length"


def test_a_draft_model_guesses_from_the_end_of_a_text_beyond_its_context(
    tmp_path, cache_home, monkeypatch
):
    monkeypatch.setattr("ntransformer.planning.capacity.DRAFT_CONTEXT", 256)
    # With a window in every layer, the end of a text is all that matters to either model.
    path = write_tiny(tmp_path / "m.gguf", metadata={WINDOW: 20}, **SMALL)
    results = []
    for drafting in ({}, {"spec": "auto", "draft_model": path, "draft_nodes": 4, "draft_k": 4}):
        with ntransformer.load(path, **CPU | drafting) as model:
            results.append(model.generate(text(0, 700), max_tokens=300, temperature=0))
    assert results[0].tokens == results[1].tokens
    assert results[1].stats.accepted_tokens > results[1].stats.decode_passes


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_the_70b_gets_its_whole_context_at_no_cost_to_a_short_one(kv_type):
    programs, machine = described("llama-70b"), hardware(23, 64)
    own, short, exact = (
        plan(programs, machine, Options(ctx_size=n, kv_type=kv_type)) for n in (None, 4096, 32_800)
    )
    assert own.placement.capacity.context == 131_072 and not own.placement.top.uses_disk
    assert own.seconds(1, 512) <= 1.02 * short.seconds(1, 512)
    assert own.cost(1, 32_768).seconds <= 1.05 * exact.cost(1, 32_768).seconds
    speeds = [1 / own.cost(1, depth).seconds for depth in range(0, 131_072, 4096)]
    assert np.all(np.diff(speeds) < 0.01 * np.array(speeds[1:]))


def test_weights_go_to_the_disk_unasked_only_for_an_agents_context():
    def context(ram, **given):
        found = plan(described("llama-70b"), hardware(23, ram), Options(**given)).placement
        return found.capacity.context, found.top.uses_disk

    assert context(12) == context(24) == (32_768, True)
    assert context(24, ctx_size=60_000) == (60_000, True)
    longer, on_disk = context(40)
    assert 50_000 < longer < 131_072 and not on_disk


def test_a_model_that_only_just_fits_is_resident_while_the_chat_is_short():
    programs, machine = described("llama-8b"), hardware(None, 4.7)
    own, capped = (plan(programs, machine, Options(ctx_size=n)) for n in (None, 4096))
    assert capped.placement.uses_disk and not own.placement.uses_disk
    assert own.placement.capacity.context > 16_000


def test_many_short_sequences_do_not_push_a_resident_model_off_the_device():
    planned = plan(described("llama-8b"), hardware(8, 32), Options())
    crowd, count = Crowd(planned.placement.capacity, planned.seconds), 0
    while crowd.admits(
        state := SequenceState([0] * 1000, pages=(*range(63 * count, 63 * count + 63),))
    ):
        crowd.add(state)
        count += 1
    assert 16 < count < 32
    assert planned.seconds(count, 1000, count) / count < planned.seconds(64, 1000, 64) / 64 / 2


def test_tables_and_checkpoints_send_no_weight_to_the_disk():
    found = plan(described("qwen35-27b"), hardware(23, 4), Options(ctx_size=131_072, spec="off"))
    assert not found.placement.top.uses_disk


def test_experts_on_the_disk_leave_room_for_an_agents_context():
    found = plan(described("qwen3-30b-a3b", "q8_0"), hardware(11, 12), Options()).placement
    assert found.capacity.context >= 32_768 and found.experts_on_disk


def test_a_drafts_kv_does_not_grow_with_the_context():
    programs = with_draft_model(described("llama-70b"), "llama-1b")
    assert plan(programs, hardware(23, 64), Options(draft_nodes=8)).draft_bytes < 1.4e9


def test_plan_gives_the_speed_at_several_depths(tmp_path, cache_home, capsys):
    from ntransformer.cli.main import run

    arguments = ["plan", "-m", str(write_tiny(tmp_path / "m.gguf", **SMALL)), "--device", "cpu"]
    assert run([*arguments, "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    depths = found["predicted_depths"]
    assert [each["depth"] for each in depths] == [512, 4096, 32_768, found["ctx_size"]]
    assert depths[0]["decode_tok_s"] > depths[-1]["decode_tok_s"] > 0
    assert run(arguments) == 0
    assert "32,768" in capsys.readouterr().out
