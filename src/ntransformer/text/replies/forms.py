"""How each family of models marks its reasoning and its calls. A family is a row of FORMS.

One description serves to read a call, to write one, and to make the grammar that forces one. It
gives the markup as the family's template writes it. In reading, white space within markup is free.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from ntransformer.text.replies.literals import JSON, PYTHON, Notation

Tools = Mapping[str, Mapping[str, Any]]
"""The JSON Schema of each function's arguments, by its name."""

NAME, ID = "\0name\0", "\0id\0"
NUMBER = "\0number\0"
"""Counts calls. It is no id, since some templates start again in every turn."""


class Objects(NamedTuple):
    """The name and the arguments are members of a JSON object, or of several."""

    key: str = "arguments"
    with_id: bool = False

    def around(self) -> tuple[str, str]:
        """What stands before the arguments, and after them."""
        return f'{{"name": "{NAME}", "{self.key}": ', f', "id": "{ID}"}}' if self.with_id else "}"


class Tags(NamedTuple):
    """Each argument stands in tags. Strings are bare there, and all else is JSON."""

    before_key: str
    after_key: str
    after_value: str
    gap: str = ""


class Shape(NamedTuple):
    """One way to write a call. Except with `Objects`, the head holds NAME, maybe ID or NUMBER."""

    head: str
    body: Objects | Tags | Notation
    tail: str = ""
    doubtful: bool = False
    """No mark tells it from an answer, so it must name a tool that was offered."""
    leading: bool = False
    """It counts only as the first thing said."""


class Thought(NamedTuple):
    opener: str = "<think>"
    closer: str = "</think>"
    pad: str = "\n"
    """Inside either mark."""


THINK = Thought()


class Channels(NamedTuple):
    """A reply is a series of messages, each under a header: see `harmony`."""

    starts: tuple[str, ...]
    ends: tuple[str, ...]
    thinking: str
    """A pattern that is found in the header of a thought."""
    aside: str
    """The header of text that comes before calls."""
    calling: str
    """How the header of a call begins. It may hold NAME."""
    within: tuple[Shape, ...] = ()
    """The markup of calls inside a message, where that is more than the arguments."""
    bodies: tuple[str, ...] = ("<|message|>",)
    """What ends a header."""
    invoking: str = ""
    """A pattern that is found in every header that such markup may follow."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Form:
    sign: str
    """A pattern that is found in the family's chat template."""
    shapes: tuple[Shape, ...]
    """The first is the template's own. Models also write the others."""
    section: tuple[str, str] = ("", "")
    """Around all the calls of a reply."""
    between: str | None = "\n"
    """None if a reply makes one call at most."""
    listed: str | None = None
    """If the calls are written as a JSON list, the head of that."""
    thought: Thought = THINK
    channels: Channels | None = None
    before_thought: str = ""
    after_thought: str = ""
    before_answer: str = ""
    after_answer: str = ""
    """What the model may close an answer with, before it ends its turn."""
    after_text: str = ""
    """Sets a call apart from the text before it, where the call has no mark of its own."""
    primed: str = ""
    """The start of the first header, which the prompt ends with."""

    def around(self) -> tuple[str, str, str, str]:
        """What is written before all calls, before and after one's arguments, and after all."""
        head, body, tail, *_ = self.shapes[0]
        before, after = body.around() if isinstance(body, Objects) else ("", "")
        if self.listed is not None:
            return f"{self.listed}[", before, after, f"]{tail}"
        return self.section[0], head + before, after + tail, self.section[1]

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        """Calls, each a name and its arguments, for a template that cannot render them."""
        first, before, after, last = self.around()
        written = (
            (
                before.replace(NAME, name).replace(NUMBER, str(i))
                + self._arguments(arguments)
                + after
            ).replace(ID, f"{i:09}")
            for i, (name, arguments) in enumerate(calls)
        )
        return first + ("\n" if self.between is None else self.between).join(written) + last

    def _arguments(self, arguments: Mapping[str, Any]) -> str:
        if not isinstance(tags := self.shapes[0].body, Tags):
            return json.dumps(arguments, ensure_ascii=False)
        return "".join(
            f"{tags.before_key}{key}{tags.after_key}"
            f"{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
            f"{tags.after_value}{tags.gap}"
            for key, value in arguments.items()
        )


@lru_cache(256)
def words(markup: str) -> tuple[str, ...]:
    """The parts between which white space may stand."""
    return tuple(re.findall(r"\0\w+\0|<[^<>\0]*>|\[[A-Z_]+\]|<?[^\s<\0]+", markup))


