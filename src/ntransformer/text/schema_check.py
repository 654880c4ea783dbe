"""Validates a value with `jsonschema`, in bounded time: the schema comes from a client."""

import math
import time
from collections.abc import Callable, Hashable, Iterator
from fractions import Fraction
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators

from ntransformer.text.patterns import read_pattern
from ntransformer.text.schema_reader import DEFS, Node, SchemaError

MAX_SECONDS = 1.0
"""Of the thread's own processor time, so that a busy machine refuses nothing."""

Faults = Iterator[ValidationError]


def first_fault(value: object, root: Node, defs: dict[str, Node]) -> str | None:
    """The keyword that the value breaks, and where."""
    table = {name.removeprefix(DEFS): node for name, node in defs.items()}
    # Every $ref is into this table, so nothing is ever fetched.
    validator = _Check().validator({"allOf": [root], "$defs": table})
    try:
        fault = next(validator.iter_errors(value), None)
    except TimeoutError:
        raise SchemaError(
            f"checking the reply ran past the limit of {MAX_SECONDS:g} s. Simplify it"
        ) from None
    except RecursionError:
        raise SchemaError("the reply nests too deeply to be checked. Bound its depth") from None
    if fault is None:
        return None
    return f"{fault.validator or 'a schema of false'} at {fault.json_path:.200}"


class _Check:
    """Replaces the keywords that are slow or inexact in the library, and times them all."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + MAX_SECONDS
        self._patterns: dict[str, regex.Pattern[str]] = {}
        keywords = Draft202012Validator.VALIDATORS | {
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._additional_properties,
            "multipleOf": _multiple_of,
            "uniqueItems": _unique_items,
        }
        timed = {name: self._timed(keyword) for name, keyword in keywords.items()}
        self.validator = validators.extend(Draft202012Validator, timed)  # type: ignore[no-untyped-call]

    def _timed(self, keyword: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            self._seconds_left()
            return keyword(*arguments)

        return timed

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.thread_time()) <= 0:
            raise TimeoutError
        return left

    def _matches(self, pattern: str, text: str) -> bool:
        if pattern not in self._patterns:
            try:
                exact = read_pattern(pattern).exact
                self._patterns[pattern] = regex.compile(exact, regex.V1, cache_pattern=False)
            except (regex.error, OverflowError) as error:
                raise SchemaError(f"the pattern {pattern!r:.100} has {error}. Change it") from None
        return bool(self._patterns[pattern].search(text, timeout=self._seconds_left()))

    def _pattern(self, _validator: Any, pattern: str, value: object, _node: Any) -> Faults:
        if isinstance(value, str) and not self._matches(pattern, value):
            yield ValidationError("no match")

    def _pattern_properties(self, validator: Any, schemas: Any, value: object, _: Any) -> Faults:
        for name, each in value.items() if isinstance(value, dict) else ():
            for pattern, schema in schemas.items():
                if self._matches(pattern, name):
                    yield from validator.descend(each, schema, path=name)

    def _additional_properties(
        self, validator: Any, schema: Node, value: object, node: Any
    ) -> Faults:
        named, patterns = node.get("properties", ()), node.get("patternProperties", ())
        for name, each in value.items() if isinstance(value, dict) else ():
            if name not in named and not any(self._matches(p, name) for p in patterns):
                yield from validator.descend(each, schema, path=name)


def _multiple_of(validator: Any, step: float, value: Any, _node: Any) -> Faults:
    """In decimals, where 0.3 is a multiple of 0.1."""
    if validator.is_type(value, "number") and (
        value in (math.inf, -math.inf) or Fraction(repr(value)) % Fraction(repr(step))
    ):
        yield ValidationError("no multiple")


def _unique_items(_validator: Any, wanted: bool, value: object, _node: Any) -> Faults:
    if wanted and isinstance(value, list) and len(set(map(_frozen, value))) < len(value):
        yield ValidationError("a repeat")


def _frozen(value: Any) -> Hashable:
    """Equal where JSON Schema says so: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, _frozen(each)) for key, each in value.items())
    if isinstance(value, list):
        return ("list", *map(_frozen, value))
    return (isinstance(value, bool), value)
