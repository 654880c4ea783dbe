"""The fields that mean the same in every dialect: OpenAI's, and llama.cpp's beside them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field

from ntransformer.engine.chat import ChatRequest
from ntransformer.errors import FieldError, InputError
from ntransformer.protocol import unsupported
from ntransformer.protocol.bodies import MOST_CONTAINERS, Json
from ntransformer.protocol.shapes import Many, Shape, without_nulls

MOST_CHOICES = 128
"""In one request: `n` times the number of prompts."""

MOST_LOGPROBS = 20
MOST_STOPS, LONGEST_STOP = 64, 256

_ENDLESS = 2**31
_MOST_BIASED_LETTERS = 1_500_000
_BANNED = -1e30
"""Finite, so that a grammar which allows only a banned token can still go on."""

Count = Annotated[int, Field(ge=0, le=_ENDLESS)]
Best = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
Stops = Annotated[
    Many[Annotated[str, Field(max_length=LONGEST_STOP)]], Field(max_length=MOST_STOPS)
]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Budget = Annotated[int, Field(ge=-1, le=_ENDLESS)]


def _biases(given: object) -> list[tuple[int | str, float]]:
    """A map or pairs. A key is a token's id, or text that stands for each of its tokens."""
    pairs = given.items() if isinstance(given, dict) else given
    if not isinstance(given, dict | list) or len(given) > MOST_CONTAINERS:
        raise ValueError(f"Give a map of token ids to biases, of {MOST_CONTAINERS:,} at most")
    biases, letters = [], 0
    for pair in pairs:  # type: ignore[attr-defined]
        match pair:
            case (int(token) | str(token), False):
                bias = _BANNED
            case (int(token) | str(token), int(bias) | float(bias)) if abs(bias) <= 100:
                pass
            case (int(token) | str(token), str(text)) if abs(bias := float(text)) <= 100:
                pass
            case _:
                raise ValueError(
                    f"{pair!r:.60} is not a token and a bias from -100 to 100, or false to ban it"
                )
        letters += len(token) if isinstance(token, str) else 0
        if letters > _MOST_BIASED_LETTERS:
            raise ValueError(f"Its keys may have {_MOST_BIASED_LETTERS:,} characters. Give pairs")
        is_id = isinstance(token, str) and token.removeprefix("-").isdecimal()
        biases.append((int(token) if is_id else token, float(bias)))
    return biases


class _Named(Shape):
    content: Json = Field(default={}, alias="schema")


class Format(Shape):
    """What the answer must be. The dialects differ only in where they put the schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Named | None = None
    content: Json | None = Field(default=None, alias="schema")

    def wanted(self, field: str) -> Json | None:
        if self.type == "text":
            return None
        given = self.json_schema.content if self.json_schema else self.content
        if given is None and self.type == "json_schema":
            raise FieldError(field, f"{field} has no schema. Give one, or use json_object.")
        return {"type": "object"} if given is None else given


class Body(Shape):
    """Whatever is None is left to the flags, the model's file and the defaults, in that order."""

    ALIASES: ClassVar[Mapping[str, str]] = {
        "n_predict": "max_tokens",
        "n_cmpl": "n",
        "repetition_penalty": "repeat_penalty",
        "guided_json": "json_schema",
    }
    UNSUPPORTED: ClassVar[unsupported.Table] = unsupported.EVERYWHERE

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    seed: int | None = None
    stop: Stops = []
    ignore_eos: bool = False
    save_prompt: bool = False
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: Annotated[list[tuple[int | str, float]], BeforeValidator(_biases)] = []
    response_format: Format = Format()
    json_schema: Json | None = None
    grammar: str = ""

    @classmethod
    def read(cls, given: object, defaults: Mapping[str, Any]) -> Self:
        if not isinstance(given, dict):
            raise InputError("The request must be a JSON object.")
        fields = without_nulls(given)
        unsupported.refuse(fields, cls.UNSUPPORTED)
        for alias, name in cls.ALIASES.items():
            if alias in fields:
                fields.setdefault(name, fields[alias])
        if isinstance(fields.get("stop"), str):
            fields["stop"] = [fields["stop"]]
        # How llama.cpp's and vLLM's clients say "none".
        meanings = {"max_tokens": _ENDLESS, "max_completion_tokens": _ENDLESS, "seed": None}
        for key, meaning in (meanings | {"top_k": 0}).items():
            if fields.get(key) == -1:
                fields[key] = meaning
        return cls.checked({**defaults, **fields})

    @property
    def limit(self) -> int | None:
        """On the answer's tokens."""
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens

    @property
    def stops(self) -> list[str]:
        return self.stop

    def schemas(self) -> dict[str, Json | None]:
        """Each field in which a schema may be given, and what it holds."""
        wanted = self.response_format.wanted("response_format")
        # llama.cpp's clients send json_object beside json_schema.
        if self.json_schema is not None and wanted == {"type": "object"}:
            wanted = None
        return {"response_format": wanted, "json_schema": self.json_schema}

    def answer_schema(self) -> Json | None:
        given = {field: each for field, each in self.schemas().items() if each is not None}
        first = next(iter(given.values()), None)
        others = [field for field, each in given.items() if each != first]
        if given and (others := others + ["grammar"] * bool(self.grammar)):
            raise FieldError(
                others[0], f"{next(iter(given))} and {others[0]} both bind the answer. Give one."
            )
        return first


