"""Several models behind one server: names, turns, loads that are slow or fail, and idleness."""

import json
import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import anthropic
import openai
import pytest

from ntransformer.errors import BudgetError
from ntransformer.protocol.request_parser import CHAT, COUNT_TOKENS, MESSAGES, RESPONSES, TEXT
from ntransformer.server import answer, switch
from tests.server.live import HELLO, until
from tests.server.several import ASK, serving_several, text_of

BODIES = {
    TEXT: ASK,
    CHAT: {"messages": HELLO, "max_tokens": 4},
    RESPONSES: {"input": "Hello", "max_output_tokens": 4},
    MESSAGES: {"messages": HELLO, "max_tokens": 4},
}


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    """No turn depends on how long a load took, and no test collects all of pytest's objects."""
    monkeypatch.setattr(switch, "TURN", 0)
    monkeypatch.setattr(switch, "sweep", lambda: None)


@pytest.fixture(scope="module")
def shared(paths):
    with serving_several(paths) as live:
        yield live


@pytest.fixture
def several(shared):
    """With `a` loaded, and nothing in its list of loads."""
    shared.answer("a")
    shared.loads.clear()
    yield shared
    shared.may_load.set()
    shared.may_step.set()
    until(lambda: not shared.service.switch.loading and not shared.service.switch.waiting)


def read(connection):
    return text_of(connection.getresponse().read().decode())


def test_looking_loads_nothing_and_a_request_loads_what_it_names(paths, answers):
    with serving_several(paths, has_default=False) as live:

        def listing():
            models = live.get("/v1/models")["data"]
            return [(each["id"], each["loaded"], each["max_model_len"]) for each in models]

        assert listing() == [(name, False, None) for name in "abc"]
        status = live.get("/status?plan=true")
        assert (status["model"], status["loading"]) == (None, None) and "context" not in status
        assert live.fetch("/health").status == 200 and live.metric("kv_pages") == 0
        assert live.get("/v1/models/c")["id"] == "c"
        nameless = live.fetch(TEXT, ASK)
        assert nameless.status == 400 and "one of: a, b, c." in nameless.text
        assert live.loads == []

        assert live.answer("b") == answers["b"]
        assert listing() == [("a", False, None), ("b", True, 256), ("c", False, None)]
        status = live.get("/status?plan=true")
        assert (status["model"], status["context"]) == ("b", 256)
        assert [live.metric(f'model_loaded{{model="{name}"}}') for name in "abc"] == [0, 1, 0]


@pytest.mark.parametrize(
    ("given", "meant"), [("b.gguf", "b"), ("B", "b"), (None, "a"), ("", "a")], ids=repr
)
def test_other_spellings_and_the_default(several, answers, given, meant):
    several.answer("c")
    assert several.answer(given) == answers[meant]


@pytest.mark.parametrize("url", [*BODIES, COUNT_TOKENS])
def test_an_unknown_name_gets_a_404_that_lists_the_names(several, url):
    response = several.fetch(url, BODIES.get(url, BODIES[MESSAGES]) | {"model": "gpt-4"})
    body = json.loads(response.text)
    assert response.status == 404 and body["error"]["message"].endswith("one of: a, b, c.")
    if url.startswith(MESSAGES):
        assert (body["type"], body["error"]["type"]) == ("error", "not_found_error")
    else:
        assert (body["error"]["code"], body["error"]["param"]) == ("model_not_found", "model")


@pytest.mark.parametrize("name", ["gpt-4", 5, None])
def test_a_lone_model_ignores_the_name(live, name):
    assert json.loads(live.fetch(TEXT, ASK | {"model": name}).text)["model"] == "tiny"


@pytest.mark.parametrize(
    ("url", "fields"),
    [
        (TEXT, {"model": 5}),
        (TEXT, {"prompt": 5}),
        (TEXT, {"top_p": 2}),
        (CHAT, {"messages": []}),
        (RESPONSES, {"previous_response_id": "x"}),
        (MESSAGES, {"max_tokens": "many"}),
    ],
    ids=str,
)
def test_a_bad_request_costs_no_load(several, url, fields):
    assert several.fetch(url, BODIES[url] | {"model": "b"} | fields).status == 400
    assert several.loads == []


def test_counting_tokens_costs_no_load(several):
    body = BODIES[MESSAGES] | {"model": "b"}
    counted = json.loads(several.fetch(COUNT_TOKENS, body).text)["input_tokens"]
    assert several.loads == []
    assert json.loads(several.fetch(MESSAGES, body).text)["usage"]["input_tokens"] == counted


