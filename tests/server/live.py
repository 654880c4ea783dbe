"""A real server on loopback, in a thread, around a tiny model that can be told what to say."""

import http.client
import json
import re
import threading
import time
from collections import deque
from contextlib import closing, contextmanager
from dataclasses import replace

from ntransformer.decoding.loop import Loop
from ntransformer.engine.loading import Source
from ntransformer.formats.synth.vocabulary import CHATML
from ntransformer.options.loading import Options
from ntransformer.server.app import Service
from ntransformer.server.guards import Access
from ntransformer.server.intake import Limits
from ntransformer.server.listener import Server, listen
from ntransformer.server.roster import Served
from tests.support.tiny import write_tiny

HELLO = [{"role": "user", "content": "Hello"}]


def write_model(path, context=1024):
    """Its template mentions <think>, as those of reasoning models do."""
    dialect = replace(CHATML, template=CHATML.template + "{# <think> #}")
    return write_tiny(path, layers=1, width=64, ffn=64, heads=2, context=context, dialect=dialect)


class Puppet:
    """The real runner, whose next draws can be dictated and whose steps can be held back."""

    def __init__(self, runner):
        self._runner = runner
        self.script = deque()
        self._dictated = None
        self.rows = []
        self.fail_with = None
        self.seconds = 0
        self.open, self.entered = threading.Event(), threading.Event()
        self.open.set()

    def __getattr__(self, name):
        return getattr(self._runner, name)

    def step(self, batch):
        self.entered.set()
        assert self.open.wait(60)
        if self.fail_with is not None:
            error, self.fail_with = self.fail_with, None
            raise error
        time.sleep(self.seconds)
        self.rows.append(batch.rows)
        result = self._runner.step(batch)
        self._dictated = None
        if self.script and batch.outputs:
            result.tokens[-1] = self.script.popleft()
            self._dictated = len(batch.outputs), result.tokens[-1]
        return result

    def logits(self, rows):
        logits = self._runner.logits(rows)
        if self._dictated and self._dictated[0] == rows.stop:
            logits[-1, self._dictated[1]] += 50
        return logits


class Live:
    def __init__(self, engine, puppet, service, port):
        self.engine, self.puppet, self.service, self.port = engine, puppet, service, port
        self.url = f"http://127.0.0.1:{port}"

    def say(self, text, *, in_bytes=True):
        """Dictates the next answer, a byte at a time or as it is tokenized, and its end."""
        tokenizer = self.engine.prompter.tokenizer
        tokens = text.encode() if in_bytes else tokenizer.encode(text, special=True)
        self.puppet.script = deque([*tokens, tokenizer.eos])

    @contextmanager
    def held(self):
        self.puppet.entered.clear()
        self.puppet.open.clear()
        try:
            yield
        finally:
            self.puppet.open.set()

    def send(self, path, body=None, headers=None, method=None):
        return send(self.port, path, body, headers, method)

    def fetch(self, *arguments, **keywords):
        return fetch(self.port, *arguments, **keywords)

    def metric(self, name):
        return metric(self.port, name)


def send(port, path, body=None, headers=None, method=None):
    """Returns the connection, with the response unread."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    data = json.dumps(body).encode() if isinstance(body, dict | list) else body
    connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
    return connection


def fetch(port, *arguments, **keywords):
    """The response, with its `text`."""
    with closing(send(port, *arguments, **keywords)) as connection:
        response = connection.getresponse()
        response.text = response.read().decode()
    return response


def metric(port, name):
    name = name if name.startswith("process") else f"ntransformer_{name}"
    return float(re.search(rf"^{re.escape(name)} (\S+)", fetch(port, "/metrics").text, re.M)[1])


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


@contextmanager
def serving(path, access=None, limits=None, ctx_size=None, parallel=2, **loading):
    options = Options(device="cpu", threads=1, parallel=parallel, ctx_size=ctx_size)
    engine = Source(path).start(options, **loading)
    puppet = Puppet(engine.loop._stepper)
    if engine.saved is None:
        engine.loop = Loop(puppet)
    model = Served(engine.name, lambda progress: None)
    service = Service([model], {}, access or Access(), limits or Limits(1 << 16, 8))
    service.switch.install(model, engine, 0.0)
    with listening(service) as port:
        yield Live(engine, puppet, service, port)


@contextmanager
def listening(service):
    """Yields the port."""
    server = Server(service)
    with closing(service), listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serve_command(cli, *arguments):
    """The real command in a process of its own. Yields it and its port."""
    flags = ("--port", 0, "--device", "cpu", "--threads", 1)
    with cli.start("serve", *flags, *arguments) as process:
        try:
            lines = iter(process.stderr.readline, b"")
            found = next(filter(None, (re.search(rb"http://[\d.]+:(\d+)", each) for each in lines)))
            yield process, int(found[1])
        finally:
            process.kill()
