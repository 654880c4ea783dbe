"""A chat request in no API's dialect, and the prompt, grammar and reader that serve it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from ntransformer.decoding.logits_processors import Bias, LogitsProcessor
from ntransformer.engine.prompts import Messages, Prompter
from ntransformer.engine.steering import Follower, Primed, StrictCalls, ThinkingBudget
from ntransformer.errors import FieldError, InputError
from ntransformer.text.conversation import ChatPrompt, Conversation, Ending
from ntransformer.text.messages import check_messages, check_tools
from ntransformer.text.replies.constraints import Constraints
from ntransformer.text.replies.forms import Shape, Tools, form_of, words
from ntransformer.text.replies.outset import Outset
from ntransformer.text.replies.reader import ReplyReader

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
    """A function that is `strict` has its arguments bound even where the model is free to call."""
    unlisted: frozenset[str] = frozenset()
    """Tools that the messages describe, and that the template is therefore not given."""
    tool_choice: Literal["auto", "none", "required"] | Named = "auto"
    parallel_calls: bool | None = None
    """None allows a free reply several calls, and a forced one a single call."""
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


class Chat:
    """A request that is ready to be answered, any number of times. `prepare` makes it."""

    def __init__(
        self, prompter: Prompter, request: ChatRequest, tokens: list[int], outset: Outset
    ) -> None:
        self.tokens, self.bound = tokens, outset.bound
        self._prompter, self._request, self._outset = prompter, request, outset
        self._schemas = _schemas(request, outset)
        self._before = self._prefilled_answer() if outset.bound and not outset.forced else []
        self._grammar = self._write_grammar() if outset.bound else None
        if self._before:
            self._check_prefill()

    def reader(self, stop: Sequence[str] = ()) -> ReplyReader:
        one_call = self._request.parallel_calls is False
        return ReplyReader(self._prompter.tokenizer, self._outset, stop, one_call=one_call)

    def processors(self) -> list[LogitsProcessor]:
        """For one reply."""
        tokenizer, outset = self._prompter.tokenizer, self._outset
        budget = self._request.thinking_budget
        follower = Follower(self.reader())
        processors: list[LogitsProcessor] = []
        if (opener := _banned_opener(self._prompter, self._request)) is not None:
            processors.append(Bias({opener: -np.inf}))
        if self._grammar is not None:
            check = partial(follower.check, self._schemas) if self._schemas else None
            guide = self._prompter.grammars.guide(self._grammar, check)
            processors.append(Primed(guide, self._before) if self._before else guide)
        elif outset.strict:
            processors.append(StrictCalls(follower, tokenizer, self._schemas, self._call_guide))
        if budget is not None and outset.stage != "answer":
            processors.append(
                ThinkingBudget(follower, budget, tokenizer, outset.form, outset.tools)
            )
        return processors

    def _write_grammar(self) -> str:
        request, grammars, outset = self._request, self._prompter.grammars, self._outset
        answer = None
        if request.grammar is not None:
            answer = grammars.gbnf(request.grammar)
        elif None in self._schemas:
            answer = grammars.json(self._schemas[None])
        if self._before:
            space = grammars.literal(" " * self._prompter.tokenizer.space_prefix)
            return f"start: {space} {answer}"
        tools = {name: schema for name, schema in self._schemas.items() if name is not None}
        several = bool(request.parallel_calls) and not isinstance(request.tool_choice, Named)
        constraints = Constraints(grammars, outset.form)
        return constraints.reply(outset, answer, tools, several=several)

    def _prefilled_answer(self) -> list[int]:
        """A constraint binds the whole answer, with the part that was given."""
        if not (self._outset.prefilled and self._outset.stage == "answer"):
            return []
        text = check_messages(self._request.messages[-1:])[0]["content"]
        text = text.rpartition(self._outset.form.thought.closer)[2].lstrip("\n")
        return self._prompter.tokenizer.encode_parts([text], add_bos=False) if text else []

    def _check_prefill(self) -> None:
        assert self._grammar is not None
        guide = self._prompter.grammars.guide(self._grammar)
        if guide.preview([], self._before[:-1], self._before[-1:]) != [0]:
            raise FieldError(
                "messages", "The assistant's last message breaks the schema or grammar. Change it."
            )

    def _call_guide(self, name: str, shape: Shape) -> LogitsProcessor:
        grammars = self._prompter.grammars
        constraints = Constraints(grammars, self._outset.form)
        return grammars.guide(constraints.arguments(self._schemas[name], shape))


def prompt_tokens(prompter: Prompter, request: ChatRequest) -> list[int]:
    return _prompt(prompter, _checked(request), None, trim=False).tokens


def prepare(prompter: Prompter, request: ChatRequest, context: int, *, trim: bool = False) -> Chat:
    """Raises an `InputError` for whatever is wrong. `trim` drops old turns that do not fit."""
    request = _checked(request)
    tools, forced = _callable_tools(request), request.tool_choice not in ("auto", "none")
    if request.grammar is not None and (forced or request.schema is not None):
        other = "a forced tool call" if forced else "a JSON Schema"
        raise FieldError("grammar", f"A grammar cannot go with {other}. Remove one of them.")
    budget = request.thinking_budget
    if budget is not None and not (isinstance(budget, int) and budget >= 0):
        raise InputError(f"The thinking budget must be 0 or more tokens, not {budget!r:.40}.")
    tokens, stage = _prompt(prompter, request, context, trim=trim)
    bound = forced or request.schema is not None or request.grammar is not None
    strict = {tool["function"]["name"] for tool in request.tools if tool["function"].get("strict")}
    outset = Outset(
        form=form_of(prompter.template.source),
        tools=tools,
        stage=stage,
        thinks=prompter.template.thinks,
        prefilled=request.prefill,
        bound=bound,
        forced=forced,
        strict=frozenset(() if bound else strict & tools.keys()),
    )
    return Chat(prompter, request, tokens, outset)


def _checked(request: ChatRequest) -> ChatRequest:
    return replace(request, tools=check_tools(request.tools))


def _prompt(
    prompter: Prompter, request: ChatRequest, context: int | None, *, trim: bool
) -> ChatPrompt:
    closed_or_reply: Ending = "reply" if request.add_generation_prompt else "closed"
    conversation = Conversation(
        messages=request.messages,
        tools=_listed_tools(prompter, request),
        thinking=request.thinking,
        effort=request.effort,
        ending="continue" if request.prefill else closed_or_reply,
        variables=request.variables,
    )
    return prompter.conversation(conversation, context, trim=trim)


def _callable_tools(request: ChatRequest) -> Tools:
    tools = {tool["function"]["name"]: tool["function"]["parameters"] for tool in request.tools}
    if isinstance(request.tool_choice, Named):
        name = request.tool_choice.name
        if name not in tools:
            raise FieldError("tool_choice", f"tool_choice names {name}. Add it to tools.")
        return {name: tools[name]}
    if request.tool_choice == "required" and not tools:
        raise FieldError("tool_choice", "tool_choice requires a call. Give some tools.")
    return {} if request.tool_choice == "none" else tools


def _listed_tools(prompter: Prompter, request: ChatRequest) -> list[Mapping[str, Any]]:
    """Tools that may not be called stay in the prompt, and the prefix with them, if a ban on one
    token can keep the model from calling."""
    if request.tool_choice == "none" and _banned_opener(prompter, request) is None:
        return []
    return [tool for tool in request.tools if tool["function"]["name"] not in request.unlisted]


def _banned_opener(prompter: Prompter, request: ChatRequest) -> int | None:
    if request.tool_choice != "none" or not request.tools:
        return None
    form = form_of(prompter.template.source)
    opener = words("".join(form.around()))[0]
    return None if form.channels else prompter.tokenizer.markers.get(opener)


def _schemas(request: ChatRequest, outset: Outset) -> dict[str | None, "Schema"]:
    """Those that bind the reply: each tool's by its name, and the answer's under None."""
    if not (outset.bound or outset.strict):
        return {}
    from ntransformer.text.schema import Schema

    names = [name for name in outset.tools if outset.bound or name in outset.strict]
    schemas: dict[str | None, Schema] = {n: Schema.of_tool(n, outset.tools[n]) for n in names}
    if request.schema is not None and not outset.forced:
        schemas[None] = Schema(request.schema)
    return schemas
