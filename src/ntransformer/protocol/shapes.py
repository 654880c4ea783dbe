"""How the fields of a request are declared and checked. Null is the same as absent."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ntransformer.errors import FieldError

MOST_MESSAGES = 20_000
MOST_TOOLS = 2_000

_T = TypeVar("_T")

Many = Annotated[list[_T], Field(fail_fast=True)]
"""A list whose check ends at its first fault, since a million faults take long to word."""

Turns = Annotated[Many[_T], Field(max_length=MOST_MESSAGES)]
Tools = Annotated[Many[_T], Field(max_length=MOST_TOOLS)]
Name = Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]

BY_TYPE = Field(discriminator="type")


def of_type(default: str) -> BeforeValidator:
    """For objects that may leave out their type."""

    def typed(given: Any) -> Any:
        untyped = isinstance(given, dict) and given.get("type") is None
        return {**given, "type": default} if untyped else given

    return BeforeValidator(typed)


def or_string(kind: str) -> BeforeValidator:
    """For a list of parts, which may be given as the text of one."""
    return BeforeValidator(
        lambda given: [{"type": kind, "text": given}] if isinstance(given, str) else given
    )


def without_nulls(given: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if value is not None}


class Shape(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return without_nulls(given) if isinstance(given, dict) else given

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            faults = error.errors(include_url=False)
        # Of a union's faults, a wrong word is best answered by the one that lists the words.
        words = (f for f in faults if f["type"] == "literal_error" and type(f["input"]) is str)
        fault = next(words, faults[-1])
        where, facts = _place(fault["loc"], given, fault["type"] == "missing"), fault.get("ctx", {})
        match fault["type"]:
            case "union_tag_invalid":
                reason = (
                    f"{facts['tag']!r:.40} is not supported. The model takes only text, and only "
                    f"tools that the client runs. Use one of: {facts['expected_tags']}"
                )
            case "union_tag_not_found":
                reason = f"It has no {facts['discriminator']}"
            case "too_long":
                reason = f"There may be {facts['max_length']:,} at most. Send fewer"
            case "value_error":
                reason = str(facts["error"])
            case "missing":
                reason = fault["msg"]
            case _:
                reason = f"{fault['msg'].partition(' or instance of')[0]}, not {_brief(fault)}"
        raise FieldError(str(fault["loc"][0]), f"{where:.120}: {reason}.")


def _place(steps: tuple[int | str, ...], value: Any, missing: bool) -> str:
    """Leaves out the steps that name a union's member, which are no part of the request."""
    kept = []
    for number, step in enumerate(steps, 1):
        inside = range(len(value)) if isinstance(value, list) else value
        if isinstance(inside, dict | range) and step in inside:
            kept.append(str(step))
            value = value[step]
        elif missing and number == len(steps):
            kept.append(str(step))
    return ".".join(kept)


def _brief(fault: Mapping[str, Any]) -> str:
    given = fault["input"]
    if isinstance(given, dict | list):
        return "an object" if isinstance(given, dict) else "a list"
    return f"{given!r:.60}"
