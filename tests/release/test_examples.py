"""Follows every example in the README and the docs, on tiny models and against a mock hub."""

import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import pytest

from ntransformer.cli.generate import generate
from ntransformer.cli.main import COMMANDS
from ntransformer.formats.synth.shapes import SHAPES
from tests.release.examples import PAGES, ROOT, Reader, examples, words_after, write_stand_in
from tests.server.live import fetch

NOT_RUN = {
    "make ": "would start these tests again",
    "sudo ": "takes a drive from the system, which only the guest of tests/qemu may do",
    "python bench/desktop.py": "needs a GPU and writes models of real size",
    "python bench/contexts.py": "needs a GPU and writes models of real size",
    "python bench/families.py": "needs a GPU and writes models of real size",
    "python bench/compare.py": "needs a native build of llama.cpp",
    "python bench/serving.py": "takes minutes by design",
    "python bench/speculation.py round": "needs a model that is larger than the budget",
    "compute-sanitizer ": "needs a GPU",
    "lm_eval ": "fetches its task. tests/server/test_load.py runs it on one of its own",
    "ANTHROPIC_BASE_URL=": "starts Claude Code, as scripts/try_agents.py does",
}
"""Commands that are only parsed, by the program that they are for if it is ours."""

PARSE_ONLY = """
import runpy, sys
from argparse import ArgumentParser

known = ArgumentParser.parse_known_args
ArgumentParser.parse_args = lambda parser: sys.exit(" ".join(known(parser)[1]) or 0)
ArgumentParser.parse_known_args = lambda parser: known(parser) and sys.exit(0)
sys.argv, sys.path[0] = sys.argv[1:], "bench"
runpy.run_path(sys.argv[0], run_name="__main__")
sys.exit("It parsed no arguments.")
"""


def in_language(language):
    found = [each for each in examples() if each.language == language]
    return pytest.mark.parametrize("example", found, ids=str)


def the_example(page, language, holding=""):
    wanted = (each for each in examples() if (each.page, each.language) == (page, language))
    (example,) = (each for each in wanted if holding in each.text)
    return example


@pytest.fixture
def reader(tmp_path, hub, cache_home):
    return Reader(tmp_path / "reader", Path(sys.executable).parent, hub, ROOT / "src")


def parse(reader, command):
    """Nothing is carried out."""
    subprocess.run(["bash", "-n", "-c", command], check=True)
    if command.startswith("make "):
        subprocess.run([*command.split(), "--dry-run"], cwd=ROOT, check=True, capture_output=True)
    elif command.startswith("python "):
        (reader.folder / "parse.py").write_text(PARSE_ONLY)
        reader.run(command.replace("python", "python parse.py", 1))
    elif " ntransformer " in command:
        words, found = words_after("ntransformer", command), generate
        among = {each.name: each for each in COMMANDS}
        while words and words[0] in among:
            found = among[words.pop(0)]
            among = found.commands if isinstance(found, click.Group) else {}
        assert not isinstance(found, click.Group)
        found.make_context("ntransformer", words).close()


def synthesize(reader, command):
    """The smallest shape shows that the flags work, and a tiny model then takes its place."""
    shape, name = re.search(r"--shape (\S+).* -o (\S+)", command).groups()
    assert shape in SHAPES
    reader.run(command.replace(shape, "smollm2-135m", 1) + " --layers 1")
    write_stand_in(reader.folder / name, "bench")


@pytest.mark.slow
@in_language("sh")
def test_commands(reader, example):
    if example.page == "c-api.md":
        (reader.folder / "main.c").write_text(the_example("c-api.md", "c").text)
    for command in example.commands:
        if command.startswith(tuple(NOT_RUN)):
            parse(reader, command)
        elif command.startswith("ntransformer synth"):
            synthesize(reader, command)
        else:
            reader.run(command)
    if example.page == "c-api.md":
        expected = reader.run("ntransformer -m model.gguf -p Hello -n 32")
        assert reader.run("./a.out") == expected.replace("\0", "\ufffd")


@pytest.mark.slow
@in_language("python")
def test_python(reader, example):
    if example.page == "families.md":
        assert example.text == (ROOT / "src/ntransformer/models/qwen3.py").read_text()
    elif ":8080" in example.text:
        with reader.serving() as port:
            code = example.text.replace(":8080", f":{port}")
            assert reader.python(f"{code}print(reply.object)") == "chat.completion\n"
    else:
        assert reader.python(example.text).strip()


@pytest.mark.slow
def test_the_rows_of_a_batch_and_their_results(reader):
    rows = the_example("batch.md", "json", '"messages"').text
    (reader.folder / "in.jsonl").write_text(rows + json.dumps({"prompt": "word " * 400}))
    reader.run("ntransformer batch in.jsonl -o out.jsonl -m model.gguf -n 4 --ordered")
    *answered, refused = map(json.loads, (reader.folder / "out.jsonl").read_text().splitlines())
    answer, error = map(json.loads, the_example("batch.md", "json", "batch_req").text.splitlines())
    for result in answered:
        assert (result.keys(), result["response"].keys()) == (
            answer.keys(),
            answer["response"].keys(),
        )
    assert refused["custom_id"] == error["custom_id"]
    assert refused["error"] | {"message": "..."} == error["error"]


@pytest.mark.slow
def test_the_bodies_of_requests_and_the_agents_settings(reader):
    chat, text = map(json.loads, the_example("requests.md", "json").text.splitlines())
    codex = tomllib.loads(the_example("server.md", "toml").text)
    opencode = json.loads(the_example("server.md", "json").text)
    provider, model = opencode["model"].split("/")
    assert model in opencode["provider"][provider]["models"]
    bases = (
        codex["model_providers"][codex["model_provider"]]["base_url"],
        opencode["provider"][provider]["options"]["baseURL"],
    )
    assert set(bases) == {"http://127.0.0.1:8080/v1"}
    with reader.serving() as port:
        reply = json.loads(fetch(port, "/v1/chat/completions", chat | {"model": model}).text)
        assert json.loads(reply["choices"][0]["message"]["content"]) in (True, False)
        reply = json.loads(fetch(port, "/v1/completions", text).text)
        assert reply["choices"][0]["text"] in ("yes", "no")


def test_no_example_is_left_out():
    """`text` is what a program prints, and `mermaid` a figure."""
    rest = [each for each in examples() if each.language not in ("sh", "python", "text", "mermaid")]
    assert [(each.page, each.language) for each in rest] == [
        *[("batch.md", "json")] * 2,
        ("c-api.md", "c"),
        ("requests.md", "json"),
        ("server.md", "toml"),
        ("server.md", "json"),
    ]
    commands = [line for each in examples() if each.language == "sh" for line in each.commands]
    assert all(any(line.startswith(start) for line in commands) for start in NOT_RUN)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in titles]
            assert anchor in anchors, f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])
