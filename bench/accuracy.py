"""Perplexity beside llama.cpp's, on the same files and text.

    python bench/accuracy.py MODEL... [--chunks 8] [--device cpu] [--threads N] [--llama DIR]

The text is the language reference that ships with Python, unless --text names another.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

CONTEXT = 512


def output_of(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def default_text() -> str:
    parts = (topics[name] for name in ("execmodel", "objects", "specialnames"))
    return " ".join("".join(parts).split())[:60_000]


def compare(given: argparse.Namespace, model: Path, text: Path) -> tuple[float, float]:
    """Our perplexity and llama.cpp's."""
    common: list[object] = ["-m", model, "-f", text, "-c", CONTEXT, "--chunks", given.chunks]
    if given.threads:
        common += ["--threads", given.threads]
    command = (sys.executable, "-m", "ntransformer", "perplexity", "--json", "-q")
    ours = output_of(*command, *common, "--device", given.device)
    theirs = output_of(given.llama / "llama-perplexity", *common, "-b", CONTEXT, "--no-warmup")
    return (
        json.loads(ours.splitlines()[0])["perplexity"],
        float(re.findall(r"Final estimate: PPL = ([\d.]+)", theirs)[-1]),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int, help="for both programs")
    parser.add_argument("--llama", type=Path, default=Path(), help="folder of llama-perplexity")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text = given.text or Path(folder) / "text.txt"
        if not given.text:
            text.write_text(default_text(), encoding="utf-8")
        print(f"{'file':<28}{'ours':>10}{'llama.cpp':>11}{'difference':>12}")
        for model in given.models:
            ours, theirs = compare(given, model, text)
            line = f"{model.name:<28}{ours:>10.3f}{theirs:>11.3f}{ours / theirs - 1:>+12.2%}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
