"""Types an argument that was written bare, where only the schema tells "42" from 42."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

Json = Mapping[str, Any]

_NAMES = {dict: "object", list: "array", bool: "boolean", int: "number", float: "number"}
_NARROWING = ("pattern", "format", "maxLength")
_ONLY_OF_STRINGS = ("pattern", "minLength", "maxLength")
_FIRST = {"{": "object", "[": "array", "-": "number", **dict.fromkeys("0123456789", "number")}
_WORDS = {"true": "boolean", "false": "boolean", "null": "null"}
_WORDS |= {"True": "boolean", "False": "boolean", "None": "null"}


@dataclass(slots=True)
class Kinds:
    """What a schema allows an argument to be."""

    others: set[str] = field(default_factory=set)
    """All but strings."""
    listed: set[str] = field(default_factory=set)
    """The strings that it names."""
    some_strings: bool = False
    any_string: bool = False

    @property
    def strings(self) -> bool:
        return self.some_strings or self.any_string or bool(self.listed)

    def may_be_other(self, start: str) -> bool:
        """Whether a value that begins so could yet turn out to be no string."""
        start = start.strip()
        kinds = {kind for word, kind in _WORDS.items() if word.startswith(start)}
        kinds |= {_FIRST.get(start[0], "string")} if start else set(_FIRST.values())
        if not self.strings:
            return bool(self.others or kinds - {"string"})
        if self.any_string:
            kinds -= {"number", "boolean"}
        return bool(kinds & self.others)


class Parameters:
    def __init__(self, schema: Json) -> None:
        self._root = schema
        self._objects = list(_branches(schema, [schema]))

    def declares(self, key: str) -> bool:
        """A function that lists no parameters declares them all."""
        lists = [each for each in self._objects if each.get("properties")]
        return not lists or bool(self._declared(key))

    def kinds(self, key: str) -> Kinds:
        schemas = self._declared(key) or [each for o in self._objects for each in _others(o)]
        kinds = Kinds()
        for schema in _branches(self._root, schemas):
            values = [schema["const"]] if "const" in schema else schema.get("enum")
            if isinstance(values, list):
                kinds.listed |= {value for value in values if isinstance(value, str)}
                names = [_NAMES.get(type(v), "null") for v in values if not isinstance(v, str)]
            else:
                implied = any(keyword in schema for keyword in _ONLY_OF_STRINGS)
                names = schema.get("type", ["string"] * implied)
                names = [str(n).lower() for n in (names if isinstance(names, list) else [names])]
            for name in names + ["null"] * (schema.get("nullable") is True):
                if name != "string":
                    kinds.others.add("number" if name == "integer" else name)
                elif any(keyword in schema for keyword in _NARROWING):
                    kinds.some_strings = True
                else:
                    kinds.any_string = True
        return kinds

    def _declared(self, key: str) -> list[object]:
        lists = (each.get("properties") for each in self._objects)
        return [each[key] for each in lists if isinstance(each, Mapping) and key in each]


def _others(schema: Json) -> list[object]:
    """For a key that it does not list. No pattern is run, since one could take for ever."""
    return [schema.get("additionalProperties"), *_members(schema, "patternProperties")]


def _members(schema: Json, keyword: str) -> list[object]:
    members = schema.get(keyword)
    return list(members.values()) if isinstance(members, Mapping) else []


def _branches(root: Json, schemas: list[Any]) -> Iterator[Json]:
    """The schemas, and all that they refer to or combine."""
    waiting, seen, named = list(schemas), set(), _named(root)
    while waiting:
        schema = waiting.pop()
        if isinstance(schema, Mapping) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            reference = schema.get("$ref")
            waiting.append(named.get(str(reference)) or _target(root, reference))
            for keyword in ("anyOf", "oneOf", "allOf"):
                if isinstance(parts := schema.get(keyword), list):
                    waiting += parts


def _named(root: Json) -> dict[str, Json]:
    """The definitions that a reference may give by a name, in place of a path."""
    definitions = (*_members(root, "$defs"), *_members(root, "definitions"))
    return {
        f"{sign}{each[keyword]}": each
        for each in definitions
        for keyword, sign in (("$anchor", "#"), ("$id", ""))
        if isinstance(each, Mapping) and keyword in each
    }


def _target(root: Json, reference: object) -> object:
    if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        step = step.replace("~1", "/").replace("~0", "~")
        target = target.get(step) if isinstance(target, Mapping) else None
    return target
