"""Python's dialect: a prompt and the keywords of `generate`, turned into a generation."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, cast

from ntransformer.decoding.logits_processors import LogitsProcessor
from ntransformer.engine.chat import ChatRequest, Named, prepare
from ntransformer.engine.generation import Extras, Generation, Settings
from ntransformer.engine.prompts import Prompter, is_chat
from ntransformer.engine.result import Result
from ntransformer.errors import InputError, first_line
from ntransformer.text.thinking import EFFORTS

Messages = Sequence[Mapping[str, Any] | Result]
Prompt = str | Sequence[int] | Messages
Tool = Mapping[str, Any] | Callable[..., object]

_FOR_CHATS = ("tools", "tool_choice", "parallel_tool_calls", "reasoning", "reasoning_budget")


class Keywords(Settings, total=False):
    tools: Sequence[Tool] | None
    tool_choice: str | Tool | None
    parallel_tool_calls: bool | None
    json_schema: Mapping[str, Any] | type | None
    grammar: str | None
    reasoning: bool | str | None
    reasoning_budget: int | None
    logprobs: bool | int | None


def plain(prompt: Prompt) -> Any:
    """With each `Result` among the messages as a mapping."""
    if isinstance(prompt, str | bytes) or not isinstance(prompt, Sequence):
        return prompt
    return [each.message if isinstance(each, Result) else each for each in prompt]


def begin(prompter: Prompter, context: int, prompt: Prompt, keywords: Keywords) -> Generation:
    """Raises an `InputError` for whatever is wrong."""
    if unknown := keywords.keys() - Keywords.__annotations__:
        known = ", ".join(Keywords.__annotations__)
        raise TypeError(f"Unknown setting {min(unknown)!r}. The settings are: {known}.")
    settings = cast(
        "Settings", {k: v for k, v in keywords.items() if k in Settings.__annotations__}
    )
    given, best = plain(prompt), _best(keywords.get("logprobs"), prompter.tokenizer.size)
    schema, grammar = _constraint(keywords)
    guides: tuple[LogitsProcessor, ...] = ()
    if is_chat(given):
        given = prepare(prompter, _request(given, keywords, schema, grammar), context, trim=True)
    elif misplaced := [name for name in _FOR_CHATS if keywords.get(name) is not None]:
        raise InputError(f"{misplaced[0]} applies only to a chat. Give a list of messages.")
    elif guides := _guides(prompter, schema, grammar):
        settings["ignore_eos"] = False  # only an end token can follow the end of a grammar
    return Generation(prompter, context, given, settings, Extras(processors=guides, logprobs=best))


def _request(
    messages: Any, keywords: Keywords, schema: Mapping[str, Any] | None, grammar: str | None
) -> ChatRequest:
    tools: Any = keywords.get("tools") or ()
    reasoning, several = keywords.get("reasoning"), keywords.get("parallel_tool_calls")
    if not isinstance(reasoning, bool | None) and reasoning not in ("none", *EFFORTS):
        raise InputError(
            f"reasoning is True, False or one of {', '.join(EFFORTS)}, not {reasoning!r:.40}."
        )
    if not isinstance(several, bool | None):
        raise InputError(f"parallel_tool_calls must be True or False, not {several!r:.40}.")
    if isinstance(tools, str) or not isinstance(tools, Sequence):
        raise InputError("tools must be a list, of functions or of their JSON descriptions.")
    return ChatRequest(
        messages=messages,
        tools=[_described(tool) if callable(tool) else _as_json(tool, "A tool") for tool in tools],
        tool_choice=_choice(keywords.get("tool_choice")),
        parallel_calls=several,
        thinking=reasoning if isinstance(reasoning, bool) else None,
        effort=reasoning if isinstance(reasoning, str) else None,
        thinking_budget=keywords.get("reasoning_budget"),
        schema=schema,
        grammar=grammar,
    )


def _choice(given: object) -> Literal["auto", "none", "required"] | Named:
    match given:
        case None:
            return "auto"
        case "auto" | "none" | "required":
            return given
        case str(name) | {"function": {"name": str(name)}} | {"name": str(name)}:
            return Named(name)
        case _ if callable(given):
            return Named(_name(given))
    raise InputError(f"tool_choice is auto, none, required, a tool or its name, not {given!r:.40}.")


def _described(function: Callable[..., object]) -> dict[str, Any]:
    """Strict, so that the function can be called with whatever arguments come back."""
    name = _name(function)
    fields = {
        "name": name,
        "description": inspect.cleandoc(function.__doc__ or ""),
        "parameters": _schema_of(function, f"The tool {name}"),
        "strict": True,
    }
    return {"type": "function", "function": fields}


def _name(function: object) -> str:
    if not (name := str(getattr(function, "__name__", ""))).isidentifier():
        raise InputError(f"The tool {function!r:.60} has no name. Define it with def.")
    return name


def _schema_of(annotated: Any, what: str) -> dict[str, Any]:
    """Of a class's instances, or of a function's arguments."""
    from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        """A field's title only repeats its name, in every prompt."""

        def field_title_should_be_set(self, schema: object) -> bool:
            return False

    try:
        if inspect.isroutine(annotated):
            annotated = _resolved(annotated)
        return TypeAdapter(annotated).json_schema(schema_generator=Untitled)
    except (PydanticUserError, PydanticUndefinedAnnotation, NameError) as error:
        raise InputError(
            f"{what} has no JSON Schema: {first_line(error)}. Use JSON's types, or give a dict."
        ) from None


