"""A chat request in no API's dialect, and the prompt, grammar and reader that serve it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ntransformer.decoding.logits_processors import LogitsProcessor
from ntransformer.engine.prompts import Messages, Prompter
from ntransformer.errors import FieldError
from ntransformer.text.replies.events import Arguments, CallStart, Content
from ntransformer.text.replies.parser import ReplyParser
from ntransformer.text.replies.reader import Reader
from ntransformer.text.reply_forms import Form, Tools, form_of
from ntransformer.text.tool_prompt import for_template

if TYPE_CHECKING:
    from ntransformer.text.schema import Schema

_OWN_VARIABLES = frozenset({"self", "messages", "tools", "add_generation_prompt"})
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_TAIL_TOKENS = 16


class Named(NamedTuple):
    """The choice of one tool, which must be called."""

    name: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatRequest:
    """Messages and tools have the shape of Chat Completions, which is what templates expect."""

    messages: Messages
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: Literal["auto", "none", "required"] | Named = "auto"
    parallel_calls: bool | None = None
    thinking: bool | None = None
    """None leaves it to the effort, and then to the template."""
    effort: str | None = None
    """Such as "low" or "high". "none" switches thinking off."""
    thinking_budget: int | None = None
    """After so many tokens the reasoning is ended for the model."""
    prefill: bool = False
    """The last message is the assistant's, and the model goes on from it."""
    add_generation_prompt: bool = True
    schema: Mapping[str, Any] | None = None
    """A JSON Schema for the answer. The reasoning stays free."""
    grammar: str | None = None
    """The same in GBNF."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the template."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Chat:
    """A request that is ready to be answered, any number of times."""

    tokens: list[int]
    visible: frozenset[int]
    reader: Callable[[], Reader]
    processors: Callable[[], tuple[LogitsProcessor, ...]]


def prompt_tokens(prompter: Prompter, request: ChatRequest) -> list[int]:
    """No turn is dropped from a chat that is too long, since a client would not know."""
    variables = dict(request.variables)
    if taken := _OWN_VARIABLES & variables.keys():
        raise FieldError("chat_template_kwargs", f"{min(taken)} cannot be set here. Remove it.")
    if request.thinking is not None:
        variables.setdefault("enable_thinking", request.thinking)
    if request.effort is not None:
        variables.setdefault("reasoning_effort", request.effort)
        variables.setdefault("enable_thinking", request.effort != "none")
    if _callable_tools(request):
        variables["tools"] = list(map(_complete, request.tools))
    template = prompter.template
    messages = for_template(template.source, request.messages, variables.get("tools", ()))
    return template.encode(
        messages, add_generation_prompt=request.add_generation_prompt, **variables
    )


def prepare(prompter: Prompter, request: ChatRequest, context: int) -> Chat:
    """Raises an `InputError` for whatever is wrong."""
    tokens, tools = prompt_tokens(prompter, request), _callable_tools(request)
    tokenizer, source = prompter.tokenizer, prompter.template.source
    form = form_of(source)
    tail = tokenizer.decode(tokens[-_TAIL_TOKENS:], special=True).rstrip()
    thinking = tail.endswith(form.thought[0])
    may_think = thinking or (form.thought[0] in source and not tail.endswith(form.thought[1]))
    schemas = _schemas(request, tools)
    grammar = _grammar(prompter, form, schemas, thinking, may_think)
    markers = tokenizer.split_markers(form.marks if tools else form.plain_marks)

    def reader() -> Reader:
        parser = ReplyParser(form, tools, thinking=thinking)
        return Reader(parser, one_call=request.parallel_calls is False)

    def check(drawn: list[int]) -> None:
        told = reader().push(tokenizer.decode(drawn, special=True), final=True)
        names = [event.name for event in told if isinstance(event, CallStart)]
        for index, name in enumerate(names):
            pieces = (e.text for e in told if isinstance(e, Arguments) and e.index == index)
            schemas[name].check("".join(pieces))
        if not names and None in schemas:
            schemas[None].check("".join(e.text for e in told if isinstance(e, Content)))

    return Chat(
        tokens=tokens,
        visible=frozenset(token for token in markers if isinstance(token, int)),
        reader=reader,
        processors=lambda: () if grammar is None else (prompter.grammars.guide(grammar, check),),
    )


def _schemas(request: ChatRequest, tools: Tools) -> dict[str | None, "Schema"]:
    """Those that bind the reply: each tool's by its name, and the answer's under None."""
    forced = request.tool_choice not in ("auto", "none")
    if request.schema is None and not forced:
        return {}
    from ntransformer.text.schema import Schema

    schemas: dict[str | None, Schema] = {} if forced else {None: Schema(request.schema)}
    return schemas | {name: Schema.of_tool(name, each) for name, each in tools.items()}


def _grammar(
    prompter: Prompter,
    form: Form,
    schemas: Mapping[str | None, "Schema"],
    thinking: bool,
    may_think: bool,
) -> str | None:
    """The reasoning stays free. Only what follows it is bound."""
    if not schemas:
        return None
    grammars = prompter.grammars
    literal = grammars.literal
    answers = []
    for name, schema in schemas.items():
        if name is None:
            answers.append(f"{literal(form.before_answer)} {grammars.json(schema)}")
            continue
        before, after = literal(form.forced[0].replace("NAME", name)), literal(form.forced[1])
        answers.append(f"{before} {grammars.json(schema)} {after}")
    rules = [f"answer{i}: {answer}" for i, answer in enumerate(answers)]
    rules.append(f"answer: {' | '.join(f'answer{i}' for i in range(len(answers)))}")
    if not may_think:
        return "\n".join(["start: answer", *rules])
    thought = "thought " + (literal(form.after_thought) or r"/[ \n]{1,4}/?")
    start = thought if thinking else f"({literal(form.thought[0])} {thought})?"
    rules.append(grammars.text_until("thought", form.thought[1]))
    return "\n".join([f"start: {start} answer", *rules])


def _complete(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Templates count on fields that the APIs let a client leave out."""
    function = dict(tool["function"])
    function["description"] = function.get("description") or ""
    if function.get("parameters") is None:
        function["parameters"] = _NO_PARAMETERS
    return {**tool, "type": "function", "function": function}


def _callable_tools(request: ChatRequest) -> Tools:
    functions = (_complete(tool)["function"] for tool in request.tools)
    tools = {function["name"]: function["parameters"] for function in functions}
    if isinstance(request.tool_choice, Named):
        name = request.tool_choice.name
        if name not in tools:
            raise FieldError("tool_choice", f"tool_choice names {name}. Add it to tools.")
        return {name: tools[name]}
    if request.tool_choice == "required" and not tools:
        raise FieldError("tool_choice", "tool_choice requires a call. Give some tools.")
    return {} if request.tool_choice == "none" else tools
