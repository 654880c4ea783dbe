"""The grammar of a reply that is bound, written from the form by which it will be read."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from ntransformer.errors import InputError
from ntransformer.text.replies.forms import HERMES, ID, NAME, NUMBER, Form, Objects, Shape, Tags
from ntransformer.text.replies.literals import WORDS
from ntransformer.text.replies.outset import Outset
from ntransformer.text.replies.tagged import LONGEST_KEY

if TYPE_CHECKING:
    from ntransformer.text.grammar import Grammars
    from ntransformer.text.schema import Member, Schema

_GAP = r"/\n{1,2}/?"
_ID, _NUMBER = "/[a-zA-Z0-9]{9}/", "/[0-9]{1,6}/"
_JSON_LEXEME = re.compile(r'"[^"]*"|[:,] |.')
_KEY = re.compile(rf"[^<>\s]([^<>\n]{{0,{LONGEST_KEY - 2}}}[^<>\s])?")


class Constraints:
    """Writes one grammar. `form` is that in which calls are to be written."""

    def __init__(self, grammars: "Grammars", form: Form) -> None:
        self._grammars, self._form = grammars, form
        self._rules: list[str] = []

    def reply(
        self, outset: Outset, answer: str | None, tools: Mapping[str, "Schema"], *, several: bool
    ) -> str:
        """A free thought, and then the `answer`, which is in Lark, or calls to the `tools`."""
        form, literal = outset.form, self._grammars.literal
        under_way = bool(form.before_answer) and outset.stage == "answer"
        choices = [self._calls(tools, several, outset.primed)] if tools else []
        if under_way and choices and form.channels:
            choices = [f"{literal(form.thought.closer + form.after_thought)} {choices[0]}"]
        if answer is not None:
            answer += f" {literal(form.after_answer)}?" * bool(form.after_answer)
            choices.append(f"{literal('' if under_way else form.before_answer)} {answer}")
        start = self._rule(" | ".join(choices))
        gap = literal(form.after_thought) or _GAP
        if outset.stage == "answer" or (outset.stage == "open" and not outset.thinks):
            start = f"{gap} {start}" if outset.after_closer and not form.channels else start
        else:
            self._rules.append(self._grammars.text_until("thought", form.thought.closer))
            opener = literal(form.thought.opener)
            opener = f"{literal(form.before_thought)}? {opener}" if form.before_thought else opener
            thought = (
                f"thought {gap}" if outset.stage == "thinking" else f"({opener} thought {gap})?"
            )
            start = f"{thought} {start}"
        return "\n".join([f"start: {start}", *self._rules])

    def arguments(self, schema: "Schema", shape: Shape) -> str:
        """For the rest of a call whose head the model has written freely."""
        members = self._members(schema, shape)
        body = self._tagged(members, shape) if members is not None else self._grammars.json(schema)
        after = "}" * isinstance(shape.body, Objects) + shape.tail
        start = rf"start: /[ \n]{{1,4}}/? {body} {self._grammars.literal(after)}"
        return "\n".join([start, *self._rules])

    def _calls(self, tools: Mapping[str, "Schema"], several: bool, primed: str) -> str:
        form, literal = self._form, self._grammars.literal
        first, _, _, last = form.around()
        call = self._rule(
            " | ".join(self._call(name, each, primed) for name, each in tools.items())
        )
        between = None if form.between is None else literal(form.between + primed)
        more = f"({between} {call})*" if several and between is not None else ""
        return f"{literal(first)} {call} {more} {literal(last)}"

    def _call(self, name: str, schema: "Schema", primed: str) -> str:
        form, shape = self._form, self._form.shapes[0]
        _, before, after, _ = form.around()
        if (members := self._members(schema, shape)) is not None:
            arguments = self._tagged(members, shape)
        else:
            arguments = self._grammars.json(schema)
            if isinstance(shape.body, Tags) and not form.channels:
                _, before, after, _ = HERMES.around()
        heads = [each.head for each in form.shapes] if form.channels else [before]
        heads = [head.removeprefix(primed) for head in heads]
        head = " | ".join(self._markup(head.replace(NAME, name)) for head in heads)
        return self._rule(f"({head}) {arguments} {self._markup(after)}")

    def _members(self, schema: "Schema", shape: Shape) -> "list[Member] | None":
        """None unless the arguments are to stand in tags, and can."""
        members = schema.members() if isinstance(shape.body, Tags) else None
        return members if all(_KEY.fullmatch(each.name) for each in members or ()) else None

    def _tagged(self, members: "list[Member]", shape: Shape) -> str:
        tags, literal = shape.body, self._grammars.literal
        assert isinstance(tags, Tags)
        parts = []
        for name, required, schema in members:
            values = [self._grammars.bare(schema, tags.after_value)]
            # Some templates spell these as Python does, and their models have learnt that.
            if "string" not in schema.kinds:
                values += (literal(word + tags.after_value) for word in _python_words(schema))
            key = literal(tags.before_key + name + tags.after_key)
            rule = self._rule(f"{key} ({' | '.join(values)}) {literal(tags.gap)}")
            parts.append(rule + "?" * (not required))
        return " ".join(parts)

    def _markup(self, text: str) -> str:
        if self._form.shapes[0].leading:
            # Lexemes are greedy, so a head in one piece would shut out an answer in JSON.
            return " ".join(map(self._grammars.literal, _JSON_LEXEME.findall(text)))
        mark, pattern = (NUMBER, _NUMBER) if NUMBER in text else (ID, _ID)
        return f" {pattern} ".join(map(self._grammars.literal, text.split(mark)))

    def _rule(self, body: str) -> str:
        self._rules.append(f"rule{len(self._rules)}: {body}")
        return f"rule{len(self._rules) - 1}"


def _python_words(schema: "Schema") -> Iterator[str]:
    for word, meaning in WORDS.items():
        if ("null" if meaning == "null" else "boolean") in schema.kinds:
            with suppress(InputError):
                schema.check(meaning)
                yield word
