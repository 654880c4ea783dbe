"""llama.cpp's flags are taken or answered, ours keep their meaning, and slips get a warning."""

import json
import re
import shlex

import click
import pytest

from ntransformer.cli import llama_flags
from ntransformer.cli.arguments import translate
from ntransformer.cli.generate import generate
from ntransformer.cli.main import COMMANDS, run

ALL = {command.name: command for command in (generate, *COMMANDS)}
OURS = {name for command in ALL.values() for flag in command.params for name in flag.opts}


@pytest.fixture(autouse=True)
def no_log(monkeypatch):
    monkeypatch.setattr("ntransformer.cli.console.show_log", lambda verbose: None)


def split(line):
    words = shlex.split(line)
    return (generate, words) if words[0].startswith("-") else (ALL[words[0]], words[1:])


def parsed(command, words):
    return command.make_context("ntransformer", list(words)).params


def read(line):
    """The flags' values, and the warnings."""
    command, words = split(line)
    words, warnings = translate(command, words, list(ALL.values()))
    return parsed(command, words), warnings


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--temp 0 -s 7 --n-predict 9", "-t 0 --seed 7 -n 9"),
        ("--temp=0.5 --top_k -1 --repeat_penalty 1.1", "-t 0.5 --top-k 0 --repeat-penalty 1.1"),
        ("-n -1 -c 0 --threads -1", f"-n {2**31}"),
        ("-hf a/b:Q6_K", "-m hf:a/b:Q6_K"),
        ("-hff m.gguf --hf-repo a/b:Q6_K", "-m hf:a/b:m.gguf"),
        ("-ctk q8_0 -ctv q8_0 -fa on -q", "--kv-type q8_0 -q"),
        ("-fa --jinja -cb --no-mmap -np 1 --mirostat 0 --typical 1.0 -q", "-q"),
        ("-ngl 0", "--device cpu"),
        ("-dev CUDA1", "--device cuda:1"),
        ("-md d.gguf --draft-max 8", "--draft-model d.gguf --draft-k 8"),
        ("--spec-type draft-mtp", "--spec mtp"),
        ("-sys '--temp {} x'", "--chat --system '--temp {} x'"),
        ("-r User: -r -ngl", "--stop User: --stop -ngl"),
        ("-j {} -rea off --reasoning-budget -1", "--json-schema {} --reasoning off"),
        ("serve -np 2 -hf a/b -hf c/d -s -1 --metrics", "serve --parallel 2 -m hf:a/b -m hf:c/d"),
        ("serve --sleep-idle-seconds 60", "serve --unload-after 60"),
        ("batch in -o out -np 1 --temp 0", "batch in -o out --parallel 1 -t 0"),
        ("bench -p 8,16 -d 4", "bench --prompt-tokens 8,16 --depth 4"),
        ("bench -r 2 -fa 1 -o md", "bench --repeat 2 --markdown"),
        ("perplexity -f a --chunks -1", "perplexity -f a"),
    ],
)
def test_what_means_the_same_is_taken_in_silence(theirs, ours):
    assert read(theirs) == (parsed(*split(ours)), [])