def test_running_requests_finish_and_models_take_turns_by_their_oldest_request(several, answers):
    several.may_step.clear()
    with ExitStack() as clients:
        asked = [(name, clients.enter_context(several.ask(name))) for name in "acbacb"]
        assert several.metric("requests_waiting") == 5 and several.loads == []
        several.may_step.set()
        assert all(read(connection) == answers[name] for name, connection in asked)
    assert several.loads == ["c", "b", "a"]


def test_a_model_that_has_just_loaded_keeps_its_turn(several, answers, monkeypatch):
    monkeypatch.setattr(switch, "TURN", 1e6)
    several.answer("b")
    with several.ask("a") as waiting:
        assert [several.answer("b") for _ in range(3)] == [answers["b"]] * 3
        assert several.loads == ["b"]
        monkeypatch.setattr(switch, "TURN", 0)
        several.service.switch._turn_ends = 0
        assert several.answer("c") == answers["c"] and read(waiting) == answers["a"]
    assert several.loads == ["b", "a", "c"]


def test_a_waiting_client_that_leaves_causes_no_load_and_holds_nobody_up(several, answers):
    gone = 'requests_total{outcome="cancelled"}'
    before = several.metric(gone)
    several.may_step.clear()
    with several.ask("a") as first, several.ask("b") as leaver, several.ask("a") as last:
        leaver.close()
        until(lambda: several.service.dispatcher.unfinished == 2)
        several.may_step.set()
        assert read(first) == read(last) == answers["a"]
    assert several.loads == [] and several.metric(gone) == before + 1


@pytest.mark.parametrize(("then", "loads", "given_up"), [("b", "b", 0), ("c", "bc", 1)])
def test_a_load_outlasts_its_client_until_another_is_wanted(
    several, answers, then, loads, given_up
):
    cancelled = 'loads_total{outcome="cancelled"}'
    before = several.metric(cancelled)
    several.may_load.clear()
    with several.ask("b"):
        until(lambda: several.loads)
    until(lambda: not several.service.switch.waiting)
    with several.ask(then) as connection:
        several.may_load.set()
        assert read(connection) == answers[then]
    assert several.loads == [*loads] and several.metric(cancelled) == before + given_up


def test_requests_that_wait_for_a_load_count_towards_the_queue(several):
    several.may_load.clear()
    with ExitStack() as clients:
        for _ in range(8):
            clients.enter_context(several.ask("b"))
        assert several.fetch(TEXT, ASK | {"model": "b"}).status == 429
        status = several.get("/status?plan=true")
        assert (status["loading"], status["waiting"]) == ("b", 8)
        assert several.fetch("/health").status == 200


def begin_stream(live, url, **fields):
    """Gives the response, of which the headers and something more have come during the load."""
    live.may_load.clear()
    response = live.send(url, BODIES[url] | {"model": "b", "stream": True} | fields).getresponse()
    assert response.getheader("Content-Type").startswith("text/event-stream")
    alive = b"event: ping\n" if url == MESSAGES else b": working\n"
    response.early = b"".join(iter(response.readline, alive))
    until(lambda: live.loads)
    return closing(response)


@pytest.mark.parametrize("url", BODIES)
@pytest.mark.parametrize("fails", [False, True])
def test_a_stream_is_kept_alive_during_a_load_and_hears_of_its_end(
    several, monkeypatch, url, fails
):
    monkeypatch.setattr(answer, "KEEP_ALIVE_SECONDS", 0.01)
    several.faults |= {"b": BudgetError("No room.")} if fails else {}
    with begin_stream(several, url) as response:
        several.may_load.set()
        lines = (response.early + response.read()).decode().split("\n")
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    told = [each for each in events if "b could not be loaded. No room." in str(each.get("error"))]
    assert len(told) == fails
    if url == RESPONSES:
        assert [each["sequence_number"] for each in events] == [*range(len(events))]
        assert [each["type"] for each in events].count("response.created") == 1
        assert events[0]["response"]["id"] == events[-1]["response"]["id"]


def test_the_sdks_read_streams_that_began_during_a_load(several, monkeypatch):
    monkeypatch.setattr(answer, "KEEP_ALIVE_SECONDS", 0.01)
    ours = openai.OpenAI(base_url=f"{several.url}/v1", api_key="x", max_retries=0)
    theirs = anthropic.Anthropic(base_url=several.url, api_key="x", max_retries=0)
    ways = {
        "b": (ours.chat.completions.stream, CHAT),
        "c": (ours.responses.stream, RESPONSES),
        "a": (theirs.messages.stream, MESSAGES),
    }
    with ours, theirs:
        for name, (stream, url) in ways.items():
            several.may_load.clear()
            with stream(model=name, **BODIES[url]) as events:
                several.may_load.set()
                heard = list(events)
            last = {CHAT: "current_completion_snapshot", MESSAGES: "current_message_snapshot"}
            whole = getattr(events, last[url]) if url in last else heard[-1].response
            assert whole.model == name
        with pytest.raises(openai.NotFoundError):
            ours.models.retrieve("d")
        assert [each.id for each in theirs.models.list()] == [*"abc"]