def _resolved(function: Callable[..., object]) -> Callable[..., None]:
    """The same signature with real types: pydantic seeks a method's names in the wrong module."""

    def double() -> None: ...

    signature = inspect.signature(function, eval_str=True)
    vars(double)["__signature__"] = signature
    double.__annotations__ = {name: each.annotation for name, each in signature.parameters.items()}
    return double


def _constraint(keywords: Keywords) -> tuple[Mapping[str, Any] | None, str | None]:
    schema, grammar = keywords.get("json_schema"), keywords.get("grammar")
    if not isinstance(grammar, str | None):
        raise InputError(f"grammar must be GBNF text, not {grammar!r:.40}.")
    if schema is not None and grammar is not None:
        raise InputError("A JSON Schema and a grammar both bind the answer. Give one.")
    if isinstance(schema, str):
        raise InputError("json_schema must be a dict or a class, not text. Use json.loads.")
    if schema is None or isinstance(schema, Mapping):
        return _as_json(schema, "json_schema"), grammar
    return _schema_of(schema, f"json_schema {schema!r:.60}"), None


def _as_json(value: object, what: str) -> Any:
    """As a request to the server would hold it."""

    def as_dict(part: object) -> dict[object, object]:
        if not isinstance(part, Mapping):
            raise TypeError(f"it holds {part!r:.40}")
        return dict(part)

    try:
        return json.loads(json.dumps(value, default=as_dict))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{what} is not JSON: {first_line(error)}. Use JSON's types.") from None


def _guides(
    prompter: Prompter, schema: Mapping[str, Any] | None, grammar: str | None
) -> tuple[LogitsProcessor, ...]:
    """For a text that is no chat."""
    if schema is not None:
        from ntransformer.text.schema import Schema

        return (prompter.grammars.json_guide(Schema(schema)),)
    if grammar is not None:
        return (prompter.grammars.guide(f"start: {prompter.grammars.gbnf(grammar)}"),)
    return ()


def _best(logprobs: object, vocabulary: int) -> int | None:
    if logprobs is None or isinstance(logprobs, bool):
        return 0 if logprobs else None
    if isinstance(logprobs, int) and 0 <= logprobs <= vocabulary:
        return logprobs
    raise InputError(
        f"logprobs is True, or how many alternatives to give, up to {vocabulary}, "
        f"not {logprobs!r:.40}."
    )
