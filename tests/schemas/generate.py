"""Seeded schemas: as programs really write them, and as nobody should."""

import copy
import datetime
import decimal
import enum
import ipaddress
import pathlib
import uuid
from typing import Annotated, Any, Literal, Union

import pydantic
from pydantic import Field

WORDS = ["path", "query", "limit", "name", "type", "items", "id", "file_path", "old-text", "Mode"]
ODD = ["", " ", "a b", 'q"', "\\", "é", "東京", "😀", "a/b~", "$ref", "\n", "<think>", "%json", "}"]
ODD += ["properties", "</parameter>", "a>b", "\x7f", "__proto__"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["^[a-z]{2,5}$", r"^\d{3}-\d{2}$", "ab", "^x", "z$", "^(on|off)$", r"^[\w.-]+$", "^$"]
PATTERNS += ["^a$|^b+$", r"^(?!a)[a-c]{2}$", r"^(?=.*\d)[a\d]{3}$", r"^([ab])\1$", r"\bok\b"]
PATTERNS += ["^[é東]{1,3}$", r"^[[\]{}]+$", r'^["\\/]$', "^{a}$", "^(a+)+$", "(?i)^yes$"]
FORMATS = ["date", "date-time", "time", "uuid", "email", "uri", "ipv4", "path", "int32", "binary"]

ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"  # noqa: E501
SAFE = 2**53 - 1
ZOD_LEAVES = [
    {"type": "string"},
    {"type": "string", "minLength": 1, "description": "The text"},
    {"type": "string", "maxLength": 200_000},
    {"type": "string", "format": "uri"},
    {"type": "string", "format": "email", "pattern": ZOD_EMAIL},
    {"type": "string", "format": "date-time", "pattern": r"^\d{4}-\d\d-\d\dT[\d:.]+Z$"},
    {"type": "string", "format": "starts_with", "pattern": "^\\/api.*"},
    {"type": "string", "contentEncoding": "base64", "pattern": "^$|^(?:[0-9a-zA-Z+/]{4})*$"},
    {"type": "string", "enum": ["pending", "in_progress", "completed"], "default": "pending"},
    {"type": "string", "const": "42"},
    {"type": "integer", "minimum": -SAFE, "maximum": SAFE},
    {"type": "integer", "exclusiveMinimum": 0, "maximum": SAFE},
    {"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1},
    {"type": "number", "minimum": 0, "maximum": 600_000},
    {"type": "number", "format": "double", "nullable": True},
    {"type": "boolean", "default": False},
    {"type": ["string", "null"]},
    {"type": ["string", "number", "boolean"]},
    {"anyOf": [{"not": {}}, {"type": "string"}]},
    {"anyOf": [{"type": "integer"}, {"type": "string", "enum": ["auto"]}]},
    {},
]


def everyday(chance):
    """An object, from pydantic itself or in the shapes of zod and OpenAPI."""
    if chance.random() < 0.5:
        mode = chance.choice(["validation", "serialization"])
        return _model(chance, 2).model_json_schema(mode=mode)
    draft = chance.choice(["http://json-schema.org/draft-07/schema#", None])
    schema = _zod_object(chance, 2)
    if chance.random() < 0.2:
        schema["properties"]["children"] = {"type": "array", "items": {"$ref": "#"}}
    if chance.random() < 0.2:
        schema["properties"]["again"] = {"$ref": f"#/properties/{next(iter(schema['properties']))}"}
    if chance.random() < 0.1:
        schema["properties"] |= {"this": {"type": "string"}, "that": {"type": "integer"}}
        schema[chance.choice(["oneOf", "anyOf"])] = [{"required": ["this"]}, {"required": ["that"]}]
    return schema | ({"$schema": draft} if draft else {})


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Tree(pydantic.BaseModel):
    label: str
    children: list["Tree"] = []
    parent: Union["Tree", None] = None


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: Annotated[Union[Cat, "Dog"], Field(discriminator="kind")] | None = None


PYDANTIC_LEAVES = [
    *(str, int, float, bool, bytes, Any, dict, list, Colour, Tree, Literal["a", 1, None]),
    *(datetime.date, datetime.datetime, datetime.timedelta, uuid.UUID, decimal.Decimal),
    *(pathlib.Path, ipaddress.IPv4Address, pydantic.HttpUrl, pydantic.SecretStr, pydantic.UUID4),
    *(pydantic.PositiveInt, pydantic.JsonValue, set[str], set[Colour], dict[Colour, int]),
    Annotated[Cat | Dog, Field(discriminator="kind")],
    Annotated[float, Field(ge=0, le=1)],
    Annotated[int, Field(multiple_of=5, gt=0)],
    Annotated[str, Field(pattern=r"^[A-Z]{3}-\d+$", max_length=12)],
    Annotated[list[int], Field(min_length=1, max_length=10_000)],
    Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)],
    dict[Annotated[str, Field(pattern="^x_")], str],
    dict[Annotated[str, Field(min_length=2)], int],
]


