"""From a schema in plain form to one that llguidance can compile.

A grammar sees neither repeats nor overlaps, so the result may allow more than the schema does.
`schema_check` has the last word.
"""

from collections.abc import Iterable
from typing import Any

from ntransformer.text.patterns import ANY_TEXT, escaped, read_pattern
from ntransformer.text.schema_reader import DEFS, TYPES, Node

_AS_THEY_ARE = frozenset(
    ("type", "enum", "format", "required", "multipleOf", "minLength", "minItems", "$ref")
)
_CEILINGS = {
    **{"maxItems": 1000, "maxLength": 100_000},
    **dict.fromkeys(("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"), 2**53),
}
"""Bounds past these stand for "any", and would cost a grammar its size or its precision."""
_OPPOSITES = {
    **{"minimum": ("number", "exclusiveMaximum", 0), "exclusiveMinimum": ("number", "maximum", 0)},
    **{"maximum": ("number", "exclusiveMinimum", 0), "exclusiveMaximum": ("number", "minimum", 0)},
    **{"minLength": ("string", "maxLength", -1), "maxLength": ("string", "minLength", 1)},
    **{"minItems": ("array", "maxItems", -1), "maxItems": ("array", "minItems", 1)},
}
_IN_PLACE = ("allOf", "anyOf", "oneOf", "$ref", "if", "dependentSchemas")
_CONDITIONS = 6
"""How many are steered in one schema. Each can double the grammar."""
_FEW = 8
_PASSES = 10


class Steering:
    def __init__(self, defs: dict[str, Node]) -> None:
        self._source = defs
        self._conditions = _CONDITIONS
        self._kinds: dict[str, frozenset[str]] = {}
        # A definition comes after those that it uses, so this never recurs far.
        for name, node in defs.items():
            self._kinds[name] = self.kinds(node)
        self.defs = {name: self.relaxed(node) for name, node in defs.items()}

    def kinds(self, node: Node) -> frozenset[str]:
        """The types that a value can have, at most."""
        if isinstance(node, bool):
            return frozenset(TYPES if node else ())
        kinds = set(node.get("type", TYPES))
        kinds |= {"integer"} if "number" in kinds else set()
        kinds &= self._kinds.get(node.get("$ref", ""), kinds)
        if "enum" in node:
            kinds &= set(map(_kind, node["enum"]))
        for part in node.get("allOf", ()):
            kinds &= self.kinds(part)
        for key in node.keys() & {"anyOf", "oneOf"}:
            kinds &= set().union(*map(self.kinds, node[key]))
        return frozenset(kinds)

    def document(self, root: Node) -> dict[str, Any]:
        """A relaxed node, with the definitions that it uses."""
        used: dict[str, Node] = {}
        waiting: list[Any] = [root]
        while waiting:
            value = waiting.pop()
            if isinstance(value, dict):
                name = value.get("$ref")
                if isinstance(name, str) and name in self.defs and name not in used:
                    used[name] = self.defs[name]
                    waiting.append(used[name])
                waiting += value.values()
            elif isinstance(value, list):
                waiting += value
        defs = {name.removeprefix(DEFS): node for name, node in used.items()}
        return {**(root if isinstance(root, dict) else {"allOf": [root]}), "$defs": defs}

    def can_end(self, root: Node) -> bool:
        """False if every value would have to hold another like it."""
        ending: set[str] = set()
        for _ in range(_PASSES):
            before = len(ending)
            for name, node in self.defs.items():
                if name not in ending and _ends(node, ending):
                    ending.add(name)
            if len(ending) == before:
                return _ends(root, ending)
        return True

    def relaxed(self, node: Node) -> Node:
        if isinstance(node, bool):
            return node
        result: dict[str, Any] = {}
        also: list[Node] = []
        for key, value in node.items():
            if key in _AS_THEY_ARE or (key in _CEILINGS and abs(value) <= _CEILINGS[key]):
                result[key] = value
            elif key == "pattern":
                result[key] = read_pattern(value).regular
            elif key in ("items", "additionalProperties"):
                result[key] = self.relaxed(value)
            elif key in ("allOf", "anyOf", "prefixItems"):
                result[key] = list(map(self.relaxed, value))
            elif key == "properties":
                result[key] = dict(zip(value, map(self.relaxed, value.values()), strict=True))
            elif key == "patternProperties":
                result[key] = {read_pattern(k).regular: self.relaxed(v) for k, v in value.items()}
            elif key == "oneOf":
                also.append({"anyOf": self._exclusive(value)})
            elif key == "not" and self._steers():
                also.append(self._negated(value))
            elif key == "if" and self._steers():
                then = _all(map(self.relaxed, (value, node.get("then", True))))
                otherwise = _all((self._negated(value), self.relaxed(node.get("else", True))))
                also.append(_any((then, otherwise)))
            elif key == "dependentSchemas":
                for name, needed in value.items():
                    if self._steers():
                        also.append(_any(({"properties": {name: False}}, self.relaxed(needed))))
        self._add_the_rest(node, result)
        if also := [part for part in also if part is not True]:
            result["allOf"] = [*result.get("allOf", ()), *also]
        # llguidance cannot join a keyword to a definition that it is still reading.
        if len(result) == 2 and "type" in result:
            rest = {key: value for key, value in result.items() if key != "type"}
            if self.kinds(rest) <= self.kinds({"type": result["type"]}) and "$ref" in str(rest):
                return rest
        return result or True

    def _add_the_rest(self, node: dict[str, Any], result: dict[str, Any]) -> None:
        """The keywords that a grammar can keep to only in some company."""
        if not any(key in node for key in _IN_PLACE):
            if "unevaluatedProperties" in node and "additionalProperties" not in node:
                result["additionalProperties"] = self.relaxed(node["unevaluatedProperties"])
            if "unevaluatedItems" in node and not node.keys() & {"items", "contains"}:
                result["items"] = self.relaxed(node["unevaluatedItems"])
        if "contains" in node and node.get("minContains", 1) > node.get("minItems", 0):
            result["minItems"] = node.get("minContains", 1)
        if "propertyNames" in node and "patternProperties" not in node:
            _name_the_properties(self._followed(node["propertyNames"]), result)
        optional = result.get("properties", {}).keys() - set(node.get("required", ()))
        counts = {key: node[key] for key in ("minProperties", "maxProperties") if key in node}
        closed = result.get("additionalProperties") is False and "patternProperties" not in node
        one_more = {len(node.get("required", ())) + 1}
        if not optional or (closed and len(optional) < 64 and set(counts.values()) == one_more):
            result |= {key: n for key, n in counts.items() if n <= _CEILINGS["maxItems"]}

    def _exclusive(self, options: list[Node]) -> list[Node]:
        """Options that only require a name are the usual way to say "this one or that"."""
        plain = all(isinstance(each, dict) and each.keys() == {"required"} for each in options)
        if not (plain and len(options) <= 4 and self._steers()):
            return list(map(self.relaxed, options))
        return [
            _all([each, *(self._negated(other) for other in options if other is not each)])
            for each in options
        ]

    def _negated(self, node: Node) -> Node:
        """Allows at least what the node does not."""
        if isinstance(node, bool):
            return not node
        ways: list[Node] = []
        for key, value in node.items():
            if key == "type":
                ways.append(_any({"type": [kind]} for kind in TYPES if kind not in value))
            elif key == "enum" and len(value) <= _FEW:
                ways.append(_all(map(_other_than, value)))
            elif key == "required" and len(value) <= _FEW:
                ways += ({"type": ["object"], "properties": {name: False}} for name in value)
            elif key == "properties" and len(value) <= _FEW:
                for name, each in value.items():
                    wrong = {name: self._negated(each)}
                    ways.append({"type": ["object"], "properties": wrong, "required": [name]})
            elif key in _OPPOSITES and 0 <= value + _OPPOSITES[key][2] <= _CEILINGS["maxItems"]:
                kind, opposite, step = _OPPOSITES[key]
                ways.append({"type": [kind], opposite: value + step})
            elif key == "not":
                ways.append(self.relaxed(value))
            elif key == "anyOf" and len(value) <= 2:
                ways.append(_all(map(self._negated, value)))
            else:
                return True
        return _any(ways)

    def _followed(self, node: Node) -> Node:
        if isinstance(node, dict) and node.keys() == {"$ref"}:
            return self._source[node["$ref"]]
        return node

    def _steers(self) -> bool:
        self._conditions -= 1
        return self._conditions >= 0


