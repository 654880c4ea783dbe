"""What a chat template takes, learnt by rendering small chats and looking for their words.

A template's source says little: it may name a field and drop it, or lose a turn with no error.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from ntransformer.errors import InputError
from ntransformer.text.jinja import Jinja, OverLimitError
from ntransformer.text.messages import REASONING, REASONING_KEYS, Message, Tool, as_json

_SCHEMA = {
    "type": "object",
    "properties": {"Zkey": {"type": "string", "description": "A word"}},
    "required": ["Zkey"],
}
_TOOL = {
    "type": "function",
    "function": {"name": "Ztool", "description": "Looks it up", "parameters": _SCHEMA},
}
_ROLES = {"S": "system", "D": "developer", "U": "user", "A": "assistant", "T": "tool"}
_THOUGHT = "Zthought"
_RECIPIENT = " to="


class CallStyle(NamedTuple):
    no_content: str | None
    arguments_as_text: bool


class Traits:
    """Of one template, with tools or without. Each is learnt when it is first asked for.

    A chat is sketched in letters: System, Developer, User, Assistant, Call, a Pair of calls,
    Tool result, a call that Explains itself in text, and a Blank reply.
    """

    def __init__(self, template: Jinja, *, tools: bool) -> None:
        self._template = template
        self._tools = [_TOOL] if tools else None
        self._known: dict[str, bool] = {}
        # One that prints any role would pass a trial, with a role that its model never saw.
        self.knows_developer = re.search(r"""['"]developer['"]""", template.source) is not None

    def takes(self, *sketches: str) -> bool:
        """Whether each of these chats renders, with all of its text and in order."""
        for sketch in sketches:
            if sketch not in self._known:
                self._known[sketch] = self._shows(self._chat(sketch))
        return all(self._known[sketch] for sketch in sketches)

    def takes_tool(self, tool: Tool) -> bool:
        return bool(self._text(self._chat("U"), tools=[tool]))

    def prompt(self, **variables: Any) -> str:
        """For one user turn. Empty if the template refuses the variables."""
        return self._text(self._chat("U"), **variables)

    @cached_property
    def shows_tools(self) -> bool:
        return "Ztool" in self.prompt(tools=[_TOOL])

    @cached_property
    def repeats_tools(self) -> bool:
        """Mistral's put them before each user turn that equals the last."""
        chat = self._chat("UA")
        return self._text([*chat, chat[0]]).count("Ztool") > self.prompt().count("Ztool")

    @cached_property
    def call_style(self) -> CallStyle | None:
        """None if the template shows no calls."""
        for style in (CallStyle(blank, text) for blank in ("", None) for text in (False, True)):
            text = self._text(_sketched("UCT", style))
            # Python's own spelling of a dictionary is not what a model writes.
            if "Zvalue" in text and "'Zkey'" not in text:
                return style
        return None

    @cached_property
    def call_lead(self) -> str | None:
        """What a turn of calls has before the first name, if that is the same in every turn."""
        answer = self._text(self._chat("UA"), closed=True).partition("Zword1")[0]
        call = self._text(self._chat("UC"), closed=True).partition("Zname1")[0]
        lead = call[len(commonprefix([answer, call])) :]  # noqa: RUF071 - no paths
        # An answer may have a recipient too, where a call has its name.
        lead = lead or _RECIPIENT * call.endswith(_RECIPIENT)
        return lead if lead and f"{lead}Zname3" in self._text(self._chat("UCTCT")) else None

    @cached_property
    def shows_calls(self) -> bool:
        """DeepSeek R1's shows a chat's first call, and garbles the later ones."""
        sound = self.shows_tools or self.takes("UETAU") or self.call_lead is not None
        return self.call_style is not None and sound

    @cached_property
    def needs_short_ids(self) -> bool:
        chat = self._chat("UCT")
        chat[1]["tool_calls"][0]["id"] = chat[2]["tool_call_id"] = "call_1"
        return self.takes("UCT") and not self._text(chat)

    @cached_property
    def labels_results(self) -> bool:
        """If not, a model can tell whose result it reads only by its place."""
        chat = self._chat("UPTT")
        swapped = [chat[3] | {"content": "Zword2"}, chat[2] | {"content": "Zword3"}]
        return self._text(chat) != self._text([*chat[:2], *swapped])

    @cached_property
    def keeps_system(self) -> bool:
        """Mistral Nemo's has it only while the last turn is the user's."""
        return "Zword0" in self._text(self._chat("SUA"), closed=True)

    @cached_property
    def reasoning_keys(self) -> tuple[str, ...]:
        """Those that the template reads."""
        chats = [self._chat("UA"), *([self._chat("UCT")] if self.shows_calls else [])]
        return tuple(
            key
            for key in REASONING_KEYS
            if any(
                _THOUGHT in self._text([user, reply | {key: _THOUGHT}, *rest], closed=True)
                for user, reply, *rest in chats
            )
        )

    def keeps_inline(self, thought: str) -> bool:
        """Whether a thought that is written in an earlier reply's content stays there."""
        user, reply, last = self._chat("UAU")
        return thought in self._text([user, reply | {"content": f"{thought}Yes"}, last])

    @cached_property
    def needs_blank_thought(self) -> bool:
        """Qwen3's ends a prompt with an empty thought, but repeats it only given white space."""
        prompt = self.prompt(enable_thinking=False)
        user, call, result = self._chat("UCT")
        without, given = (
            self._text([user, reply, result], enable_thinking=False)
            for reply in (call, call | {REASONING: "\n"})
        )
        return given.startswith(prompt) and not without.startswith(prompt)

    def _chat(self, sketch: str) -> list[Message]:
        has_calls = not set(sketch).isdisjoint("CPE")
        return _sketched(sketch, (has_calls and self.call_style) or CallStyle("", False))

    def _shows(self, chat: list[Message]) -> bool:
        text, place = self._text(chat), 0
        for message in chat:
            calls = message.get("tool_calls", ())
            for word in message["content"], *(f"Zvalue{call['id']}" for call in calls):
                if (place := text.find(word or "", place)) < 0:
                    return False
        return True

    def _text(self, chat: Sequence[Mapping[str, Any]], *, closed: bool = False, **more: Any) -> str:
        variables = {"messages": chat, "tools": self._tools, "add_generation_prompt": not closed}
        try:
            return self._template.render(variables | more)
        except OverLimitError:
            raise
        except InputError:
            return ""


def _sketched(sketch: str, style: CallStyle) -> list[Message]:
    chat: list[Message] = []
    unanswered: list[Message] = []
    for i, letter in enumerate(sketch):
        message: Message = {"role": _ROLES.get(letter, "assistant"), "content": f"Zword{i}"}
        if letter in "BCP":
            message["content"] = "" if letter == "B" else style.no_content
        if letter in "CPE":
            message["tool_calls"] = [_call(i, n, style) for n in range(1 + (letter == "P"))]
            unanswered += message["tool_calls"]
        if letter == "T":
            call = unanswered.pop(0) if unanswered else _call(i, 0, style)
            message |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        chat.append(message)
    return chat


def _call(turn: int, place: int, style: CallStyle) -> Message:
    id = f"Zcall{turn:02}{place:02}"
    arguments = {"Zkey": f"Zvalue{id}"}
    function = {
        "name": f"Zname{turn}{place}",
        "arguments": as_json(arguments) if style.arguments_as_text else arguments,
    }
    return {"id": id, "type": "function", "function": function}
