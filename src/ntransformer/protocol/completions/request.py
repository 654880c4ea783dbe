"""The fields of the two kinds of request."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ModelWrapValidatorHandler, PrivateAttr, model_validator

from ntransformer.engine.chat import ChatRequest, Named
from ntransformer.errors import FieldError
from ntransformer.protocol import unsupported
from ntransformer.protocol.bodies import Json
from ntransformer.protocol.fields import MOST_CHOICES, Best, Body, ChatBody, Reasoning, Thinking
from ntransformer.protocol.shapes import BY_TYPE, MOST_MESSAGES, Name, Shape, Tools, of_type
from ntransformer.protocol.transcript import with_verbosity, without_noise


class StreamOptions(Shape):
    include_usage: bool = False


class TextBody(Body):
    UNSUPPORTED: ClassVar[unsupported.Table] = Body.UNSUPPORTED | unsupported.IN_COMPLETIONS

    prompt: Any
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    logprobs: Best | None = None
    best_of: int | None = None

    def prompts(self) -> list[str | list[int]]:
        if self.best_of not in (None, self.n):
            raise FieldError("best_of", "best_of is not supported. Ask for n, with logprobs.")
        given = self.prompt
        several = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = given if several else [given]
        if len(prompts) * self.n > MOST_CHOICES:
            raise FieldError(
                "prompt", f"A request may ask for {MOST_CHOICES} answers at most. Split it."
            )
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise FieldError("prompt", "prompt must be a string, token ids, or a list of them.")
        return list(prompts)


class _Function(Shape):
    name: Name
    description: str = ""
    parameters: Json = {}


class _Tool(Shape):
    type: Literal["function"]
    function: _Function
    _given: Json = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep(cls, given: Any, check: ModelWrapValidatorHandler["_Tool"]) -> "_Tool":
        """Templates print a tool whole, so it keeps its order and the fields unknown here."""
        tool = check(given)
        tool._given = given
        return tool


_AnyTool = Annotated[_Tool, BY_TYPE, of_type("function")]


class _Allowed(Shape):
    mode: Literal["auto", "required"] = "auto"
    tools: Tools[_AnyTool]


class _Subset(Shape):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


_Choice = Annotated[_Tool | _Subset, BY_TYPE, of_type("function")]


def _or_switch(on: Json, off: Json, default: object) -> BeforeValidator:
    """For an object that may be a boolean. Text is a column of a batch's row, by the same name."""

    def read(given: object) -> object:
        if isinstance(given, bool):
            return on if given else off
        return default if isinstance(given, str) else given

    return BeforeValidator(read)


class ChatCompletionsBody(ChatBody):
    UNSUPPORTED: ClassVar[unsupported.Table] = (
        ChatBody.UNSUPPORTED | unsupported.IN_CHAT_COMPLETIONS
    )

    messages: Any
    stream_options: StreamOptions = StreamOptions()
    logprobs: bool = False
    top_logprobs: Best = 0
    tools: Tools[_AnyTool] = []
    tool_choice: Literal["auto", "none", "required"] | _Choice = "auto"
    parallel_tool_calls: bool | None = None
    verbosity: Literal["low", "medium", "high"] = "medium"
    thinking: Annotated[Thinking | None, _or_switch({}, {"type": "disabled"}, None)] = None
    reasoning: Annotated[Reasoning, _or_switch({"enabled": True}, {"enabled": False}, {})] = (
        Reasoning()
    )

    @property
    def best_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def conversation(self) -> ChatRequest:
        messages, tools, choice = self.messages, self.tools, self.tool_choice
        if isinstance(messages, list):
            if len(messages) > MOST_MESSAGES:
                raise FieldError(
                    "messages", f"messages: There may be {MOST_MESSAGES:,} at most. Send fewer."
                )
            messages = with_verbosity(without_noise([*map(_modern, messages)]), self.verbosity)
        if isinstance(choice, _Subset):
            names = {tool.function.name for tool in choice.allowed_tools.tools}
            tools = [tool for tool in tools if tool.function.name in names]
            choice = choice.allowed_tools.mode
        return ChatRequest(
            messages=messages,
            tools=[tool._given for tool in tools],
            tool_choice=Named(choice.function.name) if isinstance(choice, _Tool) else choice,
            parallel_calls=self.parallel_tool_calls,
        )


def _modern(message: Any) -> Any:
    """Templates know nothing of `function_call`, which `tool_calls` replaced."""
    match message:
        case {"function_call": dict(call)} if not message.get("tool_calls"):
            return {**message, "tool_calls": [{"type": "function", "function": call}]}
    return message