@pytest.mark.parametrize(
    "line",
    [
        "-p -ngl -n5",
        "-p --temp --system -hf --stop -t --stop --",
        "-p-hf -t0.5 -c512",
        "-pg -mmodel.gguf",
        "-qp -ngl",
        "-qvn3 --prompt=--top_k=1",
        "-p '' -t -0.5 --seed -2",
        "-p -1 -n 0 -t 1",
        "-fa -md",
        "batch -ot -- -ngl",
        "tokenize -p -t",
    ],
)
def test_our_own_lines_mean_what_they_did(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ad":
        (tmp_path / name).touch()
    assert read(line) == (parsed(*split(line)), [])


@pytest.mark.parametrize(
    ("line", "meaning", "remark"),
    [
        ("-t 8", "-t 8", "--threads 8"),
        ("-t8", "-t 8", "--threads 8"),
        ("serve -t 2", "serve -t 2", "--threads 2"),
        ("batch in -o out -t 16", "batch in -o out -t 16", "--threads 16"),
        ("--temp 0.6 -t 2", "-t 0.6 --threads 2", "--threads 2"),
        ("bench -t 2", "bench --threads 2", "--threads 2"),
        ("plan -t 2", "plan --threads 2", "--threads 2"),
        ("perplexity -f a -t 2", "perplexity -f a --threads 2", "--threads 2"),
        ("-ngl 99 -q", "-q", "-ngl is ignored.*--vram"),
        ("serve -b 512 -ub 512", "serve", "-b and -ub are ignored"),
        ("-ctk q8_0", "--kv-type q8_0", "both K and V"),
        ("--temperature 70", "-t 70", "close to random"),
        ("--top-p 0", "--top-p 0", "--top-p 1"),
        ("--min-p 0.95", "--min-p 0.95", "--top-p"),
        ("--repeat-penalty 0.1", "--repeat-penalty 0.1", "rewards"),
        ("--repeat-penalty 11", "--repeat-penalty 11", "bans"),
        ("--seed -1", "--seed -1", "-s -1"),
        ("-c 8", "-c 8", "8192"),
        (f"-p {__file__}", f"-p {__file__}", "use -f"),
        (r"--stop '\n'", r"--stop '\n'", "newline"),
    ],
)
def test_a_slip_or_a_needless_flag_gets_one_warning(line, meaning, remark):
    values, (warning,) = read(line)
    assert values == parsed(*split(meaning)) and re.search(remark, warning)


def test_a_random_seed():
    assert len({read("-s -1")[0]["seed"] for _ in range(3)}) > 1


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("-np 2", "--parallel, which is for serve, batch and bench"),
        ("tokenize -t 8", "--threads"),
        ("models pull -hf a/b", "--model"),
        ("--top-p 90", "--top-p 0.9"),
        ("serve --min-p 5", "--min-p 0.05"),
        ("-ctk q8_0 -ctv f16", "--kv-type"),
        ("-ctk q4_0 -ctv q4_0", "--kv-type.*q8_0"),
        ("--mirostat 2 --lora a.gguf", "--mirostat.*--top-k.*--lora"),
        ("serve --grammar-file g", 'request can give "grammar"'),
        ("bench -o csv", "--json"),
        ("-hft hf_secret", "^(?!.*secret).*HF_TOKEN"),
        ("-hfx a/b", "No such option.*-hfx"),
        ("-ctxx 3", "No such option.*-ctxx"),
        ("-ngl", "-ngl.*requires"),
    ],
)
def test_the_rest_is_answered_with_ours(line, remedy, capsys):
    assert run(shlex.split(line)) == 1
    out, err = capsys.readouterr()
    assert out == "" and re.search(remedy, err) and len(err.splitlines()) <= 2


@pytest.mark.parametrize("name", ALL)
def test_every_flag_of_the_table_has_an_answer_in_every_command(name):
    for flag, row in llama_flags.table(name).items():
        words = [flag, "3"] if row.takes == "value" else [flag]
        try:
            words, said = translate(ALL[name], words, list(ALL.values()))
        except click.UsageError as error:
            words, said = [], [error.message]
        own = {each for param in ALL[name].params for each in param.opts} | {"--help"}
        assert {word for word in words if word.startswith("--")} <= own
        assert not any(text.endswith((". ", " .")) for text in said)
        assert set(re.findall(r"--[a-z-]+", f"{row.advice} {row.ours}")) <= OURS | {"--help"}


def test_a_llama_cli_line_runs(cli, tiny, on_cpu):
    line = "-ngl 0 -t 1 --temp 0 -n -1 -c 40 -fa on -b 512 -no-cnv -p Hi --json --ignore-eos"
    out, err = cli("-m", tiny, *line.split())
    ours, _ = cli(*on_cpu, "--benchmark", "-p", "Hi", "-c", 40, "--json")
    assert json.loads(out)["tokens"] == json.loads(ours)["tokens"]
    assert "--threads 1" in err[0] and "-b is ignored" in err[1] and "context is full" in err[2]


def test_a_schema_binds_the_text(cli, on_cpu, tmp_path):
    (tmp_path / "schema").write_text('{"enum": ["yes", "no"]}', "utf-16")
    assert json.loads(cli(*on_cpu, "-p", "Hi", "-jf", tmp_path / "schema")[0]) in ("yes", "no")


@pytest.mark.parametrize("words", [[], ["serve"], ["batch"]])
def test_the_help_tells_of_near_ties(words, capsys):
    assert run([*words, "--help"]) == 0
    assert "can change a token at a near-tie" in " ".join(capsys.readouterr().out.split())
