"""A history changed as far as its template needs, and no further, with none of its text lost.

A turn is mended by what comes before it, so that a longer history begins with the same tokens.
"""

import re
from itertools import groupby

from ntransformer.text import call_history, tool_prompt
from ntransformer.text.messages import REASONING, SYSTEM_ROLES, Message, Tool, as_json
from ntransformer.text.thinking import BLANK, Thinking
from ntransformer.text.traits import Traits

_FILLER = "<insert:filler>"


class Mender:
    """For one rendering of masked messages.

    What no field of the template can carry goes through it as a mark, which `finish` replaces.
    Masked text has no "<", so it cannot spell a mark.
    """

    def __init__(self, traits: Traits, thinking: Thinking, eos: str) -> None:
        self._traits, self._thinking, self._eos = traits, thinking, eos
        self._asides: dict[str, str] = {}
        self._arguments: dict[str, str] = {}

    def mend(self, chat: list[Message], tools: list[Tool], *, thinks: bool) -> list[Message]:
        """`tools` are those that the template will not show. `thinks`: thinking is not off."""
        traits, form = self._traits, self._thinking.form
        chat = [self._copied(message) for message in chat]
        if not traits.takes("U"):
            return chat  # Nothing can be learnt of a template that needs more than a chat.
        call_history.link_results(chat)
        if any(message["role"] == "tool" or "tool_calls" in message for message in chat):
            chat = self._with_calls_mended(chat)
        if tools:
            chat = tool_prompt.with_tools_described(chat, tools, form)
        chat = self._with_user(self._with_system_placed(chat))
        chat = self._with_results_placed(chat)
        if not traits.takes("UU", "UAAU"):
            chat = self._alternating(chat)
        if chat[0]["role"] in SYSTEM_ROLES and not traits.keeps_system:
            chat = _with_system_in_last_query(chat)
        if traits.repeats_tools:
            chat = [message | {"index": i} for i, message in enumerate(chat)]
        return [
            self._reply(self._thinking.with_reasoning_placed(message, thinks=thinks))
            if message["role"] == "assistant"
            else message
            for message in chat
        ]

    def finish(self, text: str) -> str:
        if "<insert:" not in text:
            return text
        # An empty turn would teach the model to say nothing, so it goes whole where it can.
        text = text.replace(_FILLER + self._eos, "").replace(_FILLER, "").replace(BLANK, "")
        text = re.sub(
            r'\{"arguments": "<insert:arguments(\d+)>"\}|<insert:arguments(\d+)>',
            lambda match: self._arguments[match[1] or match[2]],
            text,
        )
        if not self._asides:
            return text
        return re.sub(
            rf"({re.escape(self._traits.call_lead or '')})?<insert:aside(\d+)>",
            lambda match: self._asides.pop(match[2], "") + (match[1] or ""),
            text,
        )

    def _copied(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._traits.knows_developer:
            return message | {"role": "system"}
        if "tool_calls" not in message:
            return dict(message)
        calls = [call | {"function": dict(call["function"])} for call in message["tool_calls"]]
        for function in (call["function"] for call in calls):
            if isinstance(function["arguments"], str):
                number = str(len(self._arguments))
                self._arguments[number] = function["arguments"]
                function["arguments"] = {"arguments": f"<insert:arguments{number}>"}
        return message | {"tool_calls": calls}

    def _with_calls_mended(self, chat: list[Message]) -> list[Message]:
        traits = self._traits
        if not traits.shows_calls:
            chat = call_history.in_order_of_calls(chat, one_a_turn=False)
            return [tool_prompt.with_calls_as_text(each, self._thinking.form) for each in chat]
        if not traits.takes("UETAU") and traits.call_lead is None:
            chat = [turn for message in chat for turn in _text_apart(message)]
        if traits.needs_short_ids:
            call_history.shorten_ids(chat)
        if traits.takes("UPTT") and traits.labels_results:
            return chat
        return call_history.in_order_of_calls(chat, one_a_turn=not traits.takes("UPTT"))

    def _with_system_placed(self, chat: list[Message]) -> list[Message]:
        """A late one stays in its place, as the user's turn: moved up, it would end the prefix."""
        traits = self._traits
        count = next((i for i, m in enumerate(chat) if m["role"] not in SYSTEM_ROLES), len(chat))
        head, rest = chat[:count], chat[count:]
        both = "SD" if traits.knows_developer else "S"
        if count > 1 and not traits.takes(*(f"{a}{b}U" for a in both for b in both)):
            head = [_merged(head)]
        if head and not traits.takes("SU"):
            head = [_merged(head) | {"role": "user"}]
        for i, message in enumerate(rest):
            if message["role"] in SYSTEM_ROLES:
                late = message["role"][0].upper()
                if not traits.takes(f"SU{late}", f"UA{late}U"):
                    rest[i] = message | {"role": "user"}
        return head + rest

    def _with_user(self, chat: list[Message]) -> list[Message]:
        """An empty user turn is put first where the template cannot do without."""
        roles = [message["role"] for message in chat]
        first = next((i for i, role in enumerate(roles) if role not in SYSTEM_ROLES), len(chat))
        fine = "user" in roles or (bool(chat) and self._traits.takes("S"))
        if fine and roles[first : first + 1] not in ([], ["user"]):
            # Llama 3's, given tools, prints any first turn as the user's. Only a call shows that.
            fine = self._traits.takes("AU", *["CTAU"] * self._traits.takes("UCT"))
        return chat if fine else [*chat[:first], {"role": "user", "content": ""}, *chat[first:]]

    def _with_results_placed(self, chat: list[Message]) -> list[Message]:
        traits = self._traits
        turns: list[Message] = []
        for is_result, group in groupby(chat, lambda message: message["role"] == "tool"):
            run = list(group)
            if not is_result:
                fine = True
            elif turns and "tool_calls" in turns[-1]:
                fine = traits.takes("UCT")
            else:
                knows_tools = traits.shows_calls or traits.shows_tools
                fine = bool(turns) and knows_tools and traits.takes("UT", "UATA")
            turns += run if fine else [tool_prompt.results_as_user_turn(run)]
        return turns

    def _alternating(self, chat: list[Message]) -> list[Message]:
        """Mistral's templates count neither calls nor results among the turns that alternate."""
        groups: list[list[Message]] = []
        for message in chat:
            before = groups[-1][-1] if groups else {}
            repeats = message["role"] == before.get("role") and "tool_calls" not in before
            if repeats and message["role"] in ("user", "assistant"):
                groups[-1].append(message)
            else:
                groups.append([message])
        turns: list[Message] = []
        unanswered = False
        for message in map(_merged, groups):
            if message["role"] == "user":
                if unanswered and not self._traits.takes("UCTU"):
                    turns.append({"role": "assistant", "content": _FILLER})
                unanswered = True
            elif message["role"] == "assistant" and "tool_calls" not in message:
                unanswered = False
            turns.append(message)
        return turns

    def _reply(self, message: Message) -> Message:
        traits, content = self._traits, message["content"]
        if "tool_calls" not in message:
            return message if content or traits.takes("UBU") else message | {"content": BLANK}
        assert traits.call_style is not None
        functions = [call["function"] for call in message["tool_calls"]]
        if content and not traits.takes("UETAU") and traits.call_lead is not None:
            number = str(len(self._asides))
            self._asides[number] = self._thinking.aside(content)
            functions[0]["name"] = f"<insert:aside{number}>{functions[0]['name']}"
            content = ""
        if traits.call_style.arguments_as_text:
            for function in functions:
                function["arguments"] = as_json(function["arguments"])
        return message | {"content": content or traits.call_style.no_content}


def _text_apart(message: Message) -> list[Message]:
    if "tool_calls" not in message or not message["content"]:
        return [message]
    return [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]


def _merged(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    merged = messages[-1] | {"role": messages[0]["role"]}
    for key in "content", REASONING:
        if texts := [message[key] for message in messages if message.get(key)]:
            merged[key] = "\n\n".join(texts)
    return merged


def _with_system_in_last_query(chat: list[Message]) -> list[Message]:
    """Where Mistral Nemo's template put it while that turn was the last."""
    last = max((i for i, message in enumerate(chat) if message["role"] == "user"), default=0)
    if not 0 < last < len(chat) - 1:
        return chat
    text = f"{chat[0]['content']}\n\n{chat[last]['content']}"
    return [*chat[1:last], chat[last] | {"content": text}, *chat[last + 1 :]]