def _model(chance, depth):
    fields = {}
    for name in chance.sample(WORDS, chance.randint(1, 4)):
        default = Field(description="A field") if chance.random() < 0.6 else None
        fields[name] = (_annotation(chance, depth), default)
    config = pydantic.ConfigDict(extra=chance.choice(["ignore", "forbid", "allow"]))
    return pydantic.create_model(f"Model{chance.randrange(10**6)}", __config__=config, **fields)


def _annotation(chance, depth):
    if not depth or chance.random() < 0.6:
        return chance.choice(PYDANTIC_LEAVES)
    inner = _annotation(chance, depth - 1)
    shapes = [list[inner], dict[str, inner], tuple[int, inner], Union[inner, None], None]  # noqa: UP007
    return chance.choice(shapes) or _model(chance, depth - 1)


def _zod_object(chance, depth, **fixed):
    names = chance.sample(WORDS, chance.randint(1, 5))
    properties = fixed | {name: _zod(chance, depth) for name in names}
    required = [*fixed, *(name for name in names if chance.random() < 0.6)]
    closed = {"additionalProperties": False} if chance.random() < 0.8 else {}
    return {"type": "object", "properties": properties, "required": required, **closed}


def _zod(chance, depth):
    if not depth or chance.random() < 0.65:
        return copy.deepcopy(chance.choice(ZOD_LEAVES))
    inner = _zod(chance, depth - 1)
    match chance.randrange(7):
        case 0:
            return {"type": "array", "items": inner, "minItems": 1, "maxItems": 4}
        case 1:
            return {"type": "array", "items": inner, "uniqueItems": True}
        case 2:
            names = {"type": "string"}
            return {"type": "object", "propertyNames": names, "additionalProperties": inner}
        case 3:
            return {"anyOf": [inner, {"type": "null"}]}
        case 4:
            tags = [{"type": "string", "const": tag} for tag in ("add", "remove")]
            return {"oneOf": [_zod_object(chance, depth - 1, op=tag) for tag in tags]}
        case 5:
            return {"type": "array", "items": inner}
    return _zod_object(chance, depth - 1)


def wild(chance, of_object=False):
    """Any keywords in any company, so that many allow nothing."""
    defs = [f"d{n}" for n in range(chance.choice([0, 0, 1, 3]))]
    schema = _wild(chance, 3, defs, "object" if of_object else None)
    if defs:
        schema["$defs"] = {name: _wild(chance, 2, defs) | {"$anchor": name} for name in defs}
    return schema


def _wild(chance, depth, defs, kind=None):
    kind = kind or chance.choice(TYPES if depth else TYPES[:5])
    schema = chance.choice([{"type": kind}] * 7 + [{}, {"type": list({kind: 0, "null": 0})}])

    def sub(kind=None):
        if defs and chance.random() < 0.2:
            return {"$ref": chance.choice(["#/$defs/"] * 3 + ["#"]) + chance.choice(defs)}
        if chance.random() < 0.08:
            return chance.choice([True, False, {"$ref": "#"}])
        return _wild(chance, max(0, depth - 1), defs, kind if depth else None)

    def names(most):
        return chance.sample(WORDS[:4] * 3 + ODD, chance.randint(1, most))

    def few():
        return chance.randrange(4)

    def bound():
        return chance.choice([0, 1, -1, 7, 100, -2.5, 0.125, 1e-7, 1e15, 2**63, -1e300])

    keywords = {
        "number": {
            **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), bound),
            "multipleOf": lambda: chance.choice([1, 2, 7, 0.5, 0.25]),
        },
        "string": {
            **{"minLength": few, "maxLength": lambda: chance.choice([0, 3, 9, 2**40])},
            **{
                "pattern": lambda: chance.choice(PATTERNS),
                "format": lambda: chance.choice(FORMATS),
            },
        },
        "array": {
            **dict.fromkeys(("items", "contains", "unevaluatedItems"), sub),
            **dict.fromkeys(("minItems", "minContains", "maxContains"), few),
            "maxItems": lambda: chance.choice([0, 2, 5, 10**9]),
            "prefixItems": lambda: [sub() for _ in range(1 + few())],
            "uniqueItems": lambda: chance.random() < 0.8,
        },
        "object": {
            **dict.fromkeys(("additionalProperties", "unevaluatedProperties"), sub),
            **dict.fromkeys(("minProperties", "maxProperties"), few),
            "propertyNames": lambda: sub("string"),
            "patternProperties": lambda: {chance.choice(PATTERNS): sub() for _ in range(few())},
            "dependentRequired": lambda: {name: sorted(set(names(2))) for name in names(2)},
            "dependentSchemas": lambda: {name: sub("object") for name in names(1)},
        },
    }.get(kind.replace("integer", "number"), {})
    if kind == "object" and depth:
        schema["properties"] = {name: sub() for name in names(4)}
        schema["required"] = [name for name in schema["properties"] if chance.random() < 0.6]
    for key in chance.sample(list(keywords), min(len(keywords), chance.choice([0, 1, 1, 2, 3]))):
        schema[key] = keywords[key]()
    if chance.random() < 0.08:
        schema["enum"] = [_value(chance, 2) for _ in range(8)]
    elif chance.random() < 0.03:
        schema = {"const": _value(chance, 2)}
    if depth and chance.random() < 0.25:
        match chance.choice(["allOf", "anyOf", "oneOf", "not", "if"]):
            case "not":
                schema["not"] = sub(chance.choice([kind, None]))
            case "if":
                schema |= {key: sub(kind) for key in ("if", "then", "else")[: 2 + few() % 2]}
            case key:
                schema[key] = [sub(kind) for _ in range(1 + few() % 3)]
    return schema


