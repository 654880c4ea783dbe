"""A server of several tiny models, whose loads can be watched, held back and made to fail."""

import json
import threading
from contextlib import closing, contextmanager
from functools import partial

import ntransformer
from ntransformer.decoding.loop import Loop
from ntransformer.engine.loading import Source
from ntransformer.options.loading import Options
from ntransformer.server.app import Service
from ntransformer.server.guards import Access
from ntransformer.server.intake import Limits
from ntransformer.server.roster import Served
from tests.server.live import Live, Puppet, listening, until
from tests.support.tiny import write_tiny

TEXT = "/v1/completions"
ASK = {"prompt": "Hello", "max_tokens": 8, "temperature": 0, "ignore_eos": True}


def write_small(path, seed, **shape):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_tiny(path, **{"layers": 1, "width": 64, "ffn": 64, "heads": 2} | shape, seed=seed)


def answer_of(path):
    """To `ASK`, with no server."""
    settings = {key: value for key, value in ASK.items() if key != "prompt"}
    with ntransformer.load(path, device="cpu", threads=1) as model:
        return model.generate(ASK["prompt"], **settings).text


def text_of(body):
    """Of a completion, whole or streamed."""
    events = [line[6:] for line in body.split("\n") if line.startswith("data: {")]
    return "".join(json.loads(each)["choices"][0]["text"] for each in events or [body])


class Several(Live):
    def __init__(self):
        self.loads, self.engines, self.faults = [], [], {}
        self.may_load, self.may_step = threading.Event(), threading.Event()
        self.may_load.set()
        self.may_step.set()

    def ask(self, model, **fields):
        """Returns the connection, once the server has put the request in some queue."""
        before = self._taken()
        connection = self.send(TEXT, ASK | {"model": model} | fields)
        until(lambda: self._taken() > before)
        return closing(connection)

    def answer(self, model, **fields):
        response = self.fetch(TEXT, ASK | {"model": model} | fields)
        assert response.status == 200, response.text
        return text_of(response.text)

    def get(self, path):
        return json.loads(self.fetch(path).text)

    def _taken(self):
        dispatcher = self.service.dispatcher
        return self.service.switch.waiting + (dispatcher.unfinished if dispatcher else 0)


class _Opened:
    def __init__(self, live, path, progress):
        self._live, self._source = live, Source(path, progress)

    def prompter(self):
        return self._source.prompter(pre=None)

    def start(self):
        live, name = self._live, self._source.name
        assert all(engine.loop._closed for engine in live.engines), "two models at once"
        live.loads.append(name)
        assert live.may_load.wait(60)
        if name in live.faults:
            raise live.faults.pop(name)
        engine = self._source.start(Options(device="cpu", threads=1))
        puppet = Puppet(engine.loop._stepper)
        engine.loop, puppet.open = Loop(puppet), live.may_step
        live.engines.append(engine)
        return engine


@contextmanager
def serving_several(paths, unload_after=None, *, has_default=True):
    live = Several()
    models = [
        Served(
            path.stem,
            partial(_Opened, live, path),
            frozenset({path.name}),
            is_default=has_default and path == paths[0],
        )
        for path in paths
    ]
    live.service = Service(models, {}, Access(), Limits(1 << 16, 8), unload_after)
    with listening(live.service) as live.port:
        live.url = f"http://127.0.0.1:{live.port}"
        try:
            yield live
        finally:
            live.may_load.set()
            live.may_step.set()
