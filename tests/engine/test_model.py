"""The Python API, on the CPU, where every way of running a prompt must give the same tokens."""

import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ntransformer
from ntransformer.decoding.loop import Loop
from ntransformer.formats.synth.vocabulary import LLAMA3
from ntransformer.runtime.runner import Runner
from tests.support.tiny import write_tiny

PROMPTS = ["A", "Once upon a time, " * 4, "Once upon a time, " * 4 + "there was", "日本語 😀" * 3]
SETTINGS = {
    "greedy": {"temperature": 0, "max_tokens": 40},
    "sampled": {"temperature": 1.2, "repeat_penalty": 1.3, "seed": 7, "max_tokens": 40},
}


@pytest.fixture(scope="module")
def path(tmp_path_factory, cache_home):
    return write_tiny(tmp_path_factory.mktemp("model") / "tiny.gguf")


@pytest.fixture
def model(path):
    with ntransformer.load(path, device="cpu", threads=1) as loaded:
        yield loaded


def restart(model, **limits):
    """Gives the model a loop with nothing cached, and with less than the whole capacity."""
    runner = model._loop._stepper
    runner.capacity = replace(model.plan.placement.capacity, **limits)
    model._loop = model._engine.loop = Loop(runner)


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_every_schedule_gives_the_plain_tokens(model, settings, monkeypatch):
    plain = []
    for prompt in PROMPTS:
        restart(model)
        plain.append(model.generate(prompt, **settings))
    tokens = [result.tokens for result in plain]
    assert len({tuple(each) for each in tokens}) == len(PROMPTS)

    def together(**limits):
        """The most passes that a prompt took, and the rows computed beyond those it must."""
        restart(model, **limits)
        rows.clear()
        results = model.generate_many(PROMPTS, **settings)
        assert [result.tokens for result in results] == tokens
        stats = [result.stats for result in results]
        needed = sum(each.prompt_tokens - each.cached_tokens + 39 for each in stats)
        return max(each.passes for each in stats), sum(rows) - needed

    rows, step = [], Runner.step
    monkeypatch.setattr(Runner, "step", lambda self, b: rows.append(b.rows) or step(self, b))
    chunked_passes, _ = together(rows=5, outputs=5, sequences=1)
    assert chunked_passes > 45
    together()
    assert len(rows) < 2 * 40
    _, rows_lost_to_preemption = together(pages=8)
    assert rows_lost_to_preemption > 0

    restart(model)
    cached = [model.generate(prompt, **settings) for prompt in PROMPTS]
    assert [result.tokens for result in cached] == tokens
    assert cached[2].stats.cached_tokens >= 32


def test_logits_agree_with_greedy_decoding_in_any_chunks(model):
    prompt = model.tokenize("Hello there")
    result = model.generate(prompt, temperature=0, max_tokens=150)
    logits = model.logits(prompt + result.tokens)
    assert (logits.dtype, logits.shape) == (np.float32, (len(prompt) + 150, 300))
    assert logits[len(prompt) - 1 : -1].argmax(axis=1).tolist() == result.tokens
    restart(model, rows=7, outputs=3)
    np.testing.assert_array_equal(model.logits(prompt + result.tokens), logits)


def test_the_seed_decides_the_text(model):
    first, again, other = (model.generate("Hi", seed=n, max_tokens=20).tokens for n in (1, 1, 2))
    assert first == again != other


def test_a_stream_joins_to_the_text(model):
    result = model.generate("Hi", max_tokens=60)
    assert "".join(model.stream("Hi", max_tokens=60)) == result.text
    assert model.detokenize(result.tokens) == result.text
    assert model.detokenize(model.tokenize(PROMPTS[3])) == PROMPTS[3]


def test_a_stop_string_ends_only_its_own_answer(model):
    whole, other = (result.text for result in model.generate_many(["Hi", "Ho"], max_tokens=60))
    stop = whole[30:35]
    cut, uncut = model.generate_many(["Hi", "Ho"], max_tokens=60, stop=stop)
    assert (cut.text, cut.finish_reason) == (whole.partition(stop)[0], "stop")
    assert (uncut.text, uncut.finish_reason) == (other, "length")


def test_an_end_token_stops_unless_ignored(model, tmp_path):
    tokens = model.generate("Hi", max_tokens=20).tokens
    path = write_tiny(tmp_path / "m.gguf", metadata={"tokenizer.ggml.eos_token_id": tokens[9]})
    with ntransformer.load(path, device="cpu", threads=1) as ending:
        result = ending.generate("Hi", max_tokens=20)
        assert (result.tokens, result.finish_reason) == (tokens[: tokens.index(tokens[9])], "stop")
        assert ending.generate("Hi", max_tokens=20, ignore_eos=True).tokens == tokens


def test_the_edges_of_the_context(model):
    result = model.generate([1] * 250, max_tokens=None)
    assert (len(result.tokens), result.finish_reason) == (6, "length")
    assert model.logits([1] * 256).shape == (256, 300)
    with pytest.raises(ntransformer.ContextError, match=r"257 tokens.* 256"):
        model.stream([1] * 257)


def test_nothing_in_and_nothing_out(model):
    assert len(model.generate("", max_tokens=3).tokens) == 3
    assert model.generate("Hi", max_tokens=0).tokens == []
    assert model.generate_many([]) == []
    assert model.logits([]).shape == (0, 300)


