"""Clients that keep the server waiting, and the log."""

import json
import logging
import re
import socket
import threading
from contextlib import ExitStack, closing

import pytest

from ntransformer.protocol.bodies import dump_json
from ntransformer.server import answer
from ntransformer.server.intake import Limits
from ntransformer.server.workers import json_pieces
from tests.server.live import HELLO, serving, until

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 1}
LONG = {"prompt": "a", "max_tokens": 1000, "n": 16, "ignore_eos": True, "logprobs": 20}


@pytest.fixture(scope="module")
def impatient(path):
    with serving(path, limits=Limits(1 << 16, 2, stall_seconds=0.3)) as live:
        yield live


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "ntransformer.server.request_log")
    return lambda: [each.message for each in caplog.records if each.name.endswith("request_log")]


def connect(live, data):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", live.port))
    client.sendall(data)
    return closing(client)


def post(body):
    data = json.dumps(body).encode()
    head = f"POST {TEXT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


@pytest.mark.parametrize("body", [LONG | {"stream": True}, LONG | {"max_tokens": 60}], ids=len)
def test_clients_that_never_read_lose_their_places(impatient, lines, body):
    with ExitStack() as clients:
        with impatient.held():
            for _ in range(2):
                clients.enter_context(connect(impatient, post(body)))
            until(lambda: impatient.service.dispatcher.unfinished == 32)
            assert impatient.fetch(TEXT, SHORT).status == 429
        until(lambda: sum(line.endswith("stopped reading") for line in lines()) == 2)
        assert impatient.fetch(TEXT, SHORT).status == 200
        assert impatient.metric("kv_pages_used") == 0


@pytest.mark.parametrize(("sent", "status"), [(0, b""), (20, b""), (-5, b"408")])
def test_a_request_that_never_ends_is_dropped(impatient, sent, status):
    with connect(impatient, post(SHORT)[:sent]) as client:
        try:
            response = client.recv(1000)
        except ConnectionResetError:
            response = b""
    assert response[9:12] == status


def test_a_slow_reader_pauses_only_its_own_stream_and_loses_nothing(live, monkeypatch):
    monkeypatch.setattr(answer, "MOST_UNSENT", 1000)
    dispatcher = live.service.dispatcher
    body = LONG | {"n": 2, "stream": True, "seed": 1}
    with connect(live, post(body)) as client:
        until(lambda: len(dispatcher._paused) == 2)
        assert live.fetch(TEXT, SHORT).status == 200
        text = b""
        while not text.endswith(b"\r\n0\r\n\r\n"):
            text += client.recv(1 << 20)
    events = re.sub(rb"\r\n[0-9a-f]+\r\n", b"", text).split(b"data: ")[1:-1]
    assert sum(len(json.loads(e)["choices"][0]["logprobs"]["tokens"]) for e in events) == 2000


def test_an_answer_past_the_limit_on_scores_is_refused(live, monkeypatch):
    monkeypatch.setattr(answer, "MOST_SCORES", 100)
    response = live.fetch(TEXT, LONG)
    assert response.status == 400 and "answer_too_large" in response.text


def test_others_are_answered_while_a_response_is_put_together(live, monkeypatch):
    entered, may_go_on = threading.Event(), threading.Event()

    def slow(value):
        entered.set()
        assert may_go_on.wait(60)
        return json_pieces(value)

    monkeypatch.setattr(answer, "json_pieces", slow)
    with closing(live.send(TEXT, SHORT)) as connection:
        assert entered.wait(60)
        assert live.fetch("/health").status == 200
        assert live.fetch(TEXT, SHORT | {"stream": True}).text.endswith("[DONE]\n\n")
        may_go_on.set()
        assert connection.getresponse().status == 200


def test_an_answer_written_in_pieces_is_the_same():
    value = {"a": [{"b": list(range(600)), "c": {"d": [[1], {}]}}, "é"], "e": [], "f": None}
    assert b"".join(json_pieces(value)) == dump_json(value)


def test_each_request_has_a_line_in_the_log(live, lines, caplog):
    # A line follows its answer, so the test before may still have one to come.
    live.fetch("/start")
    until(lambda: any("/start" in line for line in lines()))
    caplog.clear()
    body = {"messages": [*HELLO, {"role": "user", "content": "#" * 40}], "stop": "!"}
    for text in "Hello.", "Yes!":
        live.say(text)
        live.fetch(CHAT, body)
    live.puppet.script.clear()
    live.fetch("/health")
    live.fetch(TEXT, SHORT | {"n": 2, "ignore_eos": True})
    live.fetch("/%1b[2J%0aforged")
    until(lambda: len(lines()) == 4)
    first, second, several, wrong = lines()
    speed = r"at [\d,.]+ tok/s"
    assert re.fullmatch(
        rf"POST {CHAT} 200, prompt \d+ tokens \(\d+ reused\) {speed}, first token after [\d.]+ s, "
        rf"wrote 6 {speed}, [\d.]+ s in all: end of reply",
        first,
    )
    assert "(64 reused)" in second and second.endswith(": stop string")
    assert several.endswith(": token limit × 2")
    assert wrong.startswith(r"GET /\x1b[2J\nforged 404")