def _value(chance, depth):
    if depth and chance.random() < 0.15:
        return [_value(chance, depth - 1) for _ in range(chance.randrange(3))]
    if depth and chance.random() < 0.15:
        return {chance.choice(WORDS + ODD): _value(chance, depth - 1)}
    return chance.choice([None, True, False, 0, 1, -3, 1.0, 2.5, 1e20, "42", *WORDS[:3], *ODD[:8]])


JUNK = [None, -1, 1.5, 10**30, "", "x", "(", "#/nowhere", [], [1], {}, {"a": 1}, True, "\ud800"]
JUNK += ["other.json", "urn:other#/a", "#/$defs", "#/required/0", "a{99999}{99999}", "[z-a]"]
KEYS = ["type", "$ref", "$id", "$schema", "items", "required", "enum", "pattern", "properties"]
KEYS += ["anyOf", "minItems", "maximum", "multipleOf", "$defs", "$dynamicRef", "x-guidance"]


def malformed(chance):
    schema = copy.deepcopy(chance.choice([everyday, wild])(chance))
    places, waiting = [], [schema]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            places.append(value)
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
    for _ in range(chance.randint(1, 2)):
        place = chance.choice(places)
        place[chance.choice([*place, chance.choice(KEYS)])] = copy.deepcopy(chance.choice(JUNK))
    return schema


def chain(links, link=lambda ref: {"type": "object", "properties": {"next": ref}}, last=None):
    defs = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(links)}
    return {"$ref": "#/$defs/d0", "$defs": defs | {f"d{links}": last or {"type": "object"}}}


def nested(levels, wrap=lambda inner: {"type": "array", "items": inner}):
    schema = {"type": "null"}
    for _ in range(levels):
        schema = wrap(schema)
    return schema


def doubling(ref):
    """A keyword beside a `$ref` makes the compiler copy what it points to."""
    joined = ref | {"required": ["a"]}
    return {"type": "object", "properties": {"a": joined, "b": joined}}


def _either(*names):
    return {"anyOf": [{"required": [name]} for name in names]}


def outsized(chance):
    size = int(10 ** chance.uniform(1, 3.5))
    return chance.choice(
        [
            lambda: chain(size),
            lambda: chain(size, lambda ref: ref),
            lambda: chain(size, lambda ref: {"anyOf": [ref, ref]}),
            lambda: chain(size % 40, lambda ref: {"allOf": [ref, ref]}),
            lambda: chain(size % 40, doubling),
            lambda: nested(size % 300),
            lambda: nested(size % 300, lambda inner: {"not": inner}),
            lambda: {"properties": {f"p{n}": {"type": "boolean"} for n in range(size)}},
            lambda: {"enum": [f"choice {n}" for n in range(10 * size)]},
            lambda: {"allOf": [_either(f"a{n}", f"b{n}") for n in range(size % 50)]},
            lambda: {"type": "array", "minItems": size**2, "items": {"const": 1}},
            lambda: {"type": "string", "pattern": "(" * size + "a" + ")*" * size},
            lambda: {"type": "string", "pattern": f"^.*a.{{{size}}}$"},
            lambda: {"const": "x" * 30 * size},
        ]
    )()
