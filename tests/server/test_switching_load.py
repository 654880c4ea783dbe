"""The real command, switching between two models a hundred times under requests for both."""

import json
import re
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise
from pathlib import Path

import pytest

from ntransformer.protocol.request_parser import CHAT, MESSAGES, RESPONSES, TEXT
from tests.server.live import HELLO, fetch, metric, serve_command, until
from tests.server.several import ASK, answer_of, text_of, write_small

pytestmark = pytest.mark.load


def held(pid):
    process = Path(f"/proc/{pid}")
    return {
        "MiB": int(re.search(r"VmRSS:\s+(\d+)", (process / "status").read_text())[1]) / 1024,
        "threads": len([*(process / "task").iterdir()]),
        "files": len([*(process / "fd").iterdir()]),
        "mappings": len((process / "maps").read_text().splitlines()),
    }


def test_a_hundred_switches_lose_no_request_and_gain_no_memory(cli, tmp_path):
    """Either model, left behind once, would be more than the memory allowed for all of them."""
    shape = {"layers": 2, "width": 256, "ffn": 4096, "vocabulary": 8000}
    paths = [
        write_small(tmp_path / "dense.gguf", 1, **shape),
        write_small(tmp_path / "hybrid.gguf", 2, family="qwen35", **shape),
    ]
    expected = {path.stem: answer_of(path) for path in paths}
    assert len(set(expected.values())) == 2
    answered, enough = [], threading.Event()
    chat = {"messages": HELLO, "max_tokens": 2}
    others = [
        (CHAT, chat | {"json_schema": {"type": "boolean"}}),
        (MESSAGES, chat),
        (RESPONSES, {"input": "Hello", "max_output_tokens": 2}),
    ]

    def client(name):
        for number in count():
            response = fetch(port, TEXT, ASK | {"model": name, "stream": number % 2 == 0})
            assert response.status == 200 and text_of(response.text) == expected[name]
            url, body = others[number % 3]
            assert json.loads(fetch(port, url, body | {"model": name}).text)["model"] == name
            answered.extend([name] * 2)
            if enough.is_set():
                return

    def switch(times):
        goal = switches() + times
        enough.clear()
        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(client, name) for name in [*expected] * 2]
            try:
                until(lambda: switches() >= goal or any(c.done() for c in clients), 300)
            finally:
                enough.set()
        for each in clients:
            each.result()
        # With a model loaded, the number of its reader's threads would be a matter of chance.
        until(lambda: len(lines("POST")) == len(answered))
        until(lambda: lines("Loaded")[-1] < max(lines("Unloaded"), default=0))
        now = held(process.pid)
        assert metric(port, 'requests_total{outcome="ok"}') == len(answered)
        return now

    def lines(word):
        return [number for number, line in enumerate([*log]) if line.startswith(word)]

    def switches():
        loaded = [log[number].split()[1] for number in lines("Loaded")]
        return sum(one != other for one, other in pairwise(loaded))

    flags = "-m", paths[0], "-m", paths[1], "--threads", 2, "--unload-after", 1
    with serve_command(cli, *flags) as (process, port):
        log = []
        reader = threading.Thread(target=log.extend, args=(map(bytes.decode, process.stderr),))
        reader.start()
        first, last = switch(10), switch(100)
        process.kill()
        reader.join()
    print(first, last, f"{switches()} switches", Counter(answered), sep="\n")
    assert not lines("Warning"), log[lines("Warning")[0]]
    assert last["MiB"] - first["MiB"] < 4 < min(path.stat().st_size for path in paths) / 2**20
    assert last["mappings"] - first["mappings"] < 10
    assert (last["threads"], last["files"]) == (first["threads"], first["files"])
