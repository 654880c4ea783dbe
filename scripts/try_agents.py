"""Has real coding agents edit a file through the server, and reports how much prompt is reused.

    npm install --prefix /tmp/agents opencode-ai @openai/codex @anthropic-ai/claude-code
    python scripts/try_agents.py /tmp/agents/node_modules/.bin

The model is a tiny one with random weights and a token for each byte, whose draws are dictated: it
thinks, reads the file, edits it, and says that it is done. Each agent has an empty home folder and
environment. All run in a network namespace that has only loopback, which takes `unshare` and `ip`.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from ntransformer.formats.synth.vocabulary import CHATML
from ntransformer.protocol.request_parser import RequestParser
from ntransformer.server.app import Limits
from ntransformer.server.guards import Access
from tests.server.live import serving
from tests.support.tiny import write_tiny

CONTEXT, KEY = 131_072, "dummy"
TASK, BEFORE, AFTER = "Fix the typo in note.txt.", "Hello, wrold.\n", "Hello, world.\n"
LEAST_REUSED = 0.9


class Run(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    calls: list[tuple[str, dict[str, str]]]


def opencode(url: str, home: Path, note: Path) -> Run:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": KEY},
        "models": {"local": {"limit": {"context": CONTEXT, "output": 8192}}},
    }
    config = {"model": "ntransformer/local", "provider": {"ntransformer": provider}}
    quiet = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
    return Run(
        ["opencode", "run", TASK],
        {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}
        | {f"OPENCODE_DISABLE_{name}": "1" for name in quiet},
        [
            ("read", {"filePath": str(note)}),
            ("edit", {"filePath": str(note), "oldString": "wrold", "newString": "world"}),
        ],
    )


def codex(url: str, home: Path, note: Path) -> Run:
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
model = "local"
model_provider = "ntransformer"
model_context_window = {CONTEXT}
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.ntransformer]
name = "NTransformer"
base_url = "{url}/v1"
env_key = "NTRANSFORMER_API_KEY"
""")
    change = f"*** Begin Patch\n*** Update File: {note.name}\n@@\n-{BEFORE}+{AFTER}*** End Patch"
    return Run(
        ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK],
        {"NTRANSFORMER_API_KEY": KEY},
        [
            ("exec_command", {"cmd": f"cat {note.name}"}),
            ("exec_command", {"cmd": f"apply_patch <<'END'\n{change}\nEND"}),
        ],
    )


def claude(url: str, home: Path, note: Path) -> Run:
    return Run(
        ["claude", "--print", TASK, "--permission-mode", "acceptEdits"],
        {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": KEY,
            "ANTHROPIC_MODEL": "local",
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_TELEMETRY": "1",
            "DISABLE_AUTOUPDATER": "1",
        },
        [
            ("Read", {"file_path": str(note)}),
            ("Edit", {"file_path": str(note), "old_string": "wrold", "new_string": "world"}),
        ],
    )


AGENTS = {agent.__name__: agent for agent in (opencode, codex, claude)}


@dataclass(frozen=True)
class Recital:
    """A logits processor that leaves only the next of its tokens."""

    tokens: list[int]

    def __call__(self, logits: Any, drawn: list[int]) -> None:
        logits[self.tokens[min(len(drawn), len(self.tokens) - 1)]] += 1000

    def preview(self, drawn: list[int], guessed: list[int], tokens: list[int]) -> list[float]:
        return [0.0] * len(tokens)


def lines(run: Run) -> deque[str]:
    calls = (json.dumps({"name": name, "arguments": given}) for name, given in run.calls)
    said = [*(f"<tool_call>\n{call}\n</tool_call>" for call in calls), "The typo is fixed."]
    return deque(f"<think>\nStep {n}.\n</think>\n\n{text}" for n, text in enumerate(said, 1))


def try_agent(agent: Callable[..., Run], programs: Path, model: Path, folder: Path) -> bool:
    home, work = folder / "home", folder / "work"
    home.mkdir(parents=True)
    work.mkdir()
    (note := work / "note.txt").write_text(BEFORE)
    turns, begin = [], RequestParser.begin

    def recite(parser: RequestParser, body: Any) -> tuple[Recital]:
        """A request with no tools is on the side, as for a title."""
        text = script.popleft() if body.tools and script else "A typo"
        return (Recital([*text.encode(), live.engine.prompter.tokenizer.eos]),)

    def record(parser: RequestParser, url: str, given: Any, seed: int) -> Any:
        builder = begin(parser, url, given, seed)
        if given.get("tools"):
            turns.extend(builder.generations)
        return builder

    with (
        serving(model, Access(api_key=KEY), Limits(8 << 20, 16), ctx_size=CONTEXT) as live,
        patch.object(RequestParser, "_biases", recite),
        patch.object(RequestParser, "begin", record),
    ):
        run = agent(live.url, home, note)
        script = lines(run)
        path = [programs, Path(shutil.which("node") or "/usr/bin/node").parent, "/usr/bin", "/bin"]
        environment = {"HOME": str(home), "PATH": ":".join(map(str, path)), **run.environment}
        options: Any = {"env": environment, "cwd": work, "stdin": subprocess.DEVNULL, "text": True}
        version = subprocess.check_output([run.command[0], "--version"], **options).strip()
        ended = subprocess.run(run.command, capture_output=True, timeout=900, **options)
    stats = [turn.result().stats for turn in turns]
    shares = [each.cached_tokens / each.prompt_tokens for each in stats]
    edited = note.read_text() == AFTER
    print(f"{agent.__name__} {version}: status {ended.returncode}, file edited: {edited}")
    for each, share in zip(stats, shares, strict=True):
        print(f"  {each.prompt_tokens:,} tokens, {each.cached_tokens:,} reused ({share:.1%})")
    # A request too many is an agent that could not read a stream, and asked again.
    passed = edited and not ended.returncode and len(turns) == len(run.calls) + 1
    passed = passed and min(shares[1:]) >= LEAST_REUSED
    if not passed:
        print(ended.stdout[-2000:], ended.stderr[-2000:], sep="\n", file=sys.stderr)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("programs", type=Path, help="the folder that holds the agents")
    parser.add_argument("--agent", action="append", choices=AGENTS, help="default: all")
    parser.add_argument("--family", default="llama", help="the architecture, such as qwen35")
    parser.add_argument("--template", type=Path, help="one whose calls are JSON in <tool_call>")
    given = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "-", sys.executable, *sys.argv]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *inside])
    template = given.template.read_text() if given.template else CHATML.template + "{# <think> #}"
    # Codex will not set up apply_patch in a home folder under /tmp.
    with tempfile.TemporaryDirectory(dir=os.environ.get("TMPDIR", "/var/tmp")) as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        sizes: Any = {"layers": 2, "width": 64, "ffn": 64, "heads": 1, "kv_heads": 1}
        model = write_tiny(
            Path(scratch, "tiny.gguf"),
            family=given.family,
            context=CONTEXT,
            dialect=replace(CHATML, template=template),
            **sizes,
        )
        passed = [
            try_agent(AGENTS[name], given.programs.resolve(), model, Path(scratch, name))
            for name in given.agent or AGENTS
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
