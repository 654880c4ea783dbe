"""How each family of models marks its reasoning and its tool calls. A family is a row of FORMS."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Tools = Mapping[str, Mapping[str, Any]]
"""The JSON Schema of each function's arguments, by its name."""


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Form:
    sign: str
    """A pattern that is found in the family's chat template."""
    openers: tuple[str, ...]
    """Each begins a call."""
    leading: tuple[str, ...] = ()
    """Each may begin a call, but only as the first thing said, and is then part of it."""
    closer: str | None = None
    """None: calls run to the end of the reply."""
    read: Callable[[str, Tools], list[Call]]
    """Given the text between the two. Raises ValueError if that is no call."""
    forced: tuple[str, str]
    """What a grammar makes the model write before and after the arguments. NAME is replaced."""
    thought: tuple[str, str] = ("<think>", "</think>")
    skipped: tuple[str, ...] = ()
    """Marks that carry no text."""
    inner: tuple[str, ...] = ()
    """Marks within a call."""
    after_thought: str = ""
    before_answer: str = ""

    @property
    def plain_marks(self) -> str:
        """The markup in which to look for the control tokens that a parser must see."""
        return " ".join([*self.thought, *self.skipped])

    @property
    def marks(self) -> str:
        """The same, where there are tools."""
        return " ".join([self.plain_marks, *self.openers, self.closer or "", *self.inner])


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_JSON = json.JSONDecoder(strict=False, parse_constant=_refuse_constant)


def _read_json(text: str, _tools: Tools) -> list[Call]:
    """Objects with a name and arguments: one, a list, or several with anything blank between."""
    found: list[Any] = []
    while text := text.lstrip(" \t\r\n;,"):
        value, end = _JSON.raw_decode(text)
        found += value if isinstance(value, list) else [value]
        text = text[end:]
    if not all(isinstance(each, dict) for each in found):
        raise ValueError("not an object")
    return [_call(c.get("name"), c.get("arguments", c.get("parameters", {}))) for c in found]


def _call(name: object, arguments: object) -> Call:
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments)
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError("no name, or no arguments")
    return Call(name, arguments)


def _named(pattern: str) -> Callable[[str, Tools], list[Call]]:
    """For a name in plain text, followed by the arguments in JSON."""

    def read(text: str, tools: Tools) -> list[Call]:
        match = re.fullmatch(pattern, text.strip(), re.DOTALL)
        return [_call(*match.groups())] if match else _read_json(text, tools)

    return read


def _tagged(name: str, argument: str) -> Callable[[str, Tools], list[Call]]:
    """For arguments in tags, where only the schema tells the string 1 from the number."""

    def read(text: str, tools: Tools) -> list[Call]:
        if not (match := re.match(name, text.strip())):
            return _read_json(text, tools)
        schemas = tools.get(match[1], {}).get("properties")
        known = schemas if isinstance(schemas, Mapping) else {}
        pairs = re.findall(argument, text, re.DOTALL)
        return [Call(match[1], {key: _typed(value, known.get(key)) for key, value in pairs})]

    return read


def _typed(text: str, schema: object) -> object:
    kind = schema.get("type") if isinstance(schema, Mapping) else None
    if kind == "string" or (isinstance(kind, list) and "string" in kind and text != "null"):
        return text
    try:
        # Jinja spells these as Python does, and the models have learnt that.
        return _JSON.decode({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


_IN_TAGS = ('<tool_call>\n{"name": "NAME", "arguments": ', "}\n</tool_call>")

HERMES = Form(
    sign="<tool_call>",
    openers=("<tool_call>",),
    closer="</tool_call>",
    read=_read_json,
    forced=_IN_TAGS,
)

FORMS = (
    Form(  # Qwen3-Coder
        sign="<parameter=",
        openers=("<tool_call>",),
        closer="</tool_call>",
        read=_tagged(r"<function=([^>\s]+)>", r"<parameter=([^>\s]+)>\n?(.*?)\n?</parameter>"),
        forced=_IN_TAGS,
    ),
    Form(  # GLM
        sign="<arg_key>",
        inner=("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        openers=("<tool_call>",),
        closer="</tool_call>",
        read=_tagged(
            r"([\w.-]+)\s*(?:<arg_key>|$)",
            r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
        ),
        forced=_IN_TAGS,
    ),
    HERMES,
    Form(  # Llama 3
        sign=r"<\|start_header_id\|>",
        openers=("<|python_tag|>",),
        leading=("{",),
        read=_read_json,
        forced=('{"name": "NAME", "parameters": ', "}"),
    ),
    Form(  # Mistral
        sign=r"\[TOOL_CALLS\]",
        openers=("[TOOL_CALLS]",),
        closer="[TOOL_CALLS]",
        read=_named(r"([\w.-]+)\s*(?:\[ARGS\])?(\{.*)"),
        forced=('[TOOL_CALLS][{"name": "NAME", "arguments": ', "}]"),
        inner=("[ARGS]",),
        thought=("[THINK]", "[/THINK]"),
    ),
    Form(  # Granite
        sign=r"<\|tool_call\|>",
        openers=("<|tool_call|>", "<tool_call>"),
        read=_read_json,
        forced=('<|tool_call|>[{"name": "NAME", "arguments": ', "}]"),
    ),
    Form(  # gpt-oss
        sign=r"<\|channel\|>",
        openers=("<|channel|>commentary to=functions.",),
        leading=("to=functions.",),
        read=_named(r"(?:to=functions\.)?([\w.-]+).*?<\|message\|>(.*)"),
        forced=("<|channel|>commentary to=functions.NAME json<|message|>", ""),
        thought=("<|channel|>analysis<|message|>", "<|end|>"),
        skipped=(
            "<|start|>assistant",
            "<|channel|>final<|message|>",
            "<|channel|>commentary<|message|>",
            "<|end|>",
        ),
        after_thought="<|start|>assistant",
        before_answer="<|channel|>final<|message|>",
    ),
)


def form_of(template: str) -> Form:
    return next((form for form in FORMS if re.search(form.sign, template)), HERMES)
