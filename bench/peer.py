"""Times llama.cpp on a file, with its own programs and by its own clocks."""

import json
import random
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PROMPT_TOKENS, WARM_UP_TOKENS = 16, 4

Timings = dict[str, float]


def prefill(llama: Path, model: Path, settings: str, tokens: int, repeat: int) -> float:
    command = [llama / "llama-bench", "-m", model, "-o", "json", "-fa", "on", "-n", "0"]
    command += ["-p", str(tokens), "-r", str(repeat), *shlex.split(settings)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-1000:])
    return max(statistics.median(row["samples_ts"]) for row in json.loads(done.stdout))


def decode(llama: Path, model: Path, settings: str, tokens: int, repeat: int) -> Timings:
    """Through llama-server, since llama-bench has neither drafts nor the expert cache."""
    draw = random.Random(0)
    with _serving(llama, model, f"-c 1024 {settings}") as complete:
        runs = [
            complete(draw.choices(range(1000, 30000), k=PROMPT_TOKENS), count, False)
            for count in (WARM_UP_TOKENS, *[tokens] * repeat)
        ]
        middle = sorted(runs[1:], key=lambda each: each["predicted_per_second"])[repeat // 2]
        return middle | {"vram_mib": _vram_mib()}


def at_depth(llama: Path, model: Path, settings: str, prompt: list[int], known: int) -> Timings:
    """Of the prompt beyond its `known` tokens, and of decoding after it."""
    with _serving(llama, model, f"-c {len(prompt) + 512} {settings}") as complete:
        complete(prompt[: known or PROMPT_TOKENS], 1, True)
        found = complete(prompt, 64, True)
        print(f"llama.cpp took {_vram_mib():.0f} MiB with {settings}", file=sys.stderr)
        return found


@contextmanager
def _serving(
    llama: Path, model: Path, settings: str
) -> Iterator[Callable[[list[int], int, bool], Timings]]:
    """It samples as `bench --routing own` does, so both engines meet the same kind of routing."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [llama / "llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["-np", "1", "-fa", "on", "--fit", "off", *shlex.split(settings)]
    address, draw = f"http://127.0.0.1:{port}", random.Random(0)

    def complete(prompt: list[int], count: int, reuses: bool) -> Timings:
        body = {"prompt": prompt, "n_predict": count, "cache_prompt": reuses, "ignore_eos": True}
        body |= {"temperature": 100, "top_k": 40, "top_p": 1, "min_p": 0}
        body |= {"seed": draw.getrandbits(30)}
        request = urllib.request.Request(f"{address}/completion", json.dumps(body).encode())
        with urllib.request.urlopen(request) as response:
            return json.load(response)["timings"]

    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stderr=log, stdout=log) as run:
        try:
            while not _is_up(address):
                if run.poll() is not None:
                    raise OSError(f"it has ended with status {run.returncode}")
                time.sleep(0.2)
            yield complete
        except OSError as error:
            log.seek(0)
            raise RuntimeError(f"{error}\n{log.read()[-1500:].decode(errors='replace')}") from None
        finally:
            run.kill()


def _is_up(address: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{address}/health"):
        return True
    return False


def _vram_mib() -> float:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError, IndexError):
        return float(subprocess.run(query, capture_output=True, text=True).stdout.split()[0])
    return 0.0