IN_TAGS = Shape("<tool_call>\n", Objects(), "\n</tool_call>")
"""Every family's reader knows it, since we ask for it where a template knows no tools."""

HERMES = Form(sign="<tool_call>", shapes=(IN_TAGS,))

_PARAMETERS = Tags("<parameter=", ">\n", "\n</parameter>", "\n")
_FUNCTION, _FUNCTION_END = f"<function={NAME}>\n", "</function>\n</tool_call>"
_MISTRAL_SHAPES = (
    Shape(f"[TOOL_CALLS]{NAME}[CALL_ID]{ID}[ARGS]", JSON),
    Shape(f"[TOOL_CALLS]{NAME}[ARGS]", JSON),
    Shape("[TOOL_CALLS]", Objects(with_id=True)),
    Shape(f"[TOOL_CALLS]{NAME}", JSON),
    IN_TAGS,
)
_DEEPSEEK_SHAPES = (
    Shape(
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json\n",
        JSON,
        "\n```<｜tool▁call▁end｜>",
    ),
    Shape(f"<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>", JSON, "<｜tool▁call▁end｜>"),
    Shape(f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}", JSON, "<｜tool▁call▁end｜>"),
    Shape(
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```\n",
        JSON,
        "\n```<｜tool▁call▁end｜>",
    ),
    IN_TAGS,
)
_LLAMA_SHAPES = (
    Shape("", Objects("parameters"), doubtful=True, leading=True),
    Shape("<|python_tag|>", Objects("parameters")),
    Shape(f"<|python_tag|>{NAME}", PYTHON, doubtful=True),
    Shape(f"<|python_tag|>[{NAME}", PYTHON, "]", doubtful=True),
    Shape(f"[{NAME}", PYTHON, "]", doubtful=True, leading=True),
    Shape(f"<function={NAME}>", JSON, "</function>", doubtful=True),
    IN_TAGS,
)


def _preferring(shapes: tuple[Shape, ...], index: int) -> tuple[Shape, ...]:
    return (shapes[index], *shapes[:index], *shapes[index + 1 :])


def _glm(sign: str, gap: str) -> Form:
    tags = Tags("<arg_key>", f"</arg_key>{gap}<arg_value>", "</arg_value>", gap)
    shapes = (Shape(f"<tool_call>{NAME}{gap}", tags, "</tool_call>"), IN_TAGS)
    return Form(sign=sign, shapes=shapes, between=gap, thought=Thought(pad=""), before_thought=gap)


_MISTRAL = Form(
    sign=r"\[CALL_ID\]",
    shapes=_MISTRAL_SHAPES,
    between="",
    thought=Thought("[THINK]", "[/THINK]", ""),
)
_DEEPSEEK = Form(
    sign=r"(?s)<｜tool▁sep｜>.*```json",
    shapes=_DEEPSEEK_SHAPES,
    section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
)
_INVOKE = Shape(
    f'<atem:invoke name="{NAME}">\n',
    Tags('<atem:parameter name="', '">', "</atem:parameter>", "\n"),
    "</atem:invoke>\n</atem:function_calls>",
)
_ATEM = _INVOKE._replace(head=f"<atem:function_calls>\n{_INVOKE.head}")
_MODEL, _END = "<|message_model|>", "<|end_message|>"
_THINKING, _TEXT, _TOOL = (
    f"<|content_{kind}|>" for kind in ("thinking", "text", "invoke_tool_json")
)

