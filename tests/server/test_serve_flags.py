"""What `serve` makes of several -m, --all, --alias, and flags that suit only some models."""

import json
import signal
from contextlib import closing

import pytest

from ntransformer.cli import main, served_names
from ntransformer.cli.served_models import Recipe, to_serve
from ntransformer.errors import ModelError
from ntransformer.options.loading import Options
from ntransformer.progress import silent
from ntransformer.protocol.api_errors import UnknownModelError
from ntransformer.server.roster import Roster
from ntransformer.sources import catalog
from tests.server.live import fetch, send, serve_command, until
from tests.server.several import ASK, TEXT, text_of, write_small

LOADING = dict.fromkeys(("chat_template", "tokenizer_pre", "prompt_cache"))


def roster(models, aliases=(), *, listed=False, loading=None, **options):
    entries = served_names.named([*map(str, models)], aliases, silent)
    if listed:
        entries = served_names.with_listed(entries, silent)[0]
    served_names.tell_apart(entries)
    recipe = Recipe(Options(device="cpu", **options), LOADING | (loading or {}), False)
    return Roster(to_serve(entries, recipe, silent, has_default=bool(models)))


def names(models):
    return [model.name for model in models]


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    """Of another architecture and vocabulary."""
    return write_small(
        tmp_path_factory.mktemp("odd") / "odd.gguf", 5, family="qwen3", vocabulary=500
    )


def test_files_of_one_name_are_told_apart_and_one_file_is_served_once(paths, tmp_path):
    first, second = (write_small(tmp_path / top / "q" / "m.gguf", 0) for top in "xy")
    (tmp_path / "link.gguf").symlink_to(first)
    models = roster([first, second, paths[0], tmp_path / "link.gguf", paths[0]])
    assert names(models) == ["x/q/m", "y/q/m", "a"]
    assert models.named(str(second)).name == "y/q/m" and models.named("link").name == "x/q/m"
    with pytest.raises(UnknownModelError, match="fits several"):
        models.named("m")


def test_an_alias_is_the_name_and_wins_over_a_file(paths):
    models = roster(paths[:2], ["b", "big"])
    assert names(models) == ["b", "big"]
    assert [models.named(name).name for name in ("a", "b", "b.gguf")] == ["b", "b", "big"]


def test_all_serves_what_is_listed_and_loads(paths, answers, tmp_path, monkeypatch):
    (broken := tmp_path / "broken.gguf").write_bytes(paths[0].read_bytes()[:-100])
    listed = [
        catalog.Listed("hf:o/broken", broken, 1, catalog.Owner.OURS),
        catalog.Listed("hf:o/half", paths[2], 1, catalog.Owner.OURS, fault="It did not finish."),
        catalog.Listed("hf:o/a:Q8_0", paths[0], 1, catalog.Owner.HUB),
        catalog.Listed("ollama:bee:8b", paths[1], 1, catalog.Owner.OLLAMA),
    ]
    monkeypatch.setattr(catalog, "listed", lambda environ: listed)
    models = roster([], listed=True)
    assert names(models) == ["hf:o/a:Q8_0", "ollama:bee:8b"]
    assert models.named("bee:8b").name == "ollama:bee:8b"
    models = roster([paths[1]], listed=True)
    assert names(models) == ["b", "hf:o/a:Q8_0"] and models.named("ollama:bee:8b").is_default
    del listed[2:]
    with pytest.raises(ModelError, match="none of the 2 on this machine loads"):
        roster([], listed=True)


def test_ollamas_usual_tag_may_be_left_out(paths, monkeypatch):
    names = ("ollama:bee:latest", "ollama:bee:8b")
    listed = [
        catalog.Listed(n, p, 1, catalog.Owner.OLLAMA) for n, p in zip(names, paths[:2], strict=True)
    ]
    monkeypatch.setattr(catalog, "listed", lambda environ: listed)
    models = roster([], listed=True)
    assert models.named("bee").name == models.named("bee:latest").name == names[0]


def test_a_tokenizer_that_would_not_load_is_found_at_the_start(paths, tmp_path):
    bad = write_small(tmp_path / "bad.gguf", 0, metadata={"tokenizer.ggml.model": "rwkv"})
    with pytest.raises(ModelError, match=r"-m .*bad.gguf: .*rwkv"):
        roster([paths[0], bad])


