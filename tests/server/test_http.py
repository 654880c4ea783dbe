"""Guards, limits, bad input and clients that leave."""

import gc
import json
import signal
import weakref
from contextlib import ExitStack, closing

import pytest

from ntransformer.protocol.request_parser import RequestParser
from ntransformer.server import answer
from ntransformer.server.guards import Access
from tests.server.live import HELLO, fetch, send, serve_command, serving, until

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 1}


def schema(content):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": content}}}


@pytest.mark.parametrize(
    ("url", "body", "words"),
    [
        (CHAT, b"{", "not valid JSON"),
        (CHAT, b'"\xff"', "not valid JSON"),
        (CHAT, b"[" * 50_000, "nested too deeply"),
        (CHAT, [], "JSON object"),
        (CHAT, {"messages": None}, "messages: Field required"),
        (CHAT, {"messages": []}, "non-empty"),
        (CHAT, {"messages": [{"role": "king", "content": ""}]}, "role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "Only text"),
        (CHAT, {"messages": [{"role": "user", "content": "?", "images": ["AA=="]}]}, "Only text"),
        (CHAT, {"messages": [{"role": "user", "content": "?"}], "image_data": [{}]}, "only text"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, "surrogate"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"temperature": float("nan")}, "finite"),
        (CHAT, {"top_p": 2}, "Top-p"),
        (CHAT, {"n": 0}, "n: "),
        (CHAT, {"max_tokens": -5}, "max_tokens"),
        (CHAT, {"seed": 2**70}, "seed"),
        (CHAT, {"stop": [1]}, "stop.0"),
        (CHAT, {"logit_bias": {"999999": 1}}, "no token 999999"),
        (CHAT, {"top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools.0.function"),
        (CHAT, {"tool_choice": "required"}, "Give some tools"),
        (CHAT, {"tool_choice": {"function": {"name": "x"}}}, "Add it to tools"),
        (CHAT, {"chat_template_kwargs": {"messages": 1}}, "cannot be set"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "no schema"),
        (CHAT, schema({"type": "colour"}), "colour"),
        (CHAT, schema({"$ref": "#/nowhere"}), "Schema cannot be used"),
        (CHAT, schema({"$dynamicRef": "#node"}), "dynamicRef"),
        (CHAT, {"save_prompt": True}, "--prompt-cache"),
        (TEXT, {"prompt": 5}, "prompt must be"),
        (TEXT, {"prompt": []}, "empty"),
        (TEXT, {"prompt": [1, "a"]}, "token ids"),
        (TEXT, {"prompt": ["a"] * 129}, "128 answers"),
        (TEXT, {"prompt": "a", "suffix": "b"}, "suffix"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_a_400_that_says_why(live, url, body, words):
    if url == CHAT and isinstance(body, dict):
        body = {"messages": HELLO, "stream": True} | body
    response = live.fetch(url, body)
    assert response.status == 400
    assert words in json.loads(response.text)["error"]["message"]


def test_wrong_routes_get_errors_of_the_same_shape(live):
    for url, status in ("/v1/embeddings", 404), (CHAT, 405), ("/docs", 404):
        response = live.fetch(url)
        assert response.status == status and CHAT in json.loads(response.text)["error"]["message"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]"}, 200),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "evil.example"}, 403),
        ({"Host": "localhost.evil.example"}, 403),
        ({"Host": "evil.example", "Origin": "http://evil.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://evil.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
    ids=str,
)
def test_foreign_hosts_and_origins_are_refused(live, headers, status):
    response = live.fetch(TEXT, SHORT, headers)
    assert response.status == status
    assert response.getheader("Access-Control-Allow-Origin") is None


def test_a_key_an_allowed_origin_and_a_refusing_template(path):
    site = "http://app.example"
    access = Access(api_key="sesame", hosts=frozenset({"box"}), origins=frozenset({site}))
    with serving(path, access, chat_template="{{ raise_exception('Not today') }}") as live:
        for key in (None, "Bearer other", "Bearer sésame", "Basic sesame"):
            headers = {"Authorization": key} if key else {}
            for url in ("/v1/models", "/metrics", "/status"):
                assert live.fetch(url, headers=headers).status == 401
        assert live.fetch(TEXT, SHORT).status == 401
        assert live.fetch("/health").status == live.fetch("/").status == 200
        asking = {"Origin": site, "Access-Control-Request-Method": "POST"}
        assert live.fetch(TEXT, headers=asking, method="OPTIONS").status == 200
        headers = {"Authorization": "Bearer sesame", "Host": "box:1", "Origin": site}
        response = live.fetch(TEXT, SHORT, headers)
        assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (200, site)
        response = live.fetch(CHAT, {"messages": HELLO}, headers)
        assert response.status == 400 and "Not today" in response.text


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_is_refused(live, chunked):
    body = json.dumps({"prompt": "a" * 70_000}).encode()
    response = live.fetch(TEXT, iter([body]) if chunked else body)
    assert response.status == 413 and "65,536 bytes" in response.text


def test_a_full_queue_refuses_and_those_who_leave_cost_nothing(live):
    """The first is in its prefill of two chunks, and the others are queued."""
    dispatcher, gone = live.service.dispatcher, 'requests_total{outcome="cancelled"}'
    before = live.metric(gone)
    live.puppet.rows.clear()
    with live.held():
        with ExitStack() as clients:
            for n in range(8):
                body = {"prompt": [n] * 900, "stream": n % 2 == 1}
                clients.enter_context(closing(live.send(TEXT, body)))
                assert live.puppet.entered.wait(60)
            until(lambda: dispatcher.unfinished == 8)
            response = live.fetch(TEXT, SHORT)
            assert (response.status, response.getheader("Retry-After")) == (429, "1")
            assert live.fetch("/health").status == 200
        until(lambda: live.metric(gone) == before + 8)
    assert live.fetch(TEXT, SHORT).status == 200
    assert live.puppet.rows == [512, 1]
    assert live.metric("kv_pages_used") == live.metric("sequences_waiting") == 0


def test_a_long_prefill_gets_headers_at_once_and_then_comments(live, monkeypatch):
    monkeypatch.setattr(answer, "KEEP_ALIVE_SECONDS", 0.02)
    with ExitStack() as cleanup:
        with live.held():
            connection = cleanup.enter_context(closing(live.send(TEXT, SHORT | {"stream": True})))
            response = connection.getresponse()
            assert response.getheader("Content-Type").startswith("text/event-stream")
            assert [response.readline() for _ in range(4)] == [b": working\n", b"\n"] * 2
        assert response.read().endswith(b'"length"}]}\n\ndata: [DONE]\n\n')


def test_nothing_of_a_request_outlives_it(live, monkeypatch):
    begun, begin = weakref.WeakSet(), RequestParser.begin

    def watched(*arguments):
        builder = begin(*arguments)
        begun.update([builder, *(each.sequence for each in builder.generations)])
        return builder

    monkeypatch.setattr(RequestParser, "begin", watched)
    with closing(live.send(TEXT, {"prompt": "a", "max_tokens": 900, "stream": True})) as leaver:
        leaver.getresponse().read(1)
        assert len(begun) == 2
    for stream in (False, True):
        assert live.fetch(CHAT, {"messages": HELLO, "n": 2, "max_tokens": 2, "stream": stream}).text
    monkeypatch.undo()
    # An idle thread still holds its last request.
    live.fetch(TEXT, SHORT)
    until(lambda: gc.collect() >= 0 and not begun, 10)


def test_metrics_count_tokens(live):
    names = ("generated_tokens_total", "prompt_tokens_total", "passes_total")
    before = [live.metric(name) for name in names]
    live.fetch(TEXT, {"prompt": [7] * 5, "max_tokens": 3, "ignore_eos": True})
    assert [live.metric(name) - old for name, old in zip(names, before, strict=True)] == [3, 5, 3]


def test_the_command_serves_and_tells_its_clients_when_it_stops(cli, path):
    with serve_command(cli, "-m", path, "-n", 2) as (process, port):
        usage = json.loads(fetch(port, CHAT, {"messages": HELLO}).text)["usage"]
        assert usage["completion_tokens"] == 2
        endless = {"prompt": "a", "max_tokens": 1000, "n": 128, "stream": True}
        with closing(send(port, TEXT, endless)) as connection:
            response = connection.getresponse()
            process.send_signal(signal.SIGTERM)
            assert b"shutting_down" in response.read()[-300:]
        first, second = process.communicate(timeout=60)[1].decode().splitlines()
        assert first.startswith(f"POST {CHAT} 200, prompt") and first.endswith(": token limit")
        assert "shutting down" in second


def test_a_port_in_use_is_found_before_the_model_is_looked_for(cli, live):
    _, lines = cli("serve", "-m", "absent.gguf", "--port", live.port, status=1)
    assert len(lines) == 1 and "in use" in lines[0]