def test_a_prompt_found_too_long_after_the_headers_ends_the_stream(several, monkeypatch):
    monkeypatch.setattr(answer, "KEEP_ALIVE_SECONDS", 0.01)
    with begin_stream(several, TEXT, prompt=[1] * 300) as response:
        several.may_load.set()
        assert b"context_length_exceeded" in response.read()


@pytest.mark.parametrize(
    ("fault", "words"), [(BudgetError("No room."), "No room."), (KeyError("/x"), "See the log.")]
)
def test_a_failed_load_fails_only_its_own_requests(several, answers, fault, words):
    several.faults["b"] = fault
    several.may_load.clear()
    with several.ask("b") as first, several.ask("c") as other, several.ask("b") as second:
        several.may_load.set()
        for response in first.getresponse(), second.getresponse():
            error = json.loads(response.read())["error"]
            assert (response.status, error["code"]) == (500, "load_failed")
            assert error["message"] == f"b could not be loaded. {words}"
        assert read(other) == answers["c"]
    assert several.fetch("/health").status == 200
    assert several.answer("b") == answers["b"] and several.loads == ["b", "c", "b"]


def test_a_file_that_has_gone_does_not_unload_the_model(paths, answers, tmp_path):
    copy = tmp_path / "b.gguf"
    with serving_several([paths[0], copy]) as live:
        live.answer("a")
        for url in TEXT, COUNT_TOKENS:
            response = live.fetch(url, ASK | {"messages": HELLO, "model": "b"})
            assert response.status == 500 and "b.gguf" in response.text
        assert live.answer("a") == answers["a"] and live.loads == ["a"]
        shutil.copy(paths[1], copy)
        assert live.answer("b") == answers["b"]


def test_a_client_that_does_not_read_its_finished_answer_holds_no_model(several, answers):
    heavy = {"prompt": [1] * 200, "max_tokens": 1, "echo": True, "logprobs": 20, "n": 16}
    with closing(several.send(TEXT, heavy | {"model": "a"})) as connection:
        response = connection.getresponse()
        assert int(response.getheader("Content-Length")) > 1 << 20
        assert several.answer("b") == answers["b"]
        assert len(json.loads(response.read())["choices"]) == 16


def test_counters_outlive_a_switch_and_the_log_names_the_model(several, caplog, monkeypatch):
    monkeypatch.setattr(switch, "REPORT_SECONDS", 1e-6)
    caplog.set_level(logging.INFO, "ntransformer.server")
    names = "passes_total", "generated_tokens_total", 'loads_total{outcome="ok"}'
    before = [several.metric(name) for name in names]
    for name in "abc":
        several.answer(name)
    after = [several.metric(name) for name in names]
    assert [new - old for new, old in zip(after, before, strict=True)] == [24, 24, 2]
    until(lambda: f"POST {TEXT} 200, model c, waited" in caplog.text)
    assert f"POST {TEXT} 200, model a, prompt" in caplog.text and "Loaded b in" in caplog.text
    assert "Still loading b (load: 100%)." in caplog.text


def test_an_idle_model_is_unloaded_though_it_is_looked_at_and_comes_back(paths, answers):
    with serving_several(paths[:1], unload_after=0.05) as live:
        live.may_step.clear()
        with live.ask("any") as slow:
            until(lambda: live.get("/status")["model"])
            looks = []
            until(lambda: looks.append(live.get("/status")["model"]) or len(looks) > 10)
            assert set(looks) == {"a"}
            live.may_step.set()
            assert read(slow) == answers["a"]
        until(lambda: not live.get("/status")["model"] and live.engines[0].loop._closed)
        assert not live.get("/v1/models/a")["loaded"] and live.fetch("/health").status == 200
        assert live.answer("any") == answers["a"] and live.loads == ["a", "a"]


def test_unloading_at_once_loses_no_request(paths, answers):
    names = [*"aab"] * 8
    with serving_several(paths, unload_after=0) as live, ThreadPoolExecutor(3) as clients:
        assert list(clients.map(live.answer, names)) == [answers[name] for name in names]


def test_stopping_during_a_load_tells_those_who_wait_and_ends_the_load(paths, monkeypatch):
    monkeypatch.setattr(answer, "KEEP_ALIVE_SECONDS", 0.01)
    with serving_several(paths) as live, begin_stream(live, CHAT) as stream, live.ask("c") as whole:
        live.service.switch.stop()
        assert b"shutting_down" in stream.read() and whole.getresponse().status == 503
        assert live.fetch(TEXT, ASK).status == 503
    assert live.loads == ["b"] and live.engines == []
