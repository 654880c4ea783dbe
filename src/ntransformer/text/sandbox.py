"""Jinja's sandbox, with limits on time and size: a template comes from whoever made the model."""

import functools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from jinja2 import Template, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 3.0
"""Of the thread's own processor time, so that a busy machine refuses nothing."""
MAX_CHARACTERS = 1 << 25
MAX_SOURCE = 1 << 18
MAX_NUMBER_BITS = 4096

_ITEM = 8
_PADDING = frozenset(
    ("center", "ljust", "rjust", "zfill", "expandtabs", "translate", "to_bytes", "strftime")
) | frozenset(("wordwrap", "urlize", "batch", "slice", "round"))
_deadline: ContextVar[float] = ContextVar("deadline")

T = TypeVar("T")


class LimitError(Exception):
    pass


@contextmanager
def limited() -> Iterator[None]:
    """Templates are compiled and rendered inside this."""
    token = _deadline.set(time.thread_time() + MAX_SECONDS)
    try:
        yield
    finally:
        _deadline.reset(token)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def load(self, source: str) -> Template:
        if len(source) > MAX_SOURCE:
            raise LimitError(f"it is longer than the limit of {MAX_SOURCE:,} characters")
        self.filters = {name: _guarded(name, each) for name, each in self.filters.items()}
        self.filters |= {"_paced": _paced, "_sized": _sized}
        self.globals["namespace"] = _Namespace
        del self.globals["lipsum"]
        with limited():
            return self.from_string(_Guards().visit(self.parse(source)).set_environment(self))

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        kept, size = [], 0
        for piece in pieces:
            size += len(piece) or 1
            _check(size)
            kept.append(piece)
        return "".join(kept)

    def call(__self, __context: Context, __obj: Any, *args: Any, **kwargs: Any) -> Any:
        name, owner = getattr(__obj, "__name__", ""), getattr(__obj, "__self__", None)
        if name in ("format", "format_map"):
            owner = getattr(getattr(__obj, "__wrapped__", __obj), "__self__", None)
        if isinstance(owner, str | bytes | int):
            args = tuple(map(_listed, args))
            given = {key: value for key, value in kwargs.items() if not key.startswith("_")}
            _check(_growth(name, owner, [*args, *given.values()]))
        return _sized(super().call(__context, __obj, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length()
            if max(bits, right.bit_length()) > MAX_NUMBER_BITS:
                raise LimitError(f"a number passed the limit of {MAX_NUMBER_BITS} bits")
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            times, value = (left, right) if isinstance(left, int) else (right, left)
            _check(times * _size(value) if isinstance(value, Sequence) else 0)
        elif operator == "%":
            _check(_growth("format", left, [right]))
        return _sized(super().call_binop(context, operator, left, right))


class _Namespace(Namespace):
    def __repr__(self) -> str:
        """What it holds can change after it was measured, so it is never spelt out."""
        return "<Namespace>"


class _Guards(NodeTransformer):
    """Loops, literals and `~` are compiled to plain Python, past the sandbox's hooks."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **kwargs)
        if isinstance(node, nodes.For):
            node.iter = _filter(node.iter, "_paced")
        elif isinstance(node, nodes.Concat):
            parts = _filter(nodes.List(node.nodes, lineno=node.lineno), "_sized")
            return _filter(parts, "join")
        elif isinstance(node, nodes.List | nodes.Dict) or (
            isinstance(node, nodes.Tuple) and node.ctx == "load"
        ):
            return _filter(node, "_sized")
        return node


def _filter(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    subject = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if name == "join":
            args = tuple(map(_listed, args))
            _check(_growth(name, (*args[subject + 1 :], *kwargs.values()), [args[subject]]))
        else:
            _check(_growth(name, args[subject], [*args[subject + 1 :], *kwargs.values()]))
        result = function(*args, **kwargs)
        return _paced(result) if isinstance(result, Iterator) else _sized(result)

    return guarded


def _growth(name: str, subject: Any, arguments: list[Any]) -> int:
    """A bound on what a method or a filter would add, for those that can multiply a size."""
    if name == "join" and arguments:
        return _size(subject) * len(arguments[0])
    if name not in _PADDING and name not in ("replace", "indent", "tojson", "format", "format_map"):
        return 0
    widest = max((abs(n) if isinstance(n, int) else _size(n) for n in arguments), default=0)
    if name in _PADDING:
        return (_size(subject) + 1) * widest
    if name == "tojson":
        return _size(subject) // _ITEM * widest
    text = subject.decode("latin-1") if isinstance(subject, bytes) else str(subject)
    if name == "replace":
        return text.count(arguments[0] if isinstance(arguments[0], str) else "") * widest
    if name == "indent":
        return (text.count("\n") + 1) * widest
    fields = re.findall(r"%[^a-zA-Z%(]*(?:\([^)]*\)[^a-zA-Z%]*)?|\{[^}]*", text)
    if any("*" in field or "{" in field[1:] for field in fields):
        widest += sum(int(n[:12]) for n in re.findall(r"\d+", str(arguments)))
    else:
        widest = _size(arguments)
    return len(fields) * widest + sum(int(n[:12]) for n in re.findall(r"\d+", " ".join(fields)))


def _listed(value: object) -> object:
    return list(_paced(value)) if isinstance(value, Iterator) else value


def _paced(items: Iterable[T]) -> Iterator[T]:
    size = 0
    for item in items:
        size += _ITEM + (len(item) if isinstance(item, str) else 0)
        _check(size)
        yield item


def _sized(value: T) -> T:
    _check(_size(value))
    return value


def _size(value: object) -> int:
    """About the length of its text. What is held twice counts twice, as it would be printed."""
    size, waiting = 0, [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, list | tuple | Mapping | MappingView):
            size += _ITEM * len(item)
            _check(size)
            waiting += [*item, *item.values()] if isinstance(item, Mapping) else item  # type: ignore[arg-type]
    return size


def _check(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise LimitError(f"its text passed the limit of {MAX_CHARACTERS:,} characters")
    if time.thread_time() > _deadline.get():
        raise LimitError(f"it ran past the limit of {MAX_SECONDS:g} s")
