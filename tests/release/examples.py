"""The examples of the README and the docs, and a folder in which to follow them as a reader would.

Each file that an example names and does not make itself is there, as a tiny model or a short text.
"""

import json
import os
import re
import shlex
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ntransformer.formats.quant import Q4_0, Q8_0
from tests.server.live import HELLO, fetch
from tests.support.tiny import write_tiny

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
INLINE = re.compile(r"`((?:ntransformer|python bench/)[^`\n]* -m [^`\n]+)`")
NAMED = re.compile(r"[\w.-]+\.(?:gguf|txt|raw|jsonl)\b|\bMODEL\b")
PROSE = " ".join(f"Sentence {n} says that {n} and {n + 1} make {2 * n + 1}." for n in range(400))


class Example(NamedTuple):
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def commands(self):
        """Without comments. A part in brackets is optional, and is taken."""
        lines = re.split(r"\n| && ", self.text.replace("\\\n", " ").strip())
        return [re.sub(r"\s+# .*|\[(--.*?)\]", r"\1", line) for line in lines]


def examples():
    for page in PAGES:
        text = page.read_text()
        found = [(each.start(), each[1], each[2]) for each in FENCED.finditer(text)]
        found += [(each.start(), "sh", each[1]) for each in INLINE.finditer(text)]
        for start, language, code in sorted(found):
            yield Example(page.name, text.count("\n", 0, start) + 1, language, code)


def write_stand_in(path, text):
    """`text` is the command that names the file."""
    name = path.name.lower()
    if name.endswith(".jsonl"):
        path.write_text(json.dumps({"messages": HELLO, "max_tokens": 4}) + "\n")
    elif name.endswith((".txt", ".raw")):
        path.write_text(PROSE)
    else:
        hybrid = "qwen3" in name or "35b" in name or "mtp-" in text
        sparse = re.search(r"-a\d|35b", name)
        write_tiny(
            path,
            family=("qwen35moe" if sparse else "qwen35") if hybrid else "llama",
            head="side" if name.startswith("mtp-") else hybrid,
            layers=8 if "lossy" in text else 2,
            experts=8 if sparse else None,
            type=Q4_0 if "q4" in name else Q8_0,
            # A chat's reply has no other end, since these models never draw an end token.
            context=4224 if "bench" in text or "perplexity" in text else 512,
        )


class Reader:
    """Has the programs of one installation on its path, an empty home, and only the mock hub."""

    def __init__(self, folder, programs, hub, source=None):
        self.folder, self.hub = folder, hub
        folder.mkdir()
        (folder / "bench").symlink_to(ROOT / "bench")
        self.environment = {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(source or ""),
            "HOME": str(folder / "home"),
            "XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"],
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "OLLAMA_MODELS": str(folder / "ollama"),
            "OPENBLAS_NUM_THREADS": "1",
            "LANG": "C.UTF-8",
        }

    def prepare(self, text):
        made = re.findall(r"(?:-o|>) (\S+)", text)
        for name in set(NAMED.findall(text)) - set(made):
            if not (self.folder / name).exists():
                write_stand_in(self.folder / name, text)
        if "OWNER/REPO" in text:
            self.hub.repo, self.hub.files = "OWNER/REPO", {}
            for name in ("model-Q4_K_M.gguf", "model-Q8_0.gguf"):
                write_stand_in(path := self.folder.with_name(name), text)
                self.hub.files[name] = path.read_bytes()
        elif repository := re.search(r"convert (\S+/\S+)", text):
            self.hub.repo = repository[1]

    def start(self, command):
        self.prepare(command)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        words = ["bash", "-e", "-o", "pipefail", "-c", command]
        return subprocess.Popen(words, cwd=self.folder, env=self.environment, **pipes)

    def run(self, command):
        """Returns stdout. A chat gets one turn, and a server one request."""
        if command.startswith("ntransformer serve"):
            with self.serving(command) as port:
                for model in json.loads(fetch(port, "/v1/models").text)["data"]:
                    body = {"model": model["id"], "messages": HELLO, "max_tokens": 4}
                    assert fetch(port, "/v1/chat/completions", body).status == 200
                assert fetch(port, "/").status == 200
            return ""
        with self.start(command) as process:
            try:
                out, err = process.communicate(b"Hello\n", 300)
            finally:
                process.kill()
        assert process.returncode == 0, f"{command}\n{err.decode()}"
        assert b"Traceback" not in err, err.decode()
        return out.decode()

    @contextmanager
    def serving(self, command="ntransformer serve -m model.gguf"):
        """Yields the port, which is a free one, since 8080 may be someone's."""
        with self.start(f"exec {command} --port 0") as process:
            try:
                said = b""
                while not (found := re.search(rb"http://[\d.]+:(\d+)", said)):
                    line = process.stderr.readline()
                    assert line, said.decode()
                    said += line
                yield int(found[1])
                process.send_signal(signal.SIGTERM)
                assert b"Traceback" not in process.communicate(timeout=60)[1]
            finally:
                process.kill()

    def python(self, code):
        self.prepare(code)
        (self.folder / "example.py").write_text(code)
        return self.run("python example.py")


def words_after(program, command):
    words = shlex.split(command)
    return words[words.index(program) + 1 :]
