"""Hyper-connections: several residual streams, mixed before each sublayer in place of a norm."""

from collections.abc import Callable

from ntransformer.models.scope import Scope
from ntransformer.program.tracer import Node

MAX_STREAMS = 16


def stream_count(scope: Scope) -> int:
    count = scope.settings.count("hyper_connection.count")
    scope.settings.require(1 < count <= MAX_STREAMS, f"{count} streams, not 2 to {MAX_STREAMS}")
    return min(count, MAX_STREAMS)


def norm_each(scope: Scope, streams: Node, name: str) -> Node:
    return scope.tracer.norm(streams, scope.rms(name, streams.width), stream_count(scope))


def mixed(scope: Scope, streams: Node, name: str) -> Node:
    return _mix(scope, streams, name, injects=False)[0]


def around(scope: Scope, streams: Node, name: str, sublayer: Callable[[Node], Node]) -> Node:
    """The streams after a sublayer, which reads their mix and adds to each in its own measure."""
    x, low = _mix(scope, streams, name, injects=True)
    return scope.tracer.add_to_streams(streams, sublayer(x), low)


def _mix(scope: Scope, streams: Node, name: str, *, injects: bool) -> tuple[Node, Node]:
    """The mix, and the low-rank values that it came from. If `injects`, those end with gates."""
    count, rank = stream_count(scope), scope.settings.count("hyper_connection.low_rank")
    rows = {f"{name}_down": rank} | ({f"{name}_inject": count} if injects else {})
    if injects and scope.has(f"{name}_down_inject"):
        rows = {f"{name}_down_inject": rank + count}
    normed = norm_each(scope, streams, f"{name}_norm")
    low = scope.project(normed, **rows) * (1 / count)
    gates = scope.project(scope.tracer.silu(low, rank), **{f"{name}_up": streams.width})
    return scope.tracer.mix_streams(normed, gates, count), low