def test_a_draft_goes_to_the_models_that_it_suits(paths, odd, caplog):
    models = roster([paths[0], odd, paths[2]], draft_model=str(paths[2]))
    assert [each.open(silent).options.draft_model for each in models] == [paths[2], None, None]
    assert "c.gguf cannot draft for odd: its vocabulary" in caplog.text


def test_a_template_goes_to_models_that_have_the_same_one(paths):
    models = roster(paths[:2], loading={"chat_template": "{{ messages[0].content }}!"})
    chat = [{"role": "user", "content": "Hi"}]
    assert [each.open(silent).prompter().chat(chat, 99) for each in models] == [[*b"Hi!"]] * 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-m {a} -m absent.gguf", "-m absent.gguf: "),
        ("-m {a} -m {b} --alias x", "one --alias for each -m"),
        ("-m {a} -m {b} -a x -a x", "a name of its own"),
        ("-m {a} --unload-after -1", "0 seconds or more"),
        ("-m {a} --unload-after nan", "0 seconds or more"),
        ("-m {a} -m {odd} --chat-template chatml", "a and odd differ"),
        ("-m {a} -m {odd} --tokenizer-pre qwen2", "a and odd differ"),
        ("-m {a} -m {b} --chat-template {{%if%}}", "template"),
        ("-m {a} -m {b} --tokenizer-pre nonsense", "nonsense"),
        ("-m {a} -m {b} --draft-model {odd}", "Nor can it for the others"),
        ("-m {a} -m {b} --spec mtp", "a would not draft with a head"),
        ("-m {a} -m {b} --prompt-cache {a}", "as a folder"),
        ("-m {a} -m {b} --io vfio:0000:ff:1f.7", "Serve that model alone"),
    ],
)
def test_what_could_not_be_served_is_refused_at_the_start(
    paths, odd, capsys, monkeypatch, flags, words
):
    monkeypatch.setattr("ntransformer.server.leftovers.use_one_heap", lambda: None)
    monkeypatch.setattr("ntransformer.cli.console.show_log", lambda verbose: None)
    monkeypatch.setattr("ntransformer.server.app.Service", None)
    given = [each.format(a=paths[0], b=paths[1], odd=odd) for each in flags.split()]
    assert main.run(["serve", "--port", "0", *given]) == 1
    assert words in capsys.readouterr().err


@pytest.mark.load
def test_a_lone_model_under_an_alias_is_unloaded_and_comes_back(cli, paths, answers):
    with serve_command(cli, "-m", paths[1], "-a", "mine", "--unload-after", 0.1) as (_, port):
        until(lambda: not json.loads(fetch(port, "/v1/models/mine").text)["loaded"])
        body = fetch(port, TEXT, ASK | {"model": "any"}).text
        assert (json.loads(body)["model"], text_of(body)) == ("mine", answers["b"])


@pytest.mark.load
def test_all_finds_a_model_of_lm_studios(cli, paths, answers, tmp_path, monkeypatch):
    write_small(tmp_path / ".lmstudio/models/owner/repo/found.gguf", 1)
    monkeypatch.setenv("HOME", str(tmp_path))
    with serve_command(cli, "-m", paths[0], "--all") as (_, port):
        assert text_of(fetch(port, TEXT, ASK | {"model": "found"}).text) == answers["b"]
        assert text_of(fetch(port, TEXT, ASK).text) == answers["a"]


@pytest.mark.load
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_a_load_ends_the_server_and_tells_the_client(cli, paths, tmp_path, number):
    large = write_small(tmp_path / "large.gguf", 0, layers=60, width=256, ffn=2048)
    with (
        serve_command(cli, "-m", paths[0], "-m", large) as (process, port),
        closing(send(port, TEXT, ASK | {"model": "large", "max_tokens": 250, "n": 8})) as client,
    ):
        next(line for line in process.stderr if line.startswith(b"Loading large"))
        process.send_signal(number)
        assert client.getresponse().status == 503
        assert b"Traceback" not in process.communicate(timeout=60)[1]
        assert process.returncode in (130, -signal.SIGTERM)
