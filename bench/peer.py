"""Times llama.cpp on a file, with its own programs and by its own clocks."""

import json
import random
import shlex
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

PROMPT_TOKENS, WARM_UP_TOKENS, DECODE_CONTEXT = 16, 4, 1024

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
    with serving(llama, model, f"-c {DECODE_CONTEXT} {settings}") as server:
        runs = [
            server.complete(draw.choices(range(1000, 30000), k=PROMPT_TOKENS), count)
            for count in (WARM_UP_TOKENS, *[tokens] * repeat)
        ]
        middle = sorted(runs[1:], key=lambda each: each["predicted_per_second"])[repeat // 2]
        return middle | {"vram_mib": server.vram_mib()}


def at_depth(
    llama: Path, model: Path, settings: Sequence[str], prompt: list[int], last: int, new: int
) -> tuple[float, ...]:
    """The speeds of the whole prompt and of its `last` tokens, and the GiB of VRAM for those. Then
    the best speed of decoding, and its GiB.

    The first settings read the prompt. Any others start from the state that those have saved.
    """
    with tempfile.TemporaryDirectory(dir=model.parent) as folder:
        # A checkpoint would cut the prompt's last batch in pieces.
        usual = f"-c {len(prompt) + 512} --ctx-checkpoints 0 --slot-save-path {folder}"
        with serving(llama, model, f"{usual} {settings[0]}") as server:
            server.complete(prompt[:PROMPT_TOKENS][::-1], 2 * new)
            parts = [server.complete(each, 1, reuses=True) for each in (prompt[:-last], prompt)]
            if settings[1:]:
                server.slot("save")
            decodes = [_decode_on(server, prompt, new)]
        for other in settings[1:]:
            with serving(llama, model, f"{usual} {other}") as server:
                server.complete(prompt[:PROMPT_TOKENS], WARM_UP_TOKENS)
                server.slot("restore")
                decodes.append(_decode_on(server, prompt, new))
    whole = 1e3 * sum(each["prompt_n"] for each in parts) / sum(each["prompt_ms"] for each in parts)
    return whole, parts[1]["prompt_per_second"], decodes[0][1], *max(decodes)


def _decode_on(server: "Server", prompt: list[int], new: int) -> tuple[float, float]:
    found = server.complete([*prompt, prompt[0]], 3 * new, reuses=True)
    if found["prompt_n"] > 1:
        raise RuntimeError("llama.cpp has read the prompt again.")
    return found["predicted_per_second"], server.vram_mib() / 1024


class Server:
    def __init__(self, address: str, others_mib: float) -> None:
        self._address, self._others_mib, self._draw = address, others_mib, random.Random(0)

    def complete(self, prompt: list[int], count: int, *, reuses: bool = False) -> Timings:
        """It samples as `bench --routing own` does, so both engines meet such routing."""
        body = {"prompt": prompt, "n_predict": count, "cache_prompt": reuses, "ignore_eos": True}
        body |= {"temperature": 100, "top_k": 40, "top_p": 1, "min_p": 0}
        return self._post("completion", body | {"seed": self._draw.getrandbits(30)})["timings"]

    def slot(self, action: str) -> None:
        self._post(f"slots/0?action={action}", {"filename": "state"})

    def vram_mib(self) -> float:
        return _vram_mib() - self._others_mib

    def _post(self, path: str, body: dict) -> dict:
        request = urllib.request.Request(f"{self._address}/{path}", json.dumps(body).encode())
        with urllib.request.urlopen(request) as response:
            return json.load(response)


@contextmanager
def serving(llama: Path, model: Path, settings: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [llama / "llama-server", "-m", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["-np", "1", "-fa", "on", "--fit", "off", "-cram", "0", *shlex.split(settings)]
    address = f"http://127.0.0.1:{port}"
    server = Server(address, _vram_mib())
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stderr=log, stdout=log) as run:
        try:
            while not _is_up(address):
                if run.poll() is not None:
                    raise OSError(f"it has ended with status {run.returncode}")
                time.sleep(0.2)
            yield server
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
