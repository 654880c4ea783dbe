"""A Hugging Face hub on loopback. While its fixture is in use, no other host can be reached."""

import hashlib
import io
import json
import re
import socket
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from tests.models.checkpoints import LLAMA31

PIECE = 1 << 18
COMMIT = "1" * 40
REPO = "HuggingFaceTB/SmolLM2-360M-Instruct"


def size_of(content):
    return content.stat().st_size if isinstance(content, Path) else len(content)


def sibling(name, content):
    """A file that is given by its path may be huge and sparse, so its checksum is made up."""
    hashed = bytes(content)
    lfs = {"size": size_of(content), "sha256": hashlib.sha256(hashed).hexdigest()}
    return {"rfilename": name, "size": lfs["size"], "lfs": lfs | {"pointerSize": 130}}


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        """Returns the body's content, and its span in that."""
        hub, path = self.server, unquote(urlsplit(self.path).path)
        status, code = hub.refusal or (200, "")
        span = None
        if path.lower() == f"/api/models/{hub.repo}".lower():
            siblings = [sibling(*file) for file in hub.files.items()]
            body = json.dumps({"id": hub.repo, "sha": COMMIT, "siblings": siblings}).encode()
        elif not path.lower().startswith(f"/{hub.repo}/resolve/{COMMIT}/".lower()):
            status, code, body = 404, "RepoNotFound", b""
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            status, code, body = 401, "GatedRepo", b""
        else:
            body = hub.spoil(hub.files[path.partition(f"{COMMIT}/")[2]])
            if hub.ranges and (
                asked := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
            ):
                hub.starts.append(int(asked[1]))
                status, span = 206, range(size_of(body))[int(asked[1]) : int(asked[2]) + 1]
        span = range(size_of(body)) if span is None else span
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(bytes(body)).hexdigest())
        self.send_header("Content-Length", str(len(span)))
        self.end_headers()
        return body, span

    def do_GET(self):
        hub, name = self.server, self.path.rpartition("/")[2]
        hub.fetched.append(name)
        body, span = self.do_HEAD()
        span = span[: hub.hang_up_after] if "/resolve/" in self.path else span
        # What waits in a buffer counts as sent, and the system's own would hold megabytes.
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, PIECE)
        with body.open("rb") if isinstance(body, Path) else io.BytesIO(body) as file:
            file.seek(span.start)
            for start in span[::PIECE]:
                piece = file.read(min(PIECE, span.stop - start))
                hub.sent[name] += len(piece)
                self.wfile.write(piece)

    def log_message(self, *arguments):
        pass


def point_at(port, monkeypatch):
    """The client derives both of these from HF_ENDPOINT when it is imported."""
    endpoint = f"http://127.0.0.1:{port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)


@contextmanager
def serving(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {file.name: file.read_bytes() for file in LLAMA31.iterdir()}
    server.fetched, server.sent, server.refusal = [], Counter(), None
    server.repo, server.token, server.hang_up_after = REPO, None, None
    server.ranges, server.starts, server.spoil = True, [], lambda data: data
    server.handle_error = lambda *request: None
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    point_at(server.server_port, monkeypatch)
    look_up, strays = socket.getaddrinfo, []

    def loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            strays.append(host)
            raise OSError(f"{host} is not the mock hub")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
    assert not strays


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as server:
        yield server