def test_a_prompt_has_one_bos(tmp_path, cache_home):
    path = write_tiny(tmp_path / "m.gguf", dialect=LLAMA3, vocabulary=600)
    with ntransformer.load(path, device="cpu", threads=1) as model:
        assert model.tokenize("<|begin_of_text|>Hi") == model.tokenize("Hi")
        assert model.generate("", max_tokens=1).stats.prompt_tokens == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.generate(None),
        lambda model: model.generate(b"Hi"),
        lambda model: model.generate([]),
        lambda model: model.generate([300]),
        lambda model: model.generate("Hi", max_tokens=-1),
        lambda model: model.generate("Hi", stop=[1]),
        lambda model: model.generate_many("Hi"),
        lambda model: model.stream("Hi", top_p=2),
        lambda model: model.chat("Hi"),
        lambda model: model.chat([{"content": "Hi"}]),
        lambda model: model.logits("Hi"),
        lambda model: model.logits([-1]),
        lambda model: model.detokenize([0.5]),
    ],
)
def test_bad_arguments_are_input_errors(model, call):
    with pytest.raises(ntransformer.InputError):
        call(model)


def test_a_misspelt_setting_is_not_ignored(model):
    with pytest.raises(TypeError, match=r"max_new_tokens.*max_tokens"):
        model.generate("Hi", max_new_tokens=3)


def test_a_long_chat_drops_old_turns_seldom_and_says_so(model, caplog):
    messages = [{"role": "system", "content": "Be brief."}]
    reused = 0
    for turn in range(30):
        messages += [{"role": "user", "content": f"Q{turn}"}]
        caplog.clear()
        stats = model.chat(messages, max_tokens=2).stats
        assert stats.prompt_tokens <= 192
        whole = model._prompter.template.encode(messages)
        assert (stats.prompt_tokens < len(whole)) == ("dropped its oldest" in caplog.text)
        reused += turn > 10 and stats.cached_tokens > 100
        messages += [{"role": "assistant", "content": "A"}]
    assert reused >= 8
    kept = model.detokenize(model._prompter.chat(messages[:-1], 256))
    assert "Be brief." in kept and "Q29" in kept and "Q20" not in kept
    assert caplog.records[0].levelno == logging.WARNING
    with pytest.raises(ntransformer.ContextError):
        model.chat([*messages, {"role": "user", "content": "?" * 300}])


def test_threads_and_interleaved_streams_keep_their_own_text(model):
    texts = [model.generate(prompt, max_tokens=90).text for prompt in PROMPTS]
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda prompt: model.generate(prompt, max_tokens=90), PROMPTS)
        assert [result.text for result in results] == texts
    streams = [model.stream(prompt, max_tokens=90) for prompt in PROMPTS]
    pieces = [[next(stream, "") for stream in streams] for _ in range(91)]
    assert ["".join(column) for column in zip(*pieces, strict=True)] == texts


def test_an_interrupted_step_leaves_nothing_false_in_the_cache(model, monkeypatch):
    def interrupt(self, batch):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "step", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.generate(PROMPTS[1])
    after = model.generate(PROMPTS[1], max_tokens=20)
    restart(model)
    assert after.tokens == model.generate(PROMPTS[1], max_tokens=20).tokens


def test_progress_runs_from_nothing_to_the_total(path):
    reports = []
    with ntransformer.load(path, device="cpu", progress=lambda *r: reports.append(r)) as model:
        assert reports[-1][0] == "load" and reports[-1][1] == reports[-1][2]
        restart(model, rows=40)
        for expected in [(0, 100), (40, 100), (80, 100), (100, 100)], [(0, 100), (4, 4)]:
            reports.clear()
            model.generate([5] * 100, max_tokens=3)
            assert reports == [("prefill", *report) for report in expected]


def test_use_after_close_is_a_clear_error(model):
    stream = model.stream("Hi")
    next(stream)
    model.close()
    for call in (lambda: list(stream), lambda: model.generate("Hi"), lambda: model.logits([1])):
        with pytest.raises(ntransformer.Error, match="closed"):
            call()


def test_a_tokenizer_of_another_size_is_refused(tmp_path, cache_home):
    small = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "a"],
        **{f"tokenizer.ggml.{key}": None for key in ("token_type", "bos_token_id", "eos_token_id")},
    }
    with pytest.raises(ntransformer.ModelError, match=r"4 tokens.* 300"):
        ntransformer.load(write_tiny(tmp_path / "m.gguf", metadata=small), device="cpu")


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, ntransformer.cli.main; print({'numpy', 'rich'} & set(sys.modules))"
    source = Path(ntransformer.__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", code], cwd=source, text=True)
    assert output.strip() == "set()"
    assert all(hasattr(ntransformer, name) for name in ntransformer.__all__)


@pytest.mark.parametrize("form", [str, Path])
def test_a_chat_template_may_be_a_file(path, tmp_path, form):
    (tmp_path / "t.jinja").write_text("Say {{ messages[0].content }}")
    with ntransformer.load(path, device="cpu", chat_template=form(tmp_path / "t.jinja")) as model:
        reply = model.chat([{"role": "user", "content": "hi"}], max_tokens=8, temperature=0)
        assert reply.tokens == model.generate("Say hi", max_tokens=8, temperature=0).tokens


@pytest.mark.parametrize(
    ("template", "fault"),
    [("chatlm", "Unknown"), ("no.jinja", "no file"), ("a/\0", "NUL"), (3, "text or a path")],
)
def test_a_bad_chat_template_is_refused_at_load(path, template, fault):
    with pytest.raises(ntransformer.InputError, match=fault):
        ntransformer.load(path, device="cpu", chat_template=template)


def test_a_path_with_a_nul_is_refused():
    with pytest.raises(ntransformer.InputError, match="NUL"):
        ntransformer.load("a\0b")
