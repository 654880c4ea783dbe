"""A chat request in no API's dialect, and the prompt, grammar and reader that serve it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ntransformer.decoding.logits_processors import LogitsProcessor
from ntransformer.engine.prompts import Messages, Prompter
from ntransformer.errors import FieldError
from ntransformer.text.conversation import ChatPrompt, Conversation, Ending
from ntransformer.text.messages import check_tools
from ntransformer.text.replies.events import Arguments, CallStart, Content
from ntransformer.text.replies.parser import ReplyParser
from ntransformer.text.replies.reader import Reader
from ntransformer.text.reply_forms import Form, Tools, form_of

if TYPE_CHECKING:
    from ntransformer.text.schema import Schema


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
    return _prompt(prompter, request, None).tokens


def _prompt(prompter: Prompter, request: ChatRequest, context: int | None) -> ChatPrompt:
    """No turn is dropped from a chat that is too long, since a client would not know."""
    closed_or_reply: Ending = "reply" if request.add_generation_prompt else "closed"
    conversation = Conversation(
        messages=request.messages,
        tools=request.tools if _callable_tools(request) else (),
        thinking=request.thinking,
        effort=request.effort,
        ending="continue" if request.prefill else closed_or_reply,
        variables=request.variables,
    )
    return prompter.conversation(conversation, context)


def prepare(prompter: Prompter, request: ChatRequest, context: int) -> Chat:
    """Raises an `InputError` for whatever is wrong."""
    (tokens, stage), tools = _prompt(prompter, request, context), _callable_tools(request)
    tokenizer, form = prompter.tokenizer, form_of(prompter.template.source)
    thinking = stage == "thinking"
    may_think = thinking or (stage == "open" and prompter.template.thinks)
    if stage == "answer":
        form = replace(form, before_answer="")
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


def _callable_tools(request: ChatRequest) -> Tools:
    functions = (tool["function"] for tool in check_tools(request.tools))
    tools = {function["name"]: function["parameters"] for function in functions}
    if isinstance(request.tool_choice, Named):
        name = request.tool_choice.name
        if name not in tools:
            raise FieldError("tool_choice", f"tool_choice names {name}. Add it to tools.")
        return {name: tools[name]}
    if request.tool_choice == "required" and not tools:
        raise FieldError("tool_choice", "tool_choice requires a call. Give some tools.")
    return {} if request.tool_choice == "none" else tools
