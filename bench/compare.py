"""Runs `ntransformer bench` and `llama-bench` on the same file, and prints the ratios.

    python bench/compare.py MODEL --llama DIR [--prompt-tokens 512] [-n 128] [--depth 0,4096]
        [--ours "--vram 23GiB --ram 42GiB"] [--theirs "-ngl 44 --no-host 1"]... [--portable]

llama.cpp is credited with its best figure over all --theirs settings. --portable times us a second
time with only what an RTX 3090 has: no dependent launch, and 99 KB of shared memory.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

Test = tuple[str, int, int]
"""Kind, tokens and depth."""

PORTABLE = """
from functools import partial
from ntransformer.cli.main import main
from ntransformer.devices.cuda import driver
driver.Driver = partial(driver.Driver, portable=True)
main()
"""


def json_from(*command: object) -> object:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout)


def ours(given: argparse.Namespace, *program: str) -> dict:
    return json_from(
        *(sys.executable, *program, "bench", "-m", given.model, "--json", "-q"),
        *("--prompt-tokens", given.prompt_tokens, "-n", given.n, "--depth", given.depth),
        *("--repeat", given.repeat, *shlex.split(given.ours)),
    )


def theirs(given: argparse.Namespace, settings: str) -> dict[Test, float]:
    """A -p, -n or -d among the settings replaces ours, since llama-bench would run both."""
    own = shlex.split(settings)
    usual = {"-p": given.prompt_tokens, "-n": given.n, "-d": given.depth, "-r": given.repeat}
    usual["-fa"] = "on"
    flags = [word for flag, value in usual.items() if flag not in own for word in (flag, value)]
    rows = json_from(given.llama / "llama-bench", "-m", given.model, "-o", "json", *flags, *own)
    best: dict[Test, float] = {}
    for row in rows:
        kind = "prefill" if row["n_prompt"] else "decode"
        test = kind, row["n_prompt"] or row["n_gen"], row["n_depth"]
        best[test] = max(best.get(test, 0), statistics.median(row["samples_ts"]))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama", type=Path, required=True, help="folder of a native llama-bench")
    parser.add_argument("--prompt-tokens", default="512")
    parser.add_argument("-n", default="128")
    parser.add_argument("--depth", default="0")
    parser.add_argument("--repeat", default="3")
    parser.add_argument("--ours", default="", help="more flags for ntransformer bench")
    parser.add_argument("--theirs", action="append", help="flags for llama-bench; repeatable")
    parser.add_argument("--portable", action="store_true")
    parser.add_argument("--json", type=Path, help="append every figure to this file")
    given = parser.parse_args()

    reports = {"ours": ours(given, "-m", "ntransformer")}
    if given.portable:
        reports["portable"] = ours(given, "-c", PORTABLE)
    peers = {settings: theirs(given, settings) for settings in given.theirs or [""]}

    print(f"{given.model.name} on {reports['ours']['device']}, tok/s")
    columns = "".join(f"{name:>10}{'ratio':>7}{'of limit':>9}" for name in reports)
    print(f"{'test':<14}{'depth':>6}{'llama.cpp':>11}{columns}  llama.cpp's settings")
    for timings in zip(*(report["tests"] for report in reports.values()), strict=True):
        test = timings[0]["kind"], timings[0]["tokens"], timings[0]["depth"]
        best, settings = max((peer.get(test, 0), settings) for settings, peer in peers.items())
        line = f"{f'{test[0]} {test[1]}':<14}{test[2]:>6}{best:>11.2f}"
        for timing in timings:
            share = f"{timing['share_of_limit']:.0%}" if timing["share_of_limit"] else ""
            ratio = f"{timing['tok_s'] / best:.2f}" if best else ""
            line += f"{timing['tok_s']:>10.2f}{ratio:>7}{share:>9}"
        print(f"{line}  {settings}")
    if given.json:
        peer_rows = {settings: list(peer.items()) for settings, peer in peers.items()}
        with given.json.open("a") as file:
            print(json.dumps({"model": given.model.name, **reports, "peer": peer_rows}), file=file)


if __name__ == "__main__":
    main()
