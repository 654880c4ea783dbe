"""Reads a JSON Schema of any draft, within limits, into one plain form.

That form is draft 2020-12 with only the keywords that bear on validity. `type` is a list, `const`
is an `enum`, and each `$ref` is `#/$defs/N`, for an N in one flat table.
"""

import math
import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from ntransformer.text.patterns import read_pattern

MAX_NESTING = 100
"""Of the schema's own objects and arrays."""
MAX_DEPTH = 200
"""Of subschemas, where following a `$ref` is one more."""
MAX_VALUES = 200_000
MAX_LEAST = 10_000
"""Of the items, properties or characters that a value can be required to have."""

Node = bool | dict[str, Any]

DEFS = "#/$defs/"
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
FORMATS = frozenset(
    ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
)
"""Those that a grammar keeps to. No format bears on validity, so the others are only notes."""

_SHAPES = {
    None: {
        **{"allOf": "schemas", "anyOf": "schemas", "oneOf": "schemas", "enum": "list"},
        **{
            "not": "schema",
            "if": "schema",
            "then": "schema",
            "else": "schema",
            "$ref": "reference",
        },
    },
    "number": {
        **{"minimum": "number", "exclusiveMinimum": "number", "multipleOf": "step"},
        **{"maximum": "number", "exclusiveMaximum": "number"},
    },
    "string": {"minLength": "count", "maxLength": "count", "pattern": "pattern"},
    "array": {
        **{"items": "schema", "prefixItems": "schemas", "unevaluatedItems": "schema"},
        **{"minItems": "count", "maxItems": "count", "uniqueItems": "flag"},
        **{"contains": "schema", "minContains": "count", "maxContains": "count"},
    },
    "object": {
        **{"properties": "map", "patternProperties": "map", "additionalProperties": "schema"},
        **{"unevaluatedProperties": "schema", "propertyNames": "schema", "required": "names"},
        **{"dependentSchemas": "map", "minProperties": "count", "maxProperties": "count"},
    },
}
_KEYWORDS = {key: (kind, shape) for kind, keys in _SHAPES.items() for key, shape in keys.items()}
_REFUSED = ("$dynamicRef", "$recursiveRef", "divisibleBy", "disallow", "extends")
_NOUNS = {
    **{"schemas": "a list of schemas", "map": "an object of schemas", "list": "a list"},
    **{"number": "a number", "step": "a number above 0", "count": "a whole number of 0 or more"},
    **{"flag": "true or false", "names": "a list of names"},
    **{"reference": "a string", "pattern": "a string"},
}


class SchemaError(Exception):
    """Its text is a clause, then the remedy."""


def read_schema(source: object) -> tuple[Node, dict[str, Node]]:
    """The root, and by its `$ref` each definition that it uses."""
    reader = _Reader(source)
    root = reader.node(source, "#", 0)
    if len(reader.keywords & {"unevaluatedProperties", "patternProperties"}) == 2:
        raise SchemaError(
            "unevaluatedProperties cannot be kept in a schema that has patternProperties. "
            "Use additionalProperties"
        )
    try:
        TopologicalSorter({n: set(_in_place(d)) for n, d in reader.defs.items()}).prepare()
    except CycleError as error:
        raise SchemaError(
            f"the $ref {reader.spellings[error.args[1][0]]!r:.100} leads back to itself. "
            "Recur through a property or an item"
        ) from None
    return root, reader.defs


def _in_place(node: Node) -> Iterator[str]:
    """The definitions that apply to the very value that the node does."""
    if isinstance(node, dict):
        if "$ref" in node:
            yield node["$ref"]
        parts = [part for key in ("allOf", "anyOf", "oneOf") for part in node.get(key, ())]
        parts += [node.get(key, True) for key in ("not", "if", "then", "else")]
        for part in (*parts, *node.get("dependentSchemas", {}).values()):
            yield from _in_place(part)


