import json
import re
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

import ntransformer
from ntransformer.cli import bars
from ntransformer.cli.reply import Printer
from ntransformer.formats.gguf.model_file import open_model
from tests.support.tiny import write_tiny


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model") / "deep.gguf", layers=24, context=64)


def test_version_and_help(cli):
    assert cli("--version") == ("ntransformer 0.1.0\n", [])
    out, _ = cli("-h")
    assert all(word in out for word in ("--vram", "plan", "bench", "perplexity", "synth"))


def test_plan_accounts_for_every_weight_of_another_machine(cli, deep):
    flags = ("--vram", "24GiB", "--link", "6.5GB/s", "--json")
    plan = json.loads(cli("plan", "-m", deep, *flags)[0])
    weights = sum(tensor.nbytes for tensor in open_model(deep).tensors.values())
    assert plan["vram_bytes"] + plan["ram_bytes"] + plan["disk_bytes"] == weights
    assert (plan["bottleneck"], plan["ceilings"]["link"]) == ("vram", 6.5e9)
    assert plan["predicted_decode_tok_s"] > 0 and "link" in plan["assumed"]


def test_plan_draws_a_column_for_each_layer(cli, deep):
    out, _ = cli("plan", "-m", deep, "--device", "cpu", "--ram", "12MiB", "--disk", "1MB/s")
    marks = "".join(re.findall(r"^(?:attention|ffn) +([RD]{24})$", out, re.M))
    assert len(marks) == 48 and set(marks) == {"R", "D"}
    assert re.search("Bottleneck +the disk", out) and "\x1b" not in out


def test_bench_of_a_streamed_model(cli, deep):
    flags = ("--ram", "12MiB", "--prompt-tokens", "16,8", "-n", 4, "--repeat", 1, "--json")
    report = json.loads(cli("bench", "-m", deep, "--device", "cpu", *flags)[0])
    assert [test["tokens"] for test in report["tests"]] == [16, 8, 4]
    assert report["prefill_tok_s"] == report["tests"][0]["tok_s"]
    assert report["share_of_limit"] == report["decode_tok_s"] / report["limit_decode_tok_s"]
    assert report["streamed_bytes_per_token"] == report["bytes_per_pass"]["disk"] > 0
    assert report["peak_vram_bytes"] == 0 and report["peak_rss_bytes"] > report["ram_bytes"]
    assert report["host_read_bytes_s"] == report["ceilings"]["ram"]
    assert report["round_seconds"] is report["expert_hit_rate"] is None


def test_bench_of_a_desktop(cli, tmp_path):
    model = write_tiny(tmp_path / "m.gguf", family="qwen35moe", head=True, experts=16)
    flags = ("--ram", "9MiB", "--cpu-kernels", "plain", "--accept", 2, "--prompt-tokens", 0)
    more = ("--device", "cpu", "--threads", 1, "-n", 3, "--repeat", 1, "--json")
    report = json.loads(cli("bench", "-m", model, *flags, *more)[0])
    assert (report["imposed_acceptance"], report["cpu_kernels"]) == (2, "plain")
    assert report["round_seconds"] == pytest.approx(3 / report["decode_tok_s"])
    assert 0 < report["expert_hit_rate"] == report["expert_hits"]["ram"] < 1


def test_bench_as_a_table(cli, on_cpu):
    out, _ = cli("bench", *on_cpu, "--prompt-tokens", 0, "-n", 4, "--depth", "0,32")
    assert re.findall(r"^(\w+) 4 +(\d+) .*%$", out, re.M) == [("decode", "0"), ("decode", "32")]


def test_bench_as_a_report_to_paste(cli, tiny, tmp_path):
    (model := tmp_path / "a|b <i>.gguf").symlink_to(tiny)
    flags = ("--device", "cpu", "--prompt-tokens", 8, "-n", 4, "--markdown")
    out, _ = cli("bench", "-m", model, *flags)
    assert "- Model: a\\|b \\<i\\>.gguf\n" in out and str(tmp_path) not in out
    rows = re.findall(r"^\| (\w+ \d) \| 0 \| [\d,.]+ \| [\d,.]+ \|", out, re.M)
    assert rows == ["prefill 8", "decode 4"]


def test_perplexity(cli, on_cpu, tmp_path):
    (tmp_path / "text").write_text("0123456789" * 30)
    out, _ = cli("perplexity", *on_cpu, "-f", tmp_path / "text", "-c", 32, "--chunks", 2, "--json")
    score = json.loads(out)
    assert score["scored_tokens"] == 30 and score["perplexity"] > 1


def test_tokenize_needs_only_the_vocabulary(cli, tiny, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(tiny.read_bytes()[:100_000])
    assert (
        cli("tokenize", "-m", tmp_path / "cut.gguf", "-p", "-1<|im_end|>")[0] == "[45, 49, 299]\n"
    )


def test_synth_replaces_a_file_only_by_force(cli, tmp_path):
    path = tmp_path / "m.gguf"
    path.write_text("mine")
    arguments = ("synth", "--shape", "smollm2-135m", "--type", "q4_0", "--layers", 1, "-o", path)
    assert "exists" in cli(*arguments, status=1)[1][0] and path.read_text() == "mine"
    cli(*arguments, "--force")
    assert open_model(path).metadata["llama.block_count"] == 1


@pytest.mark.parametrize("terminal", [False, True])
def test_a_slow_stage_is_shown_with_an_estimate(terminal, monkeypatch, capsys):
    monkeypatch.setattr(bars, "LINE_INTERVAL", 0.02)
    monkeypatch.setattr(bars, "BAR_DELAY", 0.02)
    monkeypatch.setattr(bars.console, "is_live", lambda: terminal)
    monkeypatch.setattr(bars, "time", clock := SimpleNamespace(monotonic=lambda: 0.0))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    seen, deadline = "", time.monotonic() + 20
    with bars.Bars(quiet=False) as progress:
        progress("prefill", 0, 4000)
        clock.monotonic = lambda: 5.0
        progress("prefill", 1000, 4000)
        while "left" not in seen and time.monotonic() < deadline:
            time.sleep(0.02)
            seen += capsys.readouterr().err
    assert "1,000 of 4,000 tokens, about 15 s left" in seen
    assert ("\x1b" in seen) == terminal


def test_the_plan_gives_an_estimate_before_the_first_pass_ends(deep, cache_home, monkeypatch):
    monkeypatch.setattr(bars, "time", SimpleNamespace(monotonic=lambda: 0.0))
    progress = bars.Bars(quiet=True)
    with ntransformer.load(deep, device="cpu", threads=1) as model:
        slow = replace(model.plan, rates=replace(model.plan.rates, cpu=1e4, cpu_many=1e4))
    Printer(SimpleNamespace(plan=slow), {}, progress, as_json=False, quiet=True)
    progress("prefill", 0, 60)
    minutes = re.fullmatch(
        r"0 of 60 tokens, about (\d+) min left", progress._stages["prefill"].summary()
    )
    assert int(minutes[1]) == pytest.approx(slow.ram_bytes / 1e4 / 60, abs=1)
