"""A client's JSON Schema: what a grammar is made from, and what the reply is checked against."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

from ntransformer.errors import InputError
from ntransformer.text.grammar_trial import MAX_GRAMMAR
from ntransformer.text.patterns import ANY_TEXT, escaped, read_pattern
from ntransformer.text.schema_check import first_fault
from ntransformer.text.schema_reader import Node, SchemaError, read_schema
from ntransformer.text.schema_steering import Steering

# Given free white space, a model that is unsure fills its whole budget with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PLAIN_OBJECT = frozenset(("type", "properties", "required", "additionalProperties"))
_TEXT_STEPS = 1000


class Member(NamedTuple):
    name: str
    required: bool
    schema: "Schema"


class Schema:
    """`what` opens each message about it. `of_object` also requires the value to be an object."""

    def __init__(
        self, source: object, what: str = "The JSON Schema", *, of_object: bool = False
    ) -> None:
        self.what = what
        self._written = [0]
        """Shared with its members, each of which repeats the definitions that it uses."""
        with self._refusing():
            self._root, self._defs = read_schema(source)
            self._steering = Steering(self._defs)
            if of_object and self.kinds != {"object"}:
                if "object" not in self.kinds:
                    raise SchemaError("a tool's arguments are an object. Give it that type")
                fields = self._root if isinstance(self._root, dict) else {}
                self._root = fields | {"type": ["object"]}
            self._relaxed = self._steering.relaxed(self._root)
            if not self._steering.can_end(self._relaxed):
                raise SchemaError("a $ref makes each value hold another, without end. Let it stop")

    @classmethod
    def of_tool(cls, name: str, parameters: object) -> "Schema":
        return cls(parameters, f"The schema of the tool {name:.100}", of_object=True)

    @property
    def kinds(self) -> frozenset[str]:
        return self._steering.kinds(self._root)

    def check(self, text: str) -> None:
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            fault: str | None = "JSON's syntax, or a reader's limits on it"
        else:
            with self._refusing("could not be kept"):
                fault = first_fault(value, self._root, self._defs)
        if fault:
            raise InputError(
                f"{self.what} could not be kept: what the model wrote breaks {fault}. "
                "State that rule in the prompt, or try again."
            )

    def members(self) -> list[Member] | None:
        """An object's properties, or None if it is more than a list of them."""
        node = self._relaxed
        while isinstance(node, dict) and node.keys() - {"type"} in ({"$ref"}, {"allOf"}):
            if len(parts := node.get("allOf") or [self._steering.defs[node["$ref"]]]) > 1:
                return None
            node = parts[0]
        if not isinstance(node, dict) or not node.keys() <= _PLAIN_OBJECT:
            return None
        required, other = dict.fromkeys(node.get("required", ())), node.get("additionalProperties")
        properties = dict(node.get("properties", {}))
        if other and not properties:
            return None
        for name in required:
            properties.setdefault(name, True if other is None else other)
        return [
            Member(name, name in required, self._part(each))
            for name, each in properties.items()
            if name in required or self._steering.kinds(each)
        ]

    def without_strings(self) -> "Schema":
        return self._part({"type": sorted(self.kinds - {"string"}), "allOf": [self._relaxed]})

    def strings(self) -> str | None:
        """The strings that it allows, as a Lark terminal, or None for any."""
        return self._counted(self._strings(self._relaxed, iter(range(_TEXT_STEPS))) or "") or None

    @cached_property
    def for_grammar(self) -> str:
        document = self._steering.document(self._relaxed)
        return self._counted(json.dumps({"title": self.what, **document, "x-guidance": _LAYOUT}))

    def _strings(self, node: Node, steps: Iterator[int], depth: int = 0) -> str | None:
        if "string" not in self._steering.kinds(node):
            return r"/[^\s\S]/"
        if isinstance(node, bool) or depth > 8 or next(steps, None) is None:
            return None
        terms = []
        if "enum" in node:
            texts = (each for each in node["enum"] if isinstance(each, str))
            terms.append(f"/(?:{'|'.join(map(escaped, texts))})/")
        if "pattern" in node:
            terms.append(f"/{read_pattern(node['pattern']).whole}/")
        if node.keys() & {"minLength", "maxLength"}:
            terms.append(f"/(?s:.{{{node.get('minLength', 0)},{node.get('maxLength', '')}}})/")
        parts = [self._steering.defs[node["$ref"]]] if "$ref" in node else []
        for part in (*parts, *node.get("allOf", ())):
            terms.append(self._strings(part, steps, depth + 1) or "")
        options = [self._strings(each, steps, depth + 1) for each in node.get("anyOf", ())]
        if options and None not in options:
            terms.append(f"({' | '.join(map(str, options))})")
        return self._counted(" & ".join(t for t in terms if t and t != f"/{ANY_TEXT}/")) or None

    def _part(self, relaxed: Node) -> "Schema":
        """For a grammar alone: it is the whole value that is checked."""
        part = copy.copy(self)
        part._root = part._relaxed = relaxed
        vars(part).pop("for_grammar", None)
        return part

    def _counted(self, text: str) -> str:
        self._written[0] += len(text)
        if self._written[0] > MAX_GRAMMAR:
            raise InputError(
                f"{self.what} cannot be used: its grammar is longer than the limit of "
                f"{MAX_GRAMMAR:,} characters. Simplify it."
            )
        return text

    @contextmanager
    def _refusing(self, verb: str = "cannot be used") -> Iterator[None]:
        try:
            yield
        except SchemaError as error:
            raise InputError(f"{self.what} {verb}: {error}.") from None