class _Reader:
    def __init__(self, source: object) -> None:
        self.defs: dict[str, Node] = {}
        self.spellings: dict[str, str] = {}
        self.keywords: set[str] = set()
        self._names: dict[int, str] = {}
        self._resources: dict[str, object] = {"": source}
        self._bases: dict[int, str] = {}
        self._left = MAX_VALUES
        self._survey(source, "", 0)
        self._left = MAX_VALUES

    def node(self, source: object, path: str, depth: int) -> Node:
        self._spend(1)
        if isinstance(source, bool):
            return source
        if not isinstance(source, dict):
            raise _malformed(path, "a schema: an object, true or false")
        if depth > MAX_DEPTH:
            raise SchemaError(
                f"its subschemas and $refs form a chain longer than the limit of {MAX_DEPTH}. "
                "Flatten it"
            )
        for key in _REFUSED:
            if key in source:
                raise SchemaError(f"{key}, at {path[-200:]}, cannot be kept. Remove it")
        node: dict[str, Any] = {}
        kinds = {None, *TYPES}
        if source.get("type") is not None:
            node["type"] = _types(source["type"], f"{path}/type")
            kinds = {None, *("number" if kind == "integer" else kind for kind in node["type"])}
        if "string" in kinds and str(source.get("format")) in FORMATS:
            node["format"] = source["format"]
        for key, value in _modern(source).items():
            kind, shape = _KEYWORDS.get(key, (None, None))
            if shape and kind in kinds:
                self.keywords.add(key)
                node[key] = self._value(source, key, shape, value, f"{path}/{key}", depth + 1)
        return node or True

    def _value(self, owner: object, key: str, shape: str, value: Any, path: str, depth: int) -> Any:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        match shape, value:
            case "schema", _:
                return self.node(value, path, depth)
            case "schemas", list() if value or key == "prefixItems":
                return [self.node(each, f"{path}/{n}", depth) for n, each in enumerate(value)]
            case "map", dict():
                for name in value if key == "patternProperties" else ():
                    _check_pattern(name, path)
                return {n: self.node(each, f"{path}/{n:.50}", depth) for n, each in value.items()}
            case "reference", str():
                return self._define(self._bases.get(id(owner), ""), value, depth)
            case "pattern", str():
                _check_pattern(value, path)
                return value
            case "names", list() if all(isinstance(name, str) for name in value):
                self._spend(len(value))
                return list(dict.fromkeys(value))
            case "count", _ if is_number and value >= 0 and value == int(value):
                if key.startswith("min") and value > MAX_LEAST:
                    raise SchemaError(f"{path[-200:]} is past the limit of {MAX_LEAST:,}. Lower it")
                return int(value)
            case "number" | "step", _ if is_number and (shape == "number" or value > 0):
                return value
            case ("flag", bool()) | ("list", list()):
                return value
        raise _malformed(path, _NOUNS[shape])

    def _define(self, base: str, reference: str, depth: int) -> str:
        target = self._find(base, reference)
        if id(target) not in self._names:
            name = self._names[id(target)] = f"{DEFS}{len(self._names)}"
            self.spellings[name] = reference
            self.defs[name] = self.node(target, reference[:200], depth)
        return self._names[id(target)]

    def _find(self, base: str, reference: str) -> object:
        try:
            address, fragment = _resolve(base, reference)
            if address not in self._resources:
                raise SchemaError(
                    f"the $ref {reference!r:.100} points outside it, and nothing is fetched. "
                    "Copy what it names into $defs"
                )
            if fragment and not fragment.startswith("/"):
                return self._resources[f"{address}#{fragment}"]
            found: Any = self._resources[address]
            for step in unquote(fragment).split("/")[1:]:
                is_index = isinstance(found, list) and re.fullmatch("[0-9]+", step)
                found = found[int(step) if is_index else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise SchemaError(
                f"the $ref {reference!r:.100} points to nothing. Correct it"
            ) from None
        return found

    def _survey(self, value: object, base: str, nesting: int) -> None:
        """Holds the limits on size, and notes what `$id` and `$anchor` name."""
        if isinstance(value, float) and not math.isfinite(value):
            raise SchemaError(f"it holds {value}, which is not JSON. Use a finite number")
        if not isinstance(value, dict | list):
            return
        if nesting >= MAX_NESTING:
            raise SchemaError(f"it nests deeper than the limit of {MAX_NESTING}. Flatten it")
        self._spend(len(value))
        if isinstance(value, dict):
            if isinstance(own := value.get("$id", value.get("id")), str):
                base = self._identify(value, base, own)
            if isinstance(anchor := value.get("$anchor", value.get("$dynamicAnchor")), str):
                self._identify(value, base, f"#{anchor}")
            self._bases[id(value)] = base
        for each in value.values() if isinstance(value, dict) else value:
            self._survey(each, base, nesting + 1)

    def _identify(self, value: dict[str, Any], base: str, own: str) -> str:
        """The base of the references within it."""
        try:
            address, fragment = _resolve(base, own[:2000])
        except ValueError:
            return base
        self._resources.setdefault(f"{address}#{fragment}" if fragment else address, value)
        self._resources.setdefault(address, value)
        # Plain `id` set a base only in draft 4, and tools put anything in it.
        return address[:2000] if "$id" in value else base

    def _spend(self, values: int) -> None:
        self._left -= values
        if self._left < 0:
            raise SchemaError(f"it holds more than the limit of {MAX_VALUES:,} values. Split it")


def _resolve(base: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#"):
        return base, reference[1:]
    address, fragment = urldefrag(urljoin(base, reference))
    return address, fragment


def _modern(source: dict[str, Any]) -> dict[str, Any]:
    """Earlier drafts' spellings become the latest's. Many serializers write null for absent."""
    node = {key: value for key, value in source.items() if value is not None}
    also: list[Any] = []
    if "const" in source and "enum" in node:
        also.append({"enum": [source["const"]]})
    elif "const" in source:
        node["enum"] = [source["const"]]
    if isinstance(node.get("items"), list):
        if "prefixItems" in node:
            also.append({"prefixItems": node["prefixItems"]})
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    for key in ("dependencies", "dependentRequired"):
        if not isinstance(needs := node.get(key, {}), dict):
            raise _malformed(key, "an object")
        if needs:
            schemas = {k: {"required": v} if isinstance(v, list) else v for k, v in needs.items()}
            also.append({"dependentSchemas": schemas})
    if also and isinstance(node.setdefault("allOf", []), list):
        node["allOf"] = [*node["allOf"], *also]
    return node


def _types(given: object, path: str) -> list[str]:
    kinds = given if isinstance(given, list) and given else [given]
    for kind in kinds:
        if kind not in TYPES:
            raise _malformed(path, f"one of {', '.join(TYPES)}, not {kind!r:.40}")
    return list(dict.fromkeys(map(str, kinds)))


def _check_pattern(source: str, path: str) -> None:
    try:
        read_pattern(source)
    except ValueError as error:
        raise SchemaError(f"the pattern at {path[-200:]} {error}. Change it") from None


def _malformed(path: str, noun: str) -> SchemaError:
    return SchemaError(f"{path[-200:]} must be {noun}. Correct it")
