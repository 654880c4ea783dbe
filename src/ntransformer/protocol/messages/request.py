"""The fields of a request, and the chat that its blocks make."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ntransformer.engine.chat import ChatRequest, Named
from ntransformer.errors import FieldError
from ntransformer.protocol import unsupported
from ntransformer.protocol.bodies import Json
from ntransformer.protocol.fields import ChatBody, Format, Stops
from ntransformer.protocol.shapes import (
    BY_TYPE,
    Many,
    Name,
    Shape,
    Tools,
    Turns,
    of_type,
    or_string,
)
from ntransformer.protocol.transcript import Transcript, function, unpack, without_noise


class _Tool(Shape):
    type: Literal["custom"]
    name: Name
    description: str = ""
    input_schema: Json | None = None
    input_examples: Many[Json] = []
    strict: bool = False
    defer_loading: bool = False

    def neutral(self) -> Json:
        examples = (f"Example: {json.dumps(e, ensure_ascii=False)}" for e in self.input_examples)
        description = "\n".join([self.description, *examples])
        return function(self.name, description, self.input_schema, self.strict)


_AnyTool = Annotated[_Tool, BY_TYPE, of_type("custom")]


class _Text(Shape):
    type: Literal["text"]
    text: str


_Texts = Annotated[Many[Annotated[_Text, BY_TYPE]], or_string("text")]


class _PlainSource(Shape):
    type: Literal["text"]
    data: str


class _BlockSource(Shape):
    type: Literal["content"]
    content: _Texts


class _Citations(Shape):
    enabled: Literal[False] = False


class _Document(Shape):
    type: Literal["document"]
    source: Annotated[_PlainSource | _BlockSource, BY_TYPE]
    title: str = ""
    context: str = ""
    citations: _Citations | None = None

    @property
    def text(self) -> str:
        source = self.source
        body = source.data if isinstance(source, _PlainSource) else _join(source.content)
        return "\n".join(filter(None, (self.title, self.context, body)))


class _SearchResult(Shape):
    type: Literal["search_result"]
    source: str
    title: str
    content: _Texts
    citations: _Citations | None = None

    @property
    def text(self) -> str:
        return "\n".join([self.title, self.source, _join(self.content)])


_Prose = _Text | _Document | _SearchResult


class _Reference(Shape):
    type: Literal["tool_reference"]
    name: str = ""
    tool_name: str = ""


class _Result(Shape):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Many[Annotated[_Prose | _Reference, BY_TYPE]], or_string("text")] = []
    is_error: bool = False


class _User(Shape):
    role: Literal["user"]
    content: Annotated[Many[Annotated[_Prose | _Result, BY_TYPE]], or_string("text")]


class _Thought(Shape):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class _Use(Shape):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json = {}


class _Assistant(Shape):
    role: Literal["assistant"]
    content: Annotated[Many[Annotated[_Text | _Thought | _Use, BY_TYPE]], or_string("text")]


class _Definition(Shape):
    type: Literal["tool_definition"]
    definition: _AnyTool


class _Addition(Shape):
    type: Literal["tool_addition"]
    tool: Annotated[_Reference | _Definition, BY_TYPE]


class _Removal(Shape):
    type: Literal["tool_removal"]
    tool: Annotated[_Reference, BY_TYPE]


class _Output(Shape):
    effort: str | None = None
    format: Format = Format()
    task_budget: None = None


class _System(Shape):
    role: Literal["system"]
    content: Annotated[
        Many[Annotated[_Text | _Addition | _Removal, BY_TYPE]], or_string("text")
    ] = []
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: _Output = _Output()


class _Choice(Shape):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Edits(Shape):
    edits: Many[Json] = []


class MessagesBody(ChatBody):
    UNSUPPORTED: ClassVar[unsupported.Table] = ChatBody.UNSUPPORTED | unsupported.IN_MESSAGES

    messages: Annotated[
        Turns[Annotated[_User | _Assistant | _System, Field(discriminator="role")]],
        Field(min_length=1),
    ]
    system: _Texts = []
    stop_sequences: Stops = []
    tools: Tools[_AnyTool] = []
    tool_choice: _Choice = _Choice()
    output_config: _Output = _Output()
    output_format: Format = Format()
    context_management: _Edits = _Edits()

    @property
    def stops(self) -> list[str]:
        return self.stop_sequences + self.stop

    def schemas(self) -> dict[str, Json | None]:
        return {
            "output_config": self.output_config.format.wanted("output_config"),
            "output_format": self.output_format.wanted("output_format"),
            **super().schemas(),
        }

    def conversation(self) -> ChatRequest:
        for edit in self.context_management.edits:
            if edit.get("keep") not in ("all", {"type": "all"}):
                raise FieldError(
                    "context_management",
                    f"context_management: {edit.get('type')!r:.40} is not supported. "
                    "Shorten the conversation in the client.",
                )
        chat, choice, effort = _Chat(self.tools), self.tool_choice, self.output_config.effort
        if self.system:
            chat.say("system", _join(self.system))
        users = [at for at, message in enumerate(self.messages) if isinstance(message, _User)]
        for at, message in enumerate(self.messages):
            if isinstance(message, _User):
                chat.user(message)
            elif isinstance(message, _Assistant):
                chat.assistant(message)
            else:
                effort = message.output_config.effort or effort
                answered = bool(users) and users[-1] > at
                chat.system(message, shown=message.clear_at == "never" or not answered)
        messages = without_noise(chat.messages())
        if messages and messages[-1] == {"role": "assistant", "content": ""}:
            messages.pop()
        single = choice.disable_parallel_tool_use
        if choice.type == "tool" and choice.name in chat.known:
            chat.offer(chat.known[choice.name].neutral())
        return ChatRequest(
            messages=messages,
            tools=list(chat.tools.values()),
            unlisted=frozenset(chat.unlisted),
            tool_choice=(
                Named(choice.name)
                if choice.type == "tool"
                else ("required" if choice.type == "any" else choice.type)
            ),
            parallel_calls=None if single is None else not single,
            effort=effort,
            prefill=bool(messages) and messages[-1]["role"] == "assistant",
        )


class _Chat(Transcript):
    def __init__(self, tools: Sequence[_Tool]) -> None:
        super().__init__()
        self.known = {tool.name: tool for tool in tools}
        for tool in tools:
            if not tool.defer_loading:
                self.offer(tool.neutral())

    def user(self, message: _User) -> None:
        """Results come first, since templates want them straight after their calls."""
        prose = [block for block in message.content if not isinstance(block, _Result)]
        for block in message.content:
            if isinstance(block, _Result):
                self.result(block.tool_use_id, self._outcome(block))
        if prose or not message.content:
            self.say("user", _join(prose))

    def assistant(self, message: _Assistant) -> None:
        for block in message.content:
            if isinstance(block, _Text):
                self.say("assistant", block.text)
            elif isinstance(block, _Thought):
                self.think(block.thinking or unpack(block.signature))
            else:
                self.call(block.id, block.name, block.input)

    def system(self, message: _System, *, shown: bool) -> None:
        texts = []
        for block in message.content:
            if isinstance(block, _Text):
                texts.append(block.text if shown else "")
            elif isinstance(block, _Removal):
                texts.append(f"The tool {block.tool.name} can no longer be called.")
            elif isinstance(block.tool, _Definition):
                texts.append(self.load([block.tool.definition.neutral()]))
            else:
                texts.append(self._reveal([block.tool]))
        if any(texts):
            self.say("system", "\n".join(filter(None, texts)))

    def _outcome(self, result: _Result) -> str:
        prose = _join(block for block in result.content if not isinstance(block, _Reference))
        loaded = self._reveal(block for block in result.content if isinstance(block, _Reference))
        text = "\n".join(filter(None, (prose, loaded)))
        unsaid = result.is_error and "error" not in text[:32].lower()
        return f"Error: {text}" if unsaid else text

    def _reveal(self, references: Iterable[_Reference]) -> str:
        names = (reference.name or reference.tool_name for reference in references)
        return self.load(self.known[name].neutral() for name in names if name in self.known)


def _join(blocks: Iterable[_Prose]) -> str:
    return "\n".join(block.text for block in blocks)
