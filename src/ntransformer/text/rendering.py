"""A checked and masked conversation, rendered by one template up to where the reply goes on."""

from dataclasses import replace
from typing import cast

from ntransformer.errors import InputError
from ntransformer.text.conversation import Conversation, Stage
from ntransformer.text.jinja import Jinja, OverLimitError
from ntransformer.text.mending import Mender
from ntransformer.text.messages import REASONING, Message, Tool
from ntransformer.text.thinking import Thinking
from ntransformer.text.tool_prompt import simplified
from ntransformer.text.traits import Traits

# Templates trim and split a reply, so these stand in for a prefill until it is rendered.
_THOUGHT, _ANSWER = "<prefill:thought>", "<prefill:answer>"


class Renderer:
    def __init__(self, template: Jinja, eos: str, *, tools: bool) -> None:
        self.source = template.source
        self._template, self._eos = template, eos
        self._traits = Traits(template, tools=tools)
        self.thinking = Thinking(template.source, self._traits)

    def render(self, given: Conversation) -> tuple[str, Stage]:
        thinking = self.thinking.wanted(given.thinking, given.effort, given.variables)
        given = replace(given, thinking=thinking)
        if given.ending == "continue":
            return self._continued(given)
        text = self._text(given)
        if given.ending == "closed":
            return text, "open"
        if thinking is False:
            return self.thinking.switched_off(text, tools=bool(given.tools))
        return text, self.thinking.stage(text)

    def _continued(self, given: Conversation) -> tuple[str, Stage]:
        *history, last = given.messages
        if last["role"] != "assistant" or "tool_calls" in last:
            raise InputError(
                "Only a last message that is the assistant's, with no tool_calls, can be continued."
            )
        thinking, answer, thought = self.thinking, last["content"], last.get(REASONING, "")
        before = replace(given, messages=history, ending="reply")
        if not answer and not thought:
            return self.render(before)

        def in_thought() -> str:
            text = self._text(replace(before, thinking=True))
            if thinking.stage(text) == "answer":
                text = text.rpartition(thinking.closer)[0]
            return thinking.opened(text)

        if not thought and answer.lstrip().startswith(thinking.opener):
            text = in_thought().rpartition(thinking.opener)[0] + answer.lstrip()
            return text, "answer" if thinking.closer in answer else "thinking"

        marked = {"role": "assistant", "content": answer and _ANSWER}
        marked |= {REASONING: _THOUGHT} if thought else {}
        text = self._text(replace(given, messages=[*history, marked], ending="closed"))
        text, found, _ = text.partition(_ANSWER if answer else _THOUGHT)
        if not answer:
            return (text if found else in_thought()) + thought, "thinking"
        if thought and _THOUGHT not in text:
            text = in_thought() + _THOUGHT + thinking.closing + thinking.form.before_answer
        elif not found:
            raise InputError("The chat template drops the last message, so it cannot be continued.")
        return text.replace(_THOUGHT, thought) + answer, "answer"

    def _text(self, given: Conversation) -> str:
        traits, tools = self._traits, cast("list[Tool]", given.tools)
        mender = Mender(traits, self.thinking, self._eos)
        variables = {
            **self.thinking.variables(given.thinking, given.effort),
            **given.variables,
            "add_generation_prompt": given.ending == "reply",
            "messages": mender.mend(
                cast("list[Message]", given.messages),
                tools if tools and not traits.shows_tools else [],
                thinks=given.thinking is not False,
            ),
        }
        try:
            return mender.finish(self._template.render(variables | {"tools": tools or None}))
        except InputError as error:
            if not tools or isinstance(error, OverLimitError):
                raise
        tools = [simplified(tool, traits.takes_tool) for tool in tools]
        return mender.finish(self._template.render(variables | {"tools": tools}))
