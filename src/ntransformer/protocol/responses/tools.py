"""The kinds of tool, each of which the model sees as a function."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import model_validator

from ntransformer.protocol.bodies import Json
from ntransformer.protocol.shapes import BY_TYPE, Name, Shape, Tools
from ntransformer.protocol.transcript import function

SEARCH = "tool_search"


class Function(Shape):
    type: Literal["function"]
    name: Name
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    defer_loading: bool = False


class _Syntax(Shape):
    syntax: str = ""
    definition: str = ""


class Custom(Shape):
    """It takes free text, which open models can write only as an argument."""

    type: Literal["custom"]
    name: Name
    description: str = ""
    format: _Syntax = _Syntax()
    defer_loading: bool = False

    @property
    def parameters(self) -> Json:
        told, form = "All of the tool's input, as plain text.", self.format
        if form.definition:
            told += f" It must keep to this {form.syntax} grammar:\n{form.definition}"
        properties = {"input": {"type": "string", "description": told}}
        return {"type": "object", "properties": properties, "required": ["input"]}


class _Namespace(Shape):
    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Tools[Annotated[Function | Custom, BY_TYPE]]


class _ToolSearch(Shape):
    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str = ""
    parameters: Json | None = None


class _WebSearch(Shape):
    """Codex always offers a search of the pages that the server has stored, and here are none."""

    type: Literal["web_search"]
    external_web_access: bool = True

    @model_validator(mode="after")
    def _offline(self) -> "_WebSearch":
        if self.external_web_access:
            raise ValueError(
                "web_search is not supported, since the server runs no tools. Remove it "
                '(in Codex, web_search = "disabled")'
            )
        return self


AnyTool = Annotated[Function | Custom | _Namespace | _ToolSearch | _WebSearch, BY_TYPE]


class Offer(NamedTuple):
    """One tool as the model is told of it, and as the client knows it."""

    neutral: Json
    kind: str
    name: str
    namespace: str = ""
    deferred: bool = False

    @property
    def flat_name(self) -> str:
        return flat_name(self.namespace, self.name)


def flat_name(namespace: str, name: str) -> str:
    """Tools that are in no namespace are in `functions`."""
    plain = namespace in ("", "functions")
    return name if plain else f"{namespace.removesuffix('__')}__{name}"


def offers(tools: list[AnyTool]) -> Iterator[Offer]:
    for tool in tools:
        if isinstance(tool, _ToolSearch):
            yield Offer(function(SEARCH, tool.description, tool.parameters, False), SEARCH, SEARCH)
        elif isinstance(tool, _Namespace):
            for at, member in enumerate(tool.tools):
                yield _offer(member, tool.name, "" if at else tool.description)
        elif not isinstance(tool, _WebSearch):
            yield _offer(tool, "", "")


def _offer(tool: Function | Custom, namespace: str, preface: str) -> Offer:
    description = "\n\n".join(filter(None, (preface, tool.description)))
    strict = isinstance(tool, Function) and tool.strict
    neutral = function(flat_name(namespace, tool.name), description, tool.parameters, strict)
    return Offer(neutral, tool.type, tool.name, namespace, tool.defer_loading)