def _name_the_properties(names: Node, result: dict[str, Any]) -> None:
    values = result.get("additionalProperties", True)
    if names is True or values is False:
        return
    if names is False or "enum" in names:
        listed = [name for name in (names["enum"] if names else ()) if isinstance(name, str)]
        # Each name takes a copy of the values' schema.
        if len(listed) * len(str(values)) > 100_000:
            return
        result["properties"] = dict.fromkeys(listed, values) | result.get("properties", {})
    elif "pattern" in names:
        result["patternProperties"] = {read_pattern(names["pattern"]).regular: values}
    elif names.keys() & {"minLength", "maxLength"}:
        longest = min(names.get("maxLength", 1000), 1000)
        result["patternProperties"] = {f"^(?s:.{{{names.get('minLength', 0)},{longest}}})$": values}
    else:
        return
    result["additionalProperties"] = False


def _other_than(value: object) -> Node:
    kind = _kind(value)
    others: list[Node] = [{"type": [k for k in TYPES if k != kind]}]
    if isinstance(value, bool):
        others.append({"enum": [not value]})
    elif isinstance(value, str) and len(value) <= 64:
        rest = f"(?s:.){ANY_TEXT}"
        for each in map(escaped, reversed(value)):
            rest = f"(?:[^{each}]{ANY_TEXT}|{each}{rest})?"
        others.append({"type": ["string"], "pattern": f"^{rest}$"})
    elif isinstance(value, int | float) and abs(value) < _CEILINGS["maximum"]:
        others = [{"exclusiveMaximum": value}, {"type": ["number"], "exclusiveMinimum": value}]
    elif value is not None:
        return True
    return _any(others)


def _ends(node: Node, ending: set[str]) -> bool:
    if isinstance(node, bool):
        return True
    parts = list(node.get("allOf", ()))
    if node.get("type") == ["object"]:
        parts += (node.get("properties", {}).get(name, True) for name in node.get("required", ()))
    elif node.get("type") == ["array"]:
        parts += [*node.get("prefixItems", ()), node.get("items", True)][: node.get("minItems", 0)]
    return (
        ("$ref" not in node or node["$ref"] in ending)
        and all(_ends(part, ending) for part in parts)
        and any(_ends(option, ending) for option in node.get("anyOf", [True]))
    )


def _kind(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def _all(nodes: Iterable[Node]) -> Node:
    parts = [node for node in nodes if node is not True]
    return {"allOf": parts} if len(parts) > 1 else parts[0] if parts else True


def _any(nodes: Iterable[Node]) -> Node:
    options = [node for node in nodes if node is not False]
    if True in options:
        return True
    return {"anyOf": options} if len(options) > 1 else options[0] if options else False
