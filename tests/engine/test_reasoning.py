"""Python and the command line read a reply as the server does."""

from collections import deque
from dataclasses import replace

import pytest

import ntransformer
from ntransformer.cli.bars import Bars
from ntransformer.cli.chat import converse
from ntransformer.cli.reply import Printer
from ntransformer.formats.synth.vocabulary import CHATML
from tests.server.live import HELLO, Puppet
from tests.support.tiny import write_tiny
from tests.text.published import source_of
from tests.text.replies.families import HARMONY

WRITTEN = (
    "<|channel|>analysis<|message|>Easy.\x1b<|end|>"
    "<|start|>assistant<|channel|>final<|message|>Hello.<|return|>"
)


@pytest.fixture
def model(tmp_path, cache_home):
    """It writes the same two replies whatever it is asked."""
    dialect = replace(
        CHATML,
        controls=(CHATML.bos, *HARMONY.control.split()),
        eos="<|return|>",
        template=source_of("openai-gpt-oss-120b"),
    )
    path = write_tiny(tmp_path / "m.gguf", layers=1, width=64, context=1024, dialect=dialect)
    with ntransformer.load(path, device="cpu", threads=1, spec="off") as loaded:
        loaded._loop._stepper = puppet = Puppet(loaded._loop._stepper)
        puppet.script = deque(loaded.tokenize(WRITTEN) * 2)
        yield loaded


def test_python(model):
    result = model.chat(HELLO)
    assert (result.reasoning, result.text) == ("Easy.\x1b", "Hello.")
    events = list(model.events(HELLO))
    assert "".join(each.text for each in events if type(each) is ntransformer.Content) == "Hello."
    assert type(events[0]) is ntransformer.Reasoning


def test_a_chat_shows_the_reasoning_apart_and_keeps_it_out_of_the_history(
    model, capsys, monkeypatch
):
    asked, events = [], model.events
    monkeypatch.setattr(model, "events", lambda chat: asked.append(chat) or events(chat))
    monkeypatch.setattr("ntransformer.cli.chat._turns", lambda _: ["And?"])
    with Bars(True) as bars:
        converse(Printer(model, {}, bars, as_json=False, quiet=False), [], "Hi")
    out, err = capsys.readouterr()
    assert out == "Hello.\n" * 2 and err.startswith("Easy.\x1b\n\n")
    assert asked[1][1] == {"role": "assistant", "content": "Hello."}