FORMS = (
    Form(  # Inkling
        sign=re.escape(_TOOL),
        shapes=tuple(
            Shape(f'{_MODEL}{author}{_TOOL}{{"name":"{NAME}","args":', JSON, f"}}{_END}")
            for author in (NAME, "")
        ),
        between="",
        thought=Thought(_MODEL + _THINKING, _END, ""),
        channels=Channels(
            starts=(_MODEL, _THINKING, _TEXT, _TOOL),
            ends=(_END,),
            thinking=re.escape(_THINKING),
            aside=_MODEL + _TEXT,
            calling=f"{_MODEL}{NAME}{_TOOL}",
            within=(Shape("", Objects("args")),),
            bodies=(_THINKING, _TEXT, _TOOL),
            invoking=re.escape(_TOOL),
        ),
        before_answer=_MODEL + _TEXT,
        after_answer=_END,
    ),
    Form(  # Muse Glimmer
        sign="<atem:invoke",
        shapes=(_ATEM._replace(head=f" to={NAME}<|message|>{_ATEM.head}"),),
        between="<|eom|><|start|>assistant",
        thought=Thought(" to=self<|message|>", "<|eom|>", ""),
        channels=Channels(
            starts=("<|start|>",),
            ends=("<|eom|>", "<|eot|>"),
            thinking=r"to=self<\|message\|>",
            aside=" to=user<|message|>",
            calling=f" to={NAME}<|message|>",
            within=(_ATEM, _INVOKE),
        ),
        after_thought="<|start|>assistant",
        before_answer=" to=user<|message|>",
    ),
    Form(  # Qwen3-Coder, Qwen3.5
        sign="<parameter=",
        shapes=(
            Shape(f"<tool_call>\n{_FUNCTION}", _PARAMETERS, _FUNCTION_END),
            Shape(_FUNCTION, _PARAMETERS, _FUNCTION_END, doubtful=True),
            IN_TAGS,
        ),
    ),
    _glm("</arg_key><arg_value>", ""),  # 4.7
    _glm("<arg_key>", "\n"),  # 4.5, 4.6
    HERMES,
    Form(sign="<function=", shapes=_preferring(_LLAMA_SHAPES, 5), between=""),  # Functionary 3.1
    Form(  # Functionary 3.2
        sign=">>>all",
        shapes=(Shape(f">>>{NAME}\n", JSON, doubtful=True), IN_TAGS),
        between="",
        before_answer="all\n",
        primed=">>>",
    ),
    Form(  # Llama 3
        sign=r"<\|start_header_id\|>",
        shapes=_LLAMA_SHAPES,
        between=None,
        after_text="<|python_tag|>",
    ),
    _MISTRAL,  # Small 3.2
    replace(_MISTRAL, sign=r"\[ARGS\]", shapes=_preferring(_MISTRAL_SHAPES, 1)),  # Ministral 3
    replace(  # Nemo
        _MISTRAL,
        sign=r"\[TOOL_CALLS\]",
        shapes=_preferring(_MISTRAL_SHAPES, 2),
        listed="[TOOL_CALLS]",
        between=", ",
    ),
    Form(  # Granite 3
        sign=r"<\|tool_call\|>",
        shapes=(Shape("<|tool_call|>", Objects()), IN_TAGS),
        listed="<|tool_call|>",
        between=", ",
    ),
    Form(  # Kimi K2
        sign=r"<\|tool_call_argument_begin\|>",
        shapes=(
            Shape(
                f"<|tool_call_begin|>functions.{NAME}:{NUMBER}<|tool_call_argument_begin|>",
                JSON,
                "<|tool_call_end|>",
            ),
            IN_TAGS,
        ),
        section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        between="",
        thought=Thought(pad=""),
    ),
    _DEEPSEEK,  # R1
    replace(  # V3.1
        _DEEPSEEK,
        sign="<｜tool▁sep｜>",
        shapes=_preferring(_DEEPSEEK_SHAPES, 1),
        between="",
        thought=Thought(pad=""),
    ),
    Form(  # Gemma 4
        sign=r"<\|tool_call>",
        shapes=(
            Shape(f"<|tool_call>call:{NAME}", Notation(raw_quote='<|"|>'), "<tool_call|>"),
            IN_TAGS,
        ),
        between="",
        thought=Thought("<|channel>thought", "<channel|>"),
    ),
    Form(  # gpt-oss: as the model writes a call, and as its template does
        sign=r"<\|channel\|>",
        shapes=(
            Shape(f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>", JSON),
            Shape(f" to=functions.{NAME}<|channel|>commentary json<|message|>", JSON),
            Shape(f" to=functions.{NAME}<|channel|>commentary <|constrain|> json<|message|>", JSON),
        ),
        between=None,
        thought=Thought("<|channel|>analysis<|message|>", "<|end|>", ""),
        channels=Channels(
            starts=("<|start|>", "<|channel|>"),
            ends=("<|end|>", "<|call|>", "<|return|>"),
            thinking=r"<\|channel\|>\s*analysis",
            aside="<|channel|>commentary<|message|>",
            calling="<|channel|>commentary",
        ),
        after_thought="<|start|>assistant",
        before_answer="<|channel|>final<|message|>",
    ),
)


@lru_cache(16)
def form_of(template: str) -> Form:
    return next((form for form in FORMS if re.search(form.sign, template)), HERMES)
