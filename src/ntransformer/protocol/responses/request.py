"""The fields of a request, and the chat that its items make."""

from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ntransformer.engine.chat import ChatRequest, Named
from ntransformer.errors import FieldError
from ntransformer.protocol import unsupported
from ntransformer.protocol.bodies import Json
from ntransformer.protocol.fields import Best, ChatBody, Count, Format
from ntransformer.protocol.responses.tools import SEARCH, AnyTool, Offer, flat_name, offers
from ntransformer.protocol.shapes import (
    BY_TYPE,
    MOST_TOOLS,
    Many,
    Shape,
    Tools,
    Turns,
    of_type,
    or_string,
)
from ntransformer.protocol.transcript import Transcript, unpack, with_verbosity, without_noise


class _Text(Shape):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class _Refusal(Shape):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


_Texts = Annotated[Many[Annotated[_Text | _Refusal, BY_TYPE]], or_string("text")]


class _Message(Shape):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Texts


class _Thought(Shape):
    type: Literal["reasoning"]
    content: _Texts = []
    summary: _Texts = []
    encrypted_content: str = ""


class _Call(Shape):
    type: Literal["function_call", "custom_tool_call", "tool_search_call"]
    call_id: str
    name: str = SEARCH
    namespace: str = ""
    arguments: str | Json = ""
    input: str = ""


class _Output(Shape):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Texts


class _MoreTools(Shape):
    type: Literal["additional_tools", "tool_search_output"]
    tools: Tools[AnyTool]
    call_id: str = ""


class _Stored(Shape):
    type: Literal["item_reference"]


_Item = Annotated[
    _Message | _Thought | _Call | _Output | _MoreTools | _Stored, BY_TYPE, of_type("message")
]


class _One(Shape):
    type: Literal["function", "custom"]
    name: str
    namespace: str = ""


class _Subset(Shape):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Tools[Annotated[_One, BY_TYPE]]


class _TextOptions(Shape):
    format: Format = Format()
    verbosity: Literal["low", "medium", "high"] = "medium"


class _CacheOptions(Shape):
    prewarm: bool = False


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesBody(ChatBody):
    UNSUPPORTED: ClassVar[unsupported.Table] = ChatBody.UNSUPPORTED | unsupported.IN_RESPONSES

    input: Annotated[Turns[_Item], Field(min_length=1), BeforeValidator(_as_items)]
    instructions: str = ""
    max_output_tokens: Count | None = None
    tools: Tools[AnyTool] = []
    tool_choice: Literal["auto", "none", "required"] | Annotated[_One | _Subset, BY_TYPE] = "auto"
    parallel_tool_calls: bool | None = None
    text: _TextOptions = _TextOptions()
    include: Many[str] = []
    top_logprobs: Best | None = None
    prompt_cache_options: _CacheOptions = _CacheOptions()

    @property
    def limit(self) -> int | None:
        if self.prompt_cache_options.prewarm:
            return 0
        return super().limit if self.max_output_tokens is None else self.max_output_tokens

    @property
    def best_logprobs(self) -> int | None:
        wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        return (self.top_logprobs or 0) if wanted else None

    @cached_property
    def offers(self) -> dict[str, Offer]:
        """Every tool of the request, by the name that the model knows."""
        later = (item.tools for item in self.input if isinstance(item, _MoreTools))
        found = {each.flat_name: each for tools in (self.tools, *later) for each in offers(tools)}
        if len(found) > MOST_TOOLS:
            raise FieldError("tools", f"tools: There may be {MOST_TOOLS:,} at most. Send fewer.")
        return found

    def schemas(self) -> dict[str, Json | None]:
        return {"text": self.text.format.wanted("text"), **super().schemas()}

    def conversation(self) -> ChatRequest:
        chat, choice = self._transcript(), self.tool_choice
        tools = chat.tools
        if isinstance(choice, _Subset):
            names = {flat_name(each.namespace, each.name) for each in choice.tools}
            tools, choice = {name: tools[name] for name in tools if name in names}, choice.mode
        return ChatRequest(
            messages=with_verbosity(without_noise(chat.messages()), self.text.verbosity),
            tools=list(tools.values()),
            unlisted=frozenset(chat.unlisted),
            tool_choice=(
                Named(flat_name(choice.namespace, choice.name))
                if isinstance(choice, _One)
                else choice
            ),
            parallel_calls=self.parallel_tool_calls,
        )

    def _transcript(self) -> Transcript:
        chat = Transcript()
        searchable = SEARCH in self.offers

        def offer(tools: list[AnyTool]) -> None:
            for each in offers(tools):
                if not (each.deferred and searchable):
                    chat.offer(each.neutral)

        offer(self.tools)
        if self.instructions:
            chat.say("system", self.instructions)
        asked = [at for at, item in enumerate(self.input) if getattr(item, "role", "") == "user"]
        thoughts_from = asked[-1] if asked and self.reasoning.context == "current_turn" else 0
        for at, item in enumerate(self.input):
            match item:
                case _Message():
                    chat.say(item.role, _join(item.content))
                case _Thought() if at >= thoughts_from:
                    whole = _join(item.content) or unpack(item.encrypted_content)
                    chat.think(whole or _join(item.summary))
                case _Call():
                    free = item.type == "custom_tool_call"
                    arguments = {"input": item.input} if free else item.arguments
                    chat.call(item.call_id, flat_name(item.namespace, item.name), arguments)
                case _Output():
                    chat.result(item.call_id, _join(item.output))
                case _MoreTools(type="tool_search_output"):
                    told = chat.load(each.neutral for each in offers(item.tools))
                    chat.result(item.call_id, told or "No tools were found.")
                case _MoreTools() if not asked or at < asked[0]:
                    offer(item.tools)
                case _MoreTools() if told := chat.load(e.neutral for e in offers(item.tools)):
                    chat.say("developer", told)
                case _Stored():
                    raise FieldError(
                        "input",
                        f"input.{at}: item_reference is not supported, since the server keeps no "
                        "items. Send the item itself, as clients do when store is false.",
                    )
        return chat


def _join(parts: Iterable[_Text | _Refusal]) -> str:
    return "\n".join(part.text for part in parts)
