"""What the server is doing now, for Prometheus and for the chat page. Looking loads nothing."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric

from ntransformer.server.metrics import Metrics
from ntransformer.server.roster import Roster
from ntransformer.server.switch import Loaded, Switch


class _Sequences(NamedTuple):
    running: int = 0
    waiting: int = 0
    held_pages: int = 0
    pages: int = 0

    @classmethod
    def of(cls, loaded: Loaded | None) -> "_Sequences":
        if loaded is None:
            return cls()
        stats, pages = loaded.dispatcher.stats, loaded.engine.loop.capacity.pages
        waiting = max(0, loaded.dispatcher.unfinished - stats.running)
        return cls(stats.running, waiting, stats.held_pages, pages)


class Status:
    def __init__(self, roster: Roster, switch: Switch, metrics: Metrics) -> None:
        self._roster, self._switch, self._metrics = roster, switch, metrics
        metrics.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        loaded = self._switch.loaded
        now = _Sequences.of(loaded)
        gauges = {
            "sequences_running": ("Answers that hold KV.", now.running),
            "sequences_waiting": ("Answers that wait for room.", now.waiting),
            "requests_waiting": ("Requests that wait for their model.", self._switch.waiting),
            "kv_pages_used": ("Pages held by answers, not cached ones.", now.held_pages),
            "kv_pages": ("Pages in the pool.", now.pages),
        }
        for name, (text, value) in gauges.items():
            yield GaugeMetricFamily(f"ntransformer_{name}", text, value)
        models = GaugeMetricFamily("ntransformer_model_loaded", "1 or 0.", labels=["model"])
        for model in self._roster:
            models.add_metric([model.name], loaded is not None and loaded.model is model)
        yield models

    def as_json(self, *, with_plan: bool) -> dict[str, Any]:
        load, loaded = self._switch.loading, self._switch.loaded
        now, is_busy = _Sequences.of(loaded), loaded is not None and loaded.dispatcher.unfinished
        tokens, streamed = self._metrics.rates() if is_busy else (0.0, 0.0)
        status = {
            "model": loaded and loaded.model.name,
            "loading": load and load.model.name,
            "loading_share": load and load.share,
            "tok_s": tokens,
            "streamed_bytes_s": streamed,
            "running": now.running,
            "waiting": now.waiting + self._switch.waiting,
            "kv_share": now.held_pages / max(1, now.pages),
        }
        return status | _plan(loaded) if with_plan and loaded else status


def _plan(loaded: Loaded) -> dict[str, Any]:
    plan = loaded.engine.plan
    return {
        "context": loaded.engine.loop.context,
        "bottleneck": plan.bottleneck,
        "predicted_tok_s": plan.predicted_decode_tok_s,
        "losses": plan.losses,
        "shares": [asdict(share) for share in plan.shares()],
        "bytes": {"vram": plan.vram_bytes, "ram": plan.ram_bytes, "disk": plan.disk_bytes},
    }
