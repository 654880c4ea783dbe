"""Perplexity beside llama.cpp's, on the same files and text.

    python bench/accuracy.py MODEL... [--chunks 8] [--device cpu] [--llama DIR]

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--llama", type=Path, default=Path(), help="folder of llama-perplexity")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text = given.text or Path(folder) / "text.txt"
        if not given.text:
            text.write_text(
                " ".join(
                    (topics["execmodel"] + topics["objects"] + topics["specialnames"]).split()
                )[:60_000]
            )
        print(f"{'file':<28}{'ours':>10}{'llama.cpp':>11}{'difference':>12}")
        for model in given.models:
            common = ("-m", model, "-f", text, "-c", CONTEXT, "--chunks", given.chunks)
            ours = output_of(
                sys.executable,
                "-m",
                "ntransformer",
                "perplexity",
                *common,
                "--device",
                given.device,
                "--json",
                "-q",
            )
            theirs = output_of(given.llama / "llama-perplexity", *common, "-b", CONTEXT)
            a = json.loads(ours.splitlines()[0])["perplexity"]
            b = float(re.findall(r"Final estimate: PPL = ([\d.]+)", theirs)[-1])
            print(f"{model.name:<28}{a:>10.3f}{b:>11.3f}{a / b - 1:>+12.2%}", flush=True)


if __name__ == "__main__":
    main()
