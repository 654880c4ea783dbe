"""How a template is told to think, and how its thoughts are written."""

import re
from collections.abc import Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from ntransformer.text.conversation import Stage
from ntransformer.text.messages import REASONING, Message
from ntransformer.text.replies.forms import form_of

if TYPE_CHECKING:  # It brings Jinja, which a plain prompt need not wait for.
    from ntransformer.text.traits import Traits

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
BLANK = "<insert:blank>"
"""Passes through a template that leaves out an empty text, and is then removed."""
_SWITCHES = ("enable_thinking", "thinking")
_STRENGTH = "reasoning_strength"


class Thinking:
    def __init__(self, source: str, traits: "Traits") -> None:
        self._source, self._traits = source, traits
        self.form = form_of(source)
        self.opener, self.closer, _ = self.form.thought
        self.exists = self.opener in source or self.form.channels is not None
        self._effort = _STRENGTH if _STRENGTH in source else "reasoning_effort"
        # The white space that the template itself has around the marks, in text or in a string.
        spaced = source.replace("\\n", "\n")
        self._pad = "\n" * (f"{self.opener}\n" in spaced)
        gap = re.search(rf"\n{re.escape(self.closer)}(\n{{1,2}})", spaced)
        self._gap = gap[1] if gap else self._pad * 2

    @cached_property
    def efforts(self) -> tuple[str, ...]:
        traits = self._traits
        if self._effort not in self._source:
            return ()
        if "Zeffort" in traits.prompt(**{self._effort: "Zeffort"}):
            return ("low", "medium", "high")  # gpt-oss's prints any word, and its model knows these
        return tuple(effort for effort in EFFORTS if traits.prompt(**{self._effort: effort}))

    def wanted(
        self, thinking: bool | None, effort: str | None, variables: Mapping[str, Any]
    ) -> bool | None:
        for name in _SWITCHES:
            if isinstance(variables.get(name), bool):
                return bool(variables[name])
        if effort == "none":
            return False
        return True if thinking is None and effort is not None else thinking

    def variables(self, thinking: bool | None, effort: str | None) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if thinking is not None:
            variables |= dict.fromkeys(("enable_thinking", *self._switches), thinking)
        if thinking is False and self._knows_no_effort:
            return variables | {self._effort: "none"}
        if thinking is False and self.efforts and not self._switches:
            effort = EFFORTS[0]
        if effort in EFFORTS and self.efforts:
            rank = EFFORTS.index(effort)
            effort = min(reversed(self.efforts), key=lambda e: abs(EFFORTS.index(e) - rank))
        return variables if effort in (None, "none") else variables | {self._effort: effort}

    def stage(self, prompt: str) -> Stage:
        """Of a prompt that ends where a reply begins."""
        tail = prompt[-256:].rstrip()
        if tail.endswith(self.opener.rstrip()):
            return "thinking"
        # Where a reply is a series of messages, the closer ends any of them, the user's too.
        return "answer" if tail.endswith(self.closer) and not self.form.channels else "open"

    def switched_off(self, prompt: str, *, tools: bool) -> tuple[str, Stage]:
        """A template that has no switch gets an empty thought after its prompt."""
        stage, form = self.stage(prompt), self.form
        has_switch = self._switches or self._knows_no_effort
        if stage == "answer" or not self.exists or (stage == "open" and has_switch):
            return prompt, stage
        if form.before_answer and not tools:
            return prompt + form.before_answer, "answer"
        prompt = self.opened(prompt) + self.closing
        # Where the answer has a header, a call has another, so neither is written.
        return prompt, "open" if form.before_answer else "answer"

    def opened(self, prompt: str) -> str:
        return prompt if self.stage(prompt) == "thinking" else prompt + self.opener + self._pad

    @property
    def closing(self) -> str:
        return self._pad + self.closer + self._gap + self.form.after_thought

    def aside(self, text: str) -> str:
        """Text that comes before the calls of its turn."""
        if not self.form.channels:
            return text + self.form.after_text
        return self.form.channels.aside + text + self.closer + self.form.after_thought

    def with_reasoning_placed(self, reply: Message, *, thinks: bool) -> Message:
        """Under the template's own key, or else in the content, as the model wrote it."""
        traits, rest = self._traits, dict(reply)
        reasoning = rest.pop(REASONING, "")
        if not reasoning and (thinks or not self.exists):
            return rest
        if traits.reasoning_keys:
            if not reasoning and "tool_calls" in rest and traits.needs_blank_thought:
                reasoning = "\n"
            elif not reasoning and "tool_calls" in rest and self.form.channels:
                reasoning = "" if self._knows_no_effort else BLANK  # as `switched_off` began it
            return rest | dict.fromkeys(traits.reasoning_keys, reasoning) if reasoning else rest
        if (
            self._inline
            and (reasoning or not self._switches)
            and self.closer not in rest["content"]
        ):
            rest["content"] = self.opener + self._pad + reasoning + self.closing + rest["content"]
        return rest

    @cached_property
    def _inline(self) -> bool:
        """A template that knows the field and does not show it means to drop the thought."""
        thought = f"{self.opener}Zthought{self.closer}"
        return self.exists and REASONING not in self._source and self._traits.keeps_inline(thought)

    @cached_property
    def _knows_no_effort(self) -> bool:
        """Whether it has a list of efforts, and "none" is among them."""
        known, made_up = (self._traits.prompt(**{self._effort: e}) for e in ("none", "Zeffort"))
        return bool(known) and not made_up

    @cached_property
    def _switches(self) -> tuple[str, ...]:
        """The variables that change the prompt."""
        prompt = partial(self._traits.prompt, tools=None)
        return tuple(n for n in _SWITCHES if prompt(**{n: True}) != prompt(**{n: False}))
