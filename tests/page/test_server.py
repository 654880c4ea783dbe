"""What the page shows of the server: its models, tiers and speed, its key, and its failures."""

import re
import threading
from dataclasses import asdict

import pytest

from ntransformer.engine.loading import Source
from ntransformer.errors import Error
from ntransformer.options.loading import Options
from ntransformer.planning.plan import Share
from ntransformer.server.app import Service
from ntransformer.server.guards import Access
from ntransformer.server.intake import Limits
from ntransformer.server.roster import Served
from tests.page.tab import ONE_WIDTH, expect
from tests.server.live import listening, serve_command, serving

pytestmark = pytest.mark.load

GIB = 1 << 30


def test_the_map_and_the_speed_are_live(tab, live):
    expect(tab("#map .cell .ram")).to_have_count(3)
    expect(tab("#tiers")).to_have_text(re.compile(r"^RAM\d+ KiB$"))
    live.puppet.seconds = 0.05
    live.say("x" * 900)
    tab.send("Go")
    tab.open_drawer("panel")
    expect(tab("#map")).to_be_in_viewport(ratio=1)
    expect(tab("#speed")).not_to_have_text("0")
    assert 0 < float(tab("#speed").text_content()) <= 20
    expect(tab("#live")).to_contain_text("1 running")

    # As a GPU's plan would be.
    places = [("vram", False), ("ram", False), ("ram", True), ("ram", True), ("disk", False)]
    shares = [asdict(Share("ffn", n, tier, GIB, by_cpu)) for n, (tier, by_cpu) in enumerate(places)]
    plan = {"shares": shares, "bytes": {"vram": GIB, "ram": 3 * GIB, "disk": GIB}}
    status = tab.page.request.get(f"{live.url}/status?plan=true").json() | plan
    tab.page.route("**/status*", lambda route: route.fulfill(json=status | {"losses": ["Lossy."]}))
    totals = ["VRAM1.0 GiB", "RAM1.0 GiB", "RAM, on the CPU2.0 GiB", "Disk1.0 GiB"]
    expect(tab("#tiers div")).to_have_text(totals)
    expect(tab("#map .cell div")).to_have_class(["vram", "ram", "offloaded", "offloaded", "disk"])
    expect(tab("#losses")).to_have_text("Lossy.")


class Gated:
    """A model whose load waits for the test."""

    def __init__(self, path, context):
        self._path, self._context = path, context
        self.may_load = threading.Event()

    def start(self):
        assert self.may_load.wait(60)
        return Source(self._path).start(Options(device="cpu", threads=1, ctx_size=self._context))


def test_the_picker_chooses_which_model_is_loaded(visit, path, monkeypatch):
    monkeypatch.setattr("ntransformer.server.answer.KEEP_ALIVE_SECONDS", 0.05)
    large, small = Gated(path, 1024), Gated(path, 256)
    models = [Served("large", lambda _: large), Served("<b>small", lambda _: small)]
    large.may_load.set()
    with listening(
        Service(models, {"max_tokens": 4, "temperature": 0}, Access(), Limits(1 << 16, 8))
    ) as port:
        tab = visit(f"http://127.0.0.1:{port}").ready()
        expect(tab("#plan")).to_contain_text("none is loaded")
        expect(tab("#context")).to_have_text("")
        tab.send("Hi")
        tab.ended()
        expect(tab("#model option")).to_have_text(["large (loaded)", "<b>small"])
        expect(tab("#context")).to_contain_text("of 1,024 tokens")

        # The chat is too long for this one, which the server can say only inside the stream.
        tab("#new-chat").click()
        tab.begin_dictation("#" * 400)
        tab.dictate("An answer")
        tab.end_dictation()
        tab("#model").select_option("<b>small")
        tab.reload()
        tab.send("And you?")
        expect(tab(".ending").last).to_contain_text("Loading <b>small…")
        small.may_load.set()
        tab.ended()
        assert tab.sent[-1]["model"] == "<b>small" and tab.said() == ["And you?"]
        expect(tab(".facts").last).to_contain_text("<b>small · ")
        expect(tab(".notice").last).to_contain_text("dropped its oldest 2 messages")
        expect(tab("#model option")).to_have_text(["large", "<b>small (loaded)"])
        expect(tab("#plan")).to_contain_text("256 tokens")
        expect(tab("#context")).to_contain_text("of 256 tokens")


def test_a_wrong_key_is_told_and_the_right_one_is_kept_for_the_tab(visit, path):
    with serving(path, Access(api_key="sésame 鍵")) as live:
        tab = visit(live.url, live)
        expect(tab("#key")).to_be_focused()
        assert tab(".alert").count() == 0 and tab("#composer").is_hidden()
        tab("#key").fill("wrong")
        tab("#key").press("Enter")
        expect(tab(".alert")).to_contain_text("That API key is wrong")
        expect(tab(".alert")).to_be_in_viewport(ratio=1)
        tab("#key").fill(" sésame 鍵 ")
        tab.button("Unlock").click()
        tab.ready().reload()
        tab.ask("Hi", "Hello")
        expect(tab(".answer")).to_have_text("Hello")
        assert tab(".alert").count() == 0
        assert "sésame" not in tab.page.evaluate("JSON.stringify(localStorage)")

        tab.page.evaluate("() => sessionStorage.setItem('ntransformer:1:key', '\"old\"')")
        expect(tab(".alert")).to_contain_text("no longer accepts")
        expect(tab("#key")).to_be_visible()


def test_a_dead_server_is_told_in_words_with_no_speed_until_it_is_back(visit, cli, path):
    with serve_command(cli, "-m", path) as (process, port):
        tab = visit(f"http://127.0.0.1:{port}").ready()
        expect(tab("#speed")).to_have_text("0")
        process.kill()
        process.wait()
    tab.send("Anyone?")
    expect(tab(".ending")).to_contain_text("The server is not answering. Check that")
    expect(tab(".alert")).to_contain_text("The server is not answering")
    expect(tab("#speed")).to_have_text("–")
    expect(tab("#map .cell")).to_have_count(0)
    assert not re.search("fetch|network", tab("body").text_content(), re.I)

    with serve_command(cli, "-m", path, "--port", port, "-n", 3, "-t", 0):
        expect(tab(".alert")).to_have_count(0)
        expect(tab("#map .cell")).to_have_count(3)
        tab.button("Retry").click()
        expect(tab(".facts")).to_contain_text("first after")
        expect(tab(".versions")).to_be_hidden()


@ONE_WIDTH
def test_a_failure_in_a_reply_keeps_what_has_come_and_is_worded(tab, live):
    ending = tab(".ending").last
    live.puppet.fail_with = Error("The disk gave an error.")
    tab.ask("One", "Never")
    expect(ending).to_have_text("The disk gave an error.")

    for breakage, words in [
        ("stream.error(new TypeError('network error'))", "connection to the server was lost"),
        ("stream.close()", "connection to the server was lost"),
        ("emit('{')", "could not be read"),
    ]:
        tab.begin_dictation()
        tab.dictate("Half")
        expect(tab(".answer").last).to_have_text("Half")
        tab.page.evaluate(f"() => {breakage}")
        expect(ending).to_contain_text(words)
        expect(tab(".answer").last).to_have_text("Half")

    tab.reload()
    tab.page.route("**/completions", lambda route: route.fulfill(status=502, body="<h1>Bad</h1>"))
    tab.send("Behind a proxy")
    expect(ending).to_contain_text("HTTP 502")
    assert tab.said()[0] == "Go on"