class Thinking(Shape):
    """As Messages has it. Clients of other hosts send it to Chat Completions too."""

    type: Literal["enabled", "adaptive", "disabled"] = "adaptive"
    budget_tokens: Count | None = None
    display: str = "summarized"


class Reasoning(Shape):
    """As Responses has it, with the two fields that routers add in Chat Completions."""

    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"
    enabled: bool | None = None
    max_tokens: Count | None = None


class ChatBody(Body):
    """Of a request that is a conversation. A dialect says how its own fields make one."""

    ALIASES: ClassVar[Mapping[str, str]] = {
        **Body.ALIASES,
        "thinking_budget_tokens": "reasoning_budget_tokens",
        "thinking_token_budget": "reasoning_budget_tokens",
    }
    UNSUPPORTED: ClassVar[unsupported.Table] = unsupported.EVERYWHERE | unsupported.IN_CHATS

    thinking: Thinking | None = None
    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = None
    reasoning_budget_tokens: _Budget = -1
    enable_thinking: bool | None = None
    chat_template_kwargs: Json = {}
    continue_final_message: bool | Literal["content", "reasoning_content"] = False
    add_generation_prompt: bool | None = None

    @property
    def best_logprobs(self) -> int | None:
        """How many alternatives to score beside each token, if tokens are to be scored."""
        return None

    def conversation(self) -> ChatRequest:
        raise NotImplementedError

    def request(self) -> ChatRequest:
        """The dialect's own conversation, with what the shared fields add."""
        own, thinking, reasoning = self.conversation(), self.thinking, self.reasoning
        if self.continue_final_message and self.add_generation_prompt:
            raise FieldError(
                "add_generation_prompt",
                "continue_final_message goes on with the last turn, and add_generation_prompt "
                "begins a new one. Give one of them.",
            )
        switch = thinking and thinking.type != "disabled"
        budget = self.reasoning_budget_tokens if self.reasoning_budget_tokens >= 0 else None
        prefill = own.prefill or bool(self.continue_final_message)
        return replace(
            own,
            thinking=_first(switch, reasoning.enabled, self.enable_thinking),
            effort=_first(own.effort, reasoning.effort, self.reasoning_effort),
            thinking_budget=_first(
                thinking and thinking.budget_tokens, reasoning.max_tokens, budget
            ),
            prefill=prefill,
            add_generation_prompt=prefill or self.add_generation_prompt is not False,
            schema=self.answer_schema(),
            grammar=self.grammar or None,
            variables=self.chat_template_kwargs,
        )


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
