import json
import re
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import pytest

import ntransformer
from ntransformer.cli.main import run

STATISTICS = re.compile(
    r"Prompt: (\d+) tokens, [\d.]+ ms \([\d.]+ tok/s\)\n"
    r"Decode: (\d+) tokens, [\d.]+ ms \([\d.]+ tok/s\)"
)


@pytest.fixture(scope="module")
def model(tiny, cache_home):
    with ntransformer.load(tiny, device="cpu", threads=1) as loaded:
        yield loaded


def test_text_goes_to_stdout_and_two_lines_end_stderr(cli, on_cpu, model):
    out, err = cli(*on_cpu, "-p", "--Hello", "-n", 20, "--streaming", "-v")
    result = model.generate("--Hello", max_tokens=20)
    assert out == result.text + "\n"
    counts = STATISTICS.fullmatch("\n".join(err[-2:])).groups()
    assert counts == (str(result.stats.prompt_tokens), "20")
    assert len(err) > 2


def test_json_with_every_sampler_flag_and_a_windows_file(cli, on_cpu, model, tmp_path):
    settings = {"temperature": 1.5, "top_k": 9, "top_p": 0.8, "min_p": 0.2, "seed": 3}
    settings["repeat_penalty"] = 1.4
    whole = model.generate("One\ntwo", max_tokens=60, **settings).text
    stop = re.findall("[ -~]{2}", whole)[-1]
    expected = model.generate("One\ntwo", max_tokens=60, stop=stop, **settings)
    (tmp_path / "prompt").write_bytes("One\r\ntwo\r\n".encode("utf-16"))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    stops = ["--stop", "never", "--stop", stop]
    out, err = cli(*on_cpu, "-f", tmp_path / "prompt", "-n", 60, *flags, *stops, "--json", "-q")
    result = json.loads(out)
    assert (result["text"], result["tokens"]) == (expected.text, expected.tokens)
    assert (result["finish_reason"], err) == ("stop", [])
    wanted = {"prompt_tokens", "prompt_seconds", "decode_seconds", "passes", "streamed_bytes"}
    assert wanted <= result["stats"].keys()


def test_benchmark_is_greedy_and_a_full_context_is_announced(cli, on_cpu, model):
    out, err = cli(*on_cpu, "--benchmark", "-c", 48, "--repeat-penalty", 1, "--json")
    result = json.loads(out)
    room = 48 - result["stats"]["prompt_tokens"]
    expected = model.generate("The meaning of life is", temperature=0, max_tokens=room)
    assert (result["tokens"], result["finish_reason"]) == (expected.tokens, "length")
    assert "context is full" in err[0] and STATISTICS.fullmatch("\n".join(err[1:]))


def test_a_piped_chat_keeps_its_history_and_its_kv(cli, on_cpu, model):
    system = "You answer in few words. " * 4
    arguments = ("--chat", "--system", system, "-p", "First", "-n", 6, "--json")
    out, err = cli(*on_cpu, *arguments, stdin="\r\nSecond\r\nquit\nNever\n")
    replies = [json.loads(line) for line in out.splitlines()]
    messages = [{"role": "system", "content": system}]
    for turn, reply in zip(("First", "Second"), replies, strict=True):
        messages.append({"role": "user", "content": turn})
        assert reply["text"] == model.chat(messages, max_tokens=6).text
        messages.append({"role": "assistant", "content": reply["text"]})
    assert replies[1]["stats"]["cached_tokens"] > replies[0]["stats"]["prompt_tokens"] - 16
    assert STATISTICS.fullmatch("\n".join(err[-2:]))


def test_an_ascii_locale_reads_and_pipes_utf8(cli, on_cpu, model):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    out, _ = cli(*on_cpu, "-p", "日本".encode() + b"\xff", "-n", 30, env=ascii_only)
    text = model.generate("日本\ufffd", max_tokens=30).text
    assert not text.isascii()
    assert out == text + "\n"


@pytest.mark.parametrize(
    ("text", "remark"),
    [
        ("\n", "no text"),
        ("It is \n", "ends in a space"),
        ("a\xa0b", "no-break"),
        ("it\u2019s", "curly quotes"),
    ],
)
def test_a_prompt_file_that_is_not_as_it_looks(
    on_cpu, cache_home, tmp_path, caplog, monkeypatch, text, remark
):
    monkeypatch.setattr("ntransformer.cli.console.show_log", lambda verbose: None)
    monkeypatch.setattr("ntransformer.cli.interrupt.ends_the_process", nullcontext)
    (tmp_path / "prompt").write_text(text)
    assert run([*map(str, on_cpu), "-f", str(tmp_path / "prompt"), "-n", "1", "-q"]) == 0
    assert remark in caplog.text


@pytest.mark.parametrize("ending", ["interrupt", "closed pipe"])
def test_a_run_ends_quietly_when_cut_off(cli, on_cpu, ending):
    with cli.start(*on_cpu, "-p", "Hi", "--benchmark", "-n", 60000, "-c", 65536) as process:
        process.stdout.read(1)
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.wait(10) == (130 if ending == "interrupt" else 141)
        assert process.stderr.read() == b""


def test_a_full_disk_under_stdout_is_an_error(cli, on_cpu):
    with (
        Path("/dev/full").open("w") as full,
        cli.start(*on_cpu, "-p", "Hi", stdout=full) as process,
    ):
        assert process.wait(60) == 1
        assert process.stderr.read().decode().splitlines() == [
            "Error: Cannot write to standard output: No space left on device."
        ]


def test_ctrl_c_does_not_wait_for_native_code():
    code = (
        "import hashlib\n"
        "from ntransformer.cli import interrupt\n"
        "with interrupt.ends_the_process():\n"
        "    print(flush=True)\n"
        "    hashlib.pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)\n"
    )
    source = Path(ntransformer.__file__).parents[1]
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=source, stdout=subprocess.PIPE
    ) as process:
        try:
            process.stdout.readline()
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
            assert process.wait(10) == 130
        finally:
            process.kill()


def test_a_saved_prompt_is_not_read_again(cli, on_cpu, tmp_path):
    flags = (*on_cpu, "-p", "#" * 70, "-n", 4, "--json", "--prompt-cache", tmp_path)
    first, second = (json.loads(cli(*flags, *more)[0]) for more in (["--save-prompt"], []))
    assert (first["stats"]["cached_tokens"], second["stats"]["cached_tokens"]) == (0, 64)
    assert first["tokens"] == second["tokens"]
