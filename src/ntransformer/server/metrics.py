"""What the server has done and is doing, for Prometheus and for the chat page."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ntransformer.engine.core import Engine
from ntransformer.engine.dispatch import Dispatcher
from ntransformer.engine.generation import Delta

RECENT_SECONDS = 3.0
_WAITS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class Metrics:
    """Owns the dispatcher, whose steps it counts."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.registry = registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "ntransformer", "registry": registry}
        self.requests = Counter("requests", "Requests, by how they ended.", ["outcome"], **own)
        for outcome in ("ok", "invalid", "rejected", "cancelled", "error"):
            self.requests.labels(outcome)
        self.durations = Histogram("request_seconds", "Of those answered.", buckets=_WAITS, **own)
        self._prompt = Counter("prompt_tokens", "Tokens of finished answers' prompts.", **own)
        self._cached = Counter("cached_tokens", "Those of them whose KV was reused.", **own)
        self._generated = Counter("generated_tokens", "Tokens drawn.", **own)
        self._recent: deque[tuple[float, int, int]] = deque(maxlen=4096)
        """When each pass ended, the tokens that it drew, and the bytes streamed until then."""
        self.dispatcher = Dispatcher(engine, self._count)
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        current = self.dispatcher.stats
        gauges = {
            "sequences_running": ("Answers that hold KV.", current.running),
            "sequences_waiting": ("Answers that wait for room.", self._waiting()),
            "kv_pages_used": ("Pages held by answers, not cached ones.", current.held_pages),
            "kv_pages": ("Pages in the pool.", self._engine.loop.capacity.pages),
        }
        counters = {
            "passes": ("Passes over the model.", current.passes),
            "streamed_bytes": ("Weights moved to the device.", current.streamed_bytes),
            "preemptions": ("Answers that gave up their KV.", current.preemptions),
        }
        for name, (text, value) in gauges.items():
            yield GaugeMetricFamily(f"ntransformer_{name}", text, value)
        for name, (text, value) in counters.items():
            yield CounterMetricFamily(f"ntransformer_{name}", text, value)
        text = "Chosen experts, by where they lay."
        hits = CounterMetricFamily("ntransformer_expert_hits", text, labels=["tier"])
        for tier, count in current.expert_hits.items():
            hits.add_metric([tier], count)
        yield hits

    def live(self) -> dict[str, float]:
        """Rates are over the last seconds, or over the last pass if that took longer."""
        current, passes = self.dispatcher.stats, self._recent.copy()
        tokens = streamed = 0.0
        if self.dispatcher.unfinished and len(passes) > 1:
            while len(passes) > 2 and passes[0][0] < time.monotonic() - RECENT_SECONDS:
                passes.popleft()
            began, _, before = passes.popleft()
            seconds = max(1e-6, passes[-1][0] - began)
            tokens = sum(drawn for _, drawn, _ in passes) / seconds
            streamed = (passes[-1][2] - before) / seconds
        return {
            "tok_s": tokens,
            "streamed_bytes_s": streamed,
            "running": current.running,
            "waiting": self._waiting(),
            "kv_share": current.held_pages / self._engine.loop.capacity.pages,
        }

    def _waiting(self) -> int:
        return max(0, self.dispatcher.unfinished - self.dispatcher.stats.running)

    def _count(self, deltas: list[Delta]) -> None:
        current, drawn = self.dispatcher.stats, sum(delta.tokens for delta in deltas)
        self._generated.inc(drawn)
        self._recent.append((time.monotonic(), drawn, current.streamed_bytes))
        if not current.running:
            self._recent.clear()
        for stats in (delta.generation.sequence.stats for delta in deltas if delta.finish_reason):
            self._prompt.inc(stats.prompt_tokens)
            self._cached.inc(stats.cached_tokens)
