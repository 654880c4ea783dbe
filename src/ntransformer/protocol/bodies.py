"""The fields of a request, checked. Unknown fields are ignored, and null is the same as absent."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ntransformer.errors import FieldError, InputError

MOST_CHOICES = 128
"""In one request: `n` times the number of prompts."""

MOST_LOGPROBS = 20
MOST_STOPS, LONGEST_STOP = 64, 256

_ENDLESS = 2**31
_Count = Annotated[int, Field(ge=0, le=_ENDLESS)]
_Best = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(max_length=LONGEST_STOP)]


class _Shape(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            return {key: value for key, value in given.items() if value is not None}
        return given


class StreamOptions(_Shape):
    include_usage: bool = False


class Schema(_Shape):
    content: dict[str, Any] = Field(default={}, alias="schema")


class ResponseFormat(_Shape):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None
    content: dict[str, Any] | None = Field(default=None, alias="schema")
    """Where llama.cpp's clients put it."""

    def wanted(self) -> dict[str, Any] | None:
        """The schema to keep to, if any."""
        if self.type == "text":
            return None
        given = self.json_schema.content if self.json_schema else self.content
        if given is None and self.type == "json_schema":
            raise FieldError(
                "response_format", "response_format has no schema. Give json_schema.schema."
            )
        return {"type": "object"} if given is None else given


class Function(_Shape):
    name: Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}


class Tool(_Shape):
    type: Literal["function"] = "function"
    function: Function


class Body(_Shape):
    max_tokens: _Count | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    seed: int | None = None
    stop: Annotated[list[_Stop], Field(max_length=MOST_STOPS)] = []
    ignore_eos: bool = False
    save_prompt: bool = False
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat = ResponseFormat()

    @classmethod
    def read(cls, given: object, defaults: Mapping[str, Any]) -> Self:
        if not isinstance(given, dict):
            raise InputError("The request must be a JSON object.")
        fields = {key: value for key, value in given.items() if value is not None}
        if "max_completion_tokens" in fields:
            fields["max_tokens"] = fields["max_completion_tokens"]
        if "repetition_penalty" in fields:
            fields.setdefault("repeat_penalty", fields["repetition_penalty"])
        if isinstance(fields.get("stop"), str):
            fields["stop"] = [fields["stop"]]
        # How llama.cpp's and vLLM's clients say "none".
        for key, meaning in ("max_tokens", _ENDLESS), ("seed", None), ("top_k", 0):
            if fields.get(key) == -1:
                fields[key] = meaning
        try:
            return cls.model_validate({**defaults, **fields})
        except ValidationError as error:
            faults = error.errors()
            # Of a union's faults, a wrong word is best answered by the one that lists the words.
            words = (f for f in faults if f["type"] == "literal_error" and type(f["input"]) is str)
            fault = next(words, faults[-1])
            where = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))
            reason = fault["msg"].partition(" or instance of")[0]
            found = "" if fault["type"] == "missing" else f", not {fault['input']!r:.60}"
            raise FieldError(str(fault["loc"][0]), f"{where:.80}: {reason}{found}.") from None


class TextBody(Body):
    prompt: Any
    echo: bool = False
    logprobs: _Best | None = None
    best_of: int | None = None
    suffix: str = ""


class ChatBody(Body):
    messages: Any
    logprobs: bool = False
    top_logprobs: _Best = 0
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


def parse_json(text: str | bytes) -> object:
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError("The JSON is nested too deeply. Flatten it.") from None
    except ValueError as error:
        raise InputError(f"The request is not valid JSON: {error}.") from None


def dump_json(value: object) -> bytes:
    """On one line, for any reader. Half a surrogate pair comes out as its JSON escape."""
    text = json.dumps(value, ensure_ascii=False)
    for newline in "\x85\u2028\u2029":
        text = text.replace(newline, f"\\u{ord(newline):04x}")
    return text.encode(errors="backslashreplace")
