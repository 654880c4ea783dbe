"""Prints what programs can rely on, a fact on each line, for whichever version is on the path.

python -m tests.release.surface      (in a stage: see stage.py)
"""

import dataclasses
import http.client
import inspect
import io
import json
import re
import subprocess
import sys
import typing
from contextlib import closing, redirect_stdout
from pathlib import Path

import ntransformer
from ntransformer import capi
from ntransformer.capi.options import NAMES
from ntransformer.cli.generate import generate
from ntransformer.cli.main import COMMANDS, run
from ntransformer.engine.generation import Settings

PLAN_INTERNALS = {"placement", "rates", "assisted", "decode", "draft", "cpu_takes_experts"}
"""The planner's own working, which no page describes. So are a plan's methods."""

CPU = "--device cpu --threads 1"
COMMAND_LINES = (
    f"-m converted.gguf {CPU} -p Hello -n 2",
    f"-m windowed.gguf {CPU} -p Hello -n 2 --chat",
    f"plan -m deep.gguf {CPU} -c 64 --disk 1GB/s",
    f"bench -m windowed.gguf {CPU} --prompt-tokens 4 -n 4 --repeat 1 --spec lookup",
    f"bench -m deep.gguf {CPU} --readers",
    f"perplexity -m deep.gguf {CPU} -c 16 --chunks 1 -f surface.jsonl --early-exit 0.99",
    f"batch surface.jsonl -o surface-results.jsonl -m windowed.gguf {CPU} -n 2",
    "doctor",
    "nvme check",
)
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
TEXT = {"prompt": "Hi", "max_tokens": 2}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
REQUESTS = (
    ("POST", "/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 1}),
    ("POST", "/v1/chat/completions", CHAT | STREAM),
    ("POST", "/v1/chat/completions", {}),
    ("POST", "/v1/completions", TEXT | {"logprobs": 0}),
    ("POST", "/v1/completions", TEXT | STREAM),
    *(("GET", path, None) for path in ("/v1/models", "/v1/models/windowed", "/status", "/health")),
    *(("GET", path, None) for path in ("/metrics", "/")),
    ("HEAD", "/health", None),
)
_KEYED_BY_DATA = ("drives", "top_logprobs")


def keys(value, path=""):
    """Every path into a JSON value."""
    if isinstance(value, list):
        for each in value:
            yield from keys(each, f"{path}[]")
    elif isinstance(value, dict):
        for key, each in value.items():
            yield f"{path}.{key}"
            if key not in _KEYED_BY_DATA:
                yield from keys(each, f"{path}.{key}")


def parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = f"at {place}" if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.description
        default = "" if each.default is each.empty or callable(each.default) else each.default
        yield f"{name}({each.name}) {where} {default!r}"


def attributes(kind):
    properties = inspect.getmembers(kind, lambda member: isinstance(member, property))
    return {field.name for field in dataclasses.fields(kind)} | {name for name, _ in properties}


def python():
    for name in ntransformer.__all__:
        yield name
        if inspect.isclass(kind := getattr(ntransformer, name)):
            yield from (f"{name} derives from {base.__name__}" for base in kind.__mro__[1:])
    yield from parameters("load", ntransformer.load)
    for name, member in vars(ntransformer.Model).items():
        if not name.startswith("_") or name in ("__enter__", "__exit__"):
            yield f"Model.{name}"
            yield from parameters(f"Model.{name}", member) if callable(member) else ()
    yield from (f"setting {name}" for name in typing.get_type_hints(Settings))
    with ntransformer.load("converted.gguf", device="cpu", threads=1) as model:
        result = model.generate("Hello", max_tokens=2)
        for name, value in {"Result": result, "Stats": result.stats, "Plan": model.plan}.items():
            for attribute in attributes(type(value)) - PLAN_INTERNALS:
                yield f"{name}.{attribute} {type(getattr(value, attribute)).__name__}"


def flags(commands=(generate, *COMMANDS), prefix=""):
    for command in commands:
        for flag in command.params:
            kind = "switch" if getattr(flag, "is_flag", False) else "value"
            for spelling in flag.opts:
                name = f"{prefix}{command.name} {spelling}"
                yield f"{name} {kind}, {'required' if flag.required else 'optional'}"
                yield from (f"{name} {choice}" for choice in getattr(flag.type, "choices", ()))
        yield from flags(getattr(command, "commands", {}).values(), f"{command.name} ")


def outputs():
    Path("surface.jsonl").write_text(f"{json.dumps(CHAT)}\n{json.dumps(TEXT)}\n{{}}\n")
    Path("surface-results.jsonl").unlink(missing_ok=True)
    for line in COMMAND_LINES:
        with redirect_stdout(io.StringIO()) as out:
            assert run([*line.split(), "--json"]) == 0, line
        name = "generate" if line.startswith("-") else line.split()[0]
        yield from (f"{name} {key}" for key in keys(json.loads(out.getvalue())))
    for line in Path("surface-results.jsonl").read_bytes().splitlines():
        yield from (f"batch's output {key}" for key in keys(json.loads(line)))


def _ask(port, method, path, body):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request(method, path, None if body is None else json.dumps(body))
        response = connection.getresponse()
        text, kind = response.read().decode(), response.headers.get_content_type()
    yield (name := f"{method} {path} {response.status} {kind}")
    for value in re.findall(r"^(?:data: )?(\{.*\})$", text, re.M) if "html" not in kind else ():
        yield from (f"{name} {key}" for key in keys(json.loads(value)))
    metrics = re.findall(r"^# TYPE (ntransformer_\w+(?<!_created) \w+)", text, re.M)
    yield from (f"{name} {metric}" for metric in metrics)


def routes():
    command = [sys.executable, "-m", "ntransformer", "serve", "-m", "windowed.gguf", "--port", "0"]
    with subprocess.Popen([*command, *CPU.split()], stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"http://[\d.]+:(\d+)", line) for line in server.stderr)
            port = int(next(filter(None, found))[1])
            for request in REQUESTS:
                yield from _ask(port, *request)
        finally:
            server.kill()


def c():
    header = Path(capi.__file__).with_name("include") / "ntransformer.h"
    text = subprocess.check_output(["cc", "-E", "-P", header], text=True)
    yield from (" ".join(declaration.split()) for declaration in text.split(";")[:-1])
    yield from (f"option {name}" for name in NAMES)


if __name__ == "__main__":
    for part in (python, flags, outputs, routes, c):
        for fact in sorted(set(part())):
            print(f"{part.__name__}: {fact}")
