"""A user's error is one or two lines, with exit status 1 and no traceback."""

import re

import pytest

from ntransformer.cli.main import run
from tests.support.tiny import write_tiny


def refusal(cli, *arguments):
    out, err = cli(*arguments, status=1)
    assert out == "" and 1 <= len(err) <= 2 and err[0].startswith("Error: ")
    return " ".join(err)


def test_a_missing_file(cli, tmp_path):
    assert "absent.gguf" in refusal(cli, "-m", tmp_path / "absent.gguf", "-p", "Hi")


def test_a_file_cut_short(cli, tiny, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(tiny.read_bytes()[:500_000])
    message = refusal(cli, "-m", tmp_path / "cut.gguf", "-p", "Hi").replace(",", "")
    assert "500000" in message and str(tiny.stat().st_size) in message


def test_an_unsupported_architecture(cli, tmp_path):
    path = write_tiny(tmp_path / "m.gguf", metadata={"general.architecture": "mamba"})
    assert re.search("mamba.*llama", refusal(cli, "-m", path, "-p", "Hi"))


def test_a_prompt_past_the_context(cli, on_cpu):
    assert re.search(r"100 tokens.* 64\b", refusal(cli, *on_cpu, "-c", 64, "-p", "?" * 100))


def test_a_budget_too_small_names_one_that_works(cli, on_cpu):
    least = re.search(r"--ram (\d+MiB)", refusal(cli, *on_cpu, "--ram", "300KiB", "-p", "Hi"))
    out, _ = cli(*on_cpu, "--ram", least[1], "-p", "Hi", "-n", 3)
    assert out.strip()


def test_an_unknown_flag(cli):
    assert re.search("--modle.*--help", refusal(cli, "--modle", "m.gguf"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-p", "?" * 100, "-c", "64"], "100 tokens"),
        (["--chat", "-p", "?" * 100, "-c", "64"], "context holds 64"),
        (["--chat", "--chat-template", "nonesuch"], "nonesuch"),
        (["--chat", "--chat-template", "absent.jinja"], "no file absent.jinja"),
        (["-p", "Hi", "--tokenizer-pre", "nonesuch"], "nonesuch"),
        (["-p", "Hi", "--delta-model", "d.gguf"], "50-93%"),
        (["-p", "Hi", "-f", "file"], "not both"),
        (["-p", "Hi", "--system", "Be brief"], "Add --chat"),
        (["-p", "Hi", "-n", "-3"], "0 or more"),
        (["-p", "Hi", "-n", "many"], "many"),
        (["-p", "Hi", "--top-p", "7"], "Top-p"),
        (["-p", "Hi", "--vram", "lots"], "23GiB"),
        (["-p", "Hi", "--reasoning", "off"], "Add --chat"),
        (["--reasoning", "hard"], "high"),
        (["-p", "Hi", "--json-schema", "{type}"], "not JSON"),
        (["-p", "Hi", "--json-schema", '{"type": "word"}'], "word"),
        (["-p", "Hi", "--grammar", "root ::= absent"], "absent"),
        (["-p", "Hi", "--grammar", "absent.gbnf"], "no file absent.gbnf"),
        (["-p"], "-p"),
        (["-f", "absent.txt"], "absent.txt"),
        (["chat"], "not a command"),
        (["bench", "--depth", "1,x"], "512,2048"),
        (["bench", "--depth", "70000"], "65536"),
        (["bench", "--prompt-tokens", "0", "-n", "0"], "nothing to time"),
        (["plan", "--link", "fast"], "6.5GB/s"),
        (["perplexity"], "--file"),
    ],
)
def test_errors_are_found_before_any_weight_is_read(
    on_cpu, cache_home, arguments, cause, capsys, monkeypatch
):
    monkeypatch.setattr("ntransformer.storage.files.FileReader.read", pytest.fail)
    monkeypatch.setattr("ntransformer.cli.console.show_log", lambda verbose: None)
    at = 0 if arguments[0].startswith("-") else 1
    assert run([*arguments[:at], *map(str, on_cpu), *arguments[at:]]) == 1
    out, err = capsys.readouterr()
    assert out == "" and cause in err and len(err.splitlines()) <= 2
