"""What the server has done, over all the models that it has loaded."""

import time
from collections import deque
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from ntransformer.decoding.loop import SchedulerStats
from ntransformer.engine.dispatch import AfterStep
from ntransformer.engine.generation import Delta

RECENT_SECONDS = 3.0
_WAITS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "ntransformer", "registry": registry}
        self.requests = Counter("requests", "Requests, by how they ended.", ["outcome"], **own)
        for outcome in ("ok", "invalid", "rejected", "cancelled", "error"):
            self.requests.labels(outcome)
        self.durations = Histogram("request_seconds", "Of those answered.", buckets=_WAITS, **own)
        self._prompt = Counter("prompt_tokens", "Tokens of finished answers' prompts.", **own)
        self._cached = Counter("cached_tokens", "Those of them whose KV was reused.", **own)
        self._generated = Counter("generated_tokens", "Tokens drawn.", **own)
        self._passes = Counter("passes", "Passes over the model.", **own)
        self._streamed = Counter("streamed_bytes", "Weights moved to the device.", **own)
        self._preemptions = Counter("preemptions", "Answers that gave up their KV.", **own)
        self._hits = Counter("expert_hits", "Chosen experts, by where they lay.", ["tier"], **own)
        self._loads = Counter("loads", "Loads of a model, by how they ended.", ["outcome"], **own)
        for outcome in ("ok", "cancelled", "error"):
            self._loads.labels(outcome)
        self._load_seconds = Counter("load_seconds", "Spent on loads.", **own)
        self._recent: deque[tuple[float, int, int]] = deque(maxlen=4096)
        """When each pass ended, the tokens that it drew, and the bytes streamed until then."""
        ProcessCollector(registry=registry)

    def count_load(self, outcome: str, seconds: float) -> None:
        self._loads.labels(outcome).inc()
        self._load_seconds.inc(seconds)

    def step_counter(self) -> AfterStep:
        """For a newly loaded engine, whose own counts start from nothing."""
        before = SchedulerStats(0, 0, 0, 0, 0, {})
        self._recent.clear()

        def count(deltas: list[Delta], now: SchedulerStats) -> None:
            nonlocal before
            self._passes.inc(now.passes - before.passes)
            self._streamed.inc(now.streamed_bytes - before.streamed_bytes)
            self._preemptions.inc(now.preemptions - before.preemptions)
            for tier, hits in now.expert_hits.items():
                self._hits.labels(tier).inc(hits - before.expert_hits.get(tier, 0))
            self._count_tokens(deltas, before := now)

        return count

    def rates(self) -> tuple[float, float]:
        """Tokens and streamed bytes a second: lately, or in the last pass if that took longer."""
        passes = self._recent.copy()
        if len(passes) < 2:
            return 0.0, 0.0
        while len(passes) > 2 and passes[0][0] < time.monotonic() - RECENT_SECONDS:
            passes.popleft()
        began, _, before = passes.popleft()
        seconds = max(1e-6, passes[-1][0] - began)
        return sum(drawn for _, drawn, _ in passes) / seconds, (passes[-1][2] - before) / seconds

    def _count_tokens(self, deltas: list[Delta], current: SchedulerStats) -> None:
        drawn = sum(delta.tokens for delta in deltas)
        self._generated.inc(drawn)
        self._recent.append((time.monotonic(), drawn, current.streamed_bytes))
        if not current.running:
            self._recent.clear()
        for stats in (delta.generation.sequence.stats for delta in deltas if delta.finish_reason):
            self._prompt.inc(stats.prompt_tokens)
            self._cached.inc(stats.cached_tokens)
