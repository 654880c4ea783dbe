"""Turns the body of a request into the generations that answer it."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

from ntransformer.decoding.logits_processors import Bias, LogitsProcessor
from ntransformer.engine.core import Engine
from ntransformer.engine.generation import Extras, Generation, Settings
from ntransformer.engine.prompts import Prompter
from ntransformer.errors import InputError
from ntransformer.protocol.bodies import MOST_CHOICES, Body, ChatBody, FieldError, TextBody, Tool
from ntransformer.protocol.choices import ChatChoice, Choice, TextChoice
from ntransformer.protocol.response_builder import ResponseBuilder
from ntransformer.text.replies import ReplyParser
from ntransformer.text.reply_forms import Form, Tools, form_of
from ntransformer.text.tool_prompt import for_template

if TYPE_CHECKING:
    from ntransformer.text.grammar import Grammars

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"

_OWN_VARIABLES = frozenset({"self", "messages", "tools", "add_generation_prompt"})
_TAIL_TOKENS = 16


class RequestParser:
    """Any number of threads may share it. `defaults` are fields for a body that lacks them."""

    def __init__(
        self,
        model: str,
        prompter: Prompter,
        context: int,
        defaults: Mapping[str, Any],
        *,
        can_save: bool = False,
    ) -> None:
        self._model, self._prompter, self._context = model, prompter, context
        self._defaults, self._can_save = defaults, can_save
        self._tokenizer = prompter.tokenizer

    @classmethod
    def of(cls, engine: Engine, defaults: Mapping[str, Any]) -> "RequestParser":
        can_save = engine.saved is not None
        return cls(engine.name, engine.prompter, engine.loop.context, defaults, can_save=can_save)

    def begin(self, url: str, given: object, seed: int) -> ResponseBuilder:
        """Raises an `InputError` for whatever is wrong. `seed` is the last resort."""
        body = (ChatBody if url == CHAT else TextBody).read(given, self._defaults)
        settings = body.model_dump(include=set(Settings.__annotations__), exclude_none=True)
        settings.setdefault("seed", seed)
        if body.save_prompt and not self._can_save:
            raise FieldError(
                "save_prompt", "There is nowhere to save the prompt. Start with --prompt-cache."
            )
        self._prompter.ids(body.logit_bias)
        try:
            if isinstance(body, ChatBody):
                tools = cast("dict[str, Any]", given).get("tools")
                choices = self._chat(body, tools, settings)
            else:
                choices = self._text(body, settings)
        except RecursionError:
            raise InputError("The request is nested too deeply. Flatten it.") from None
        return ResponseBuilder(self._model, body, choices)

    def _text(self, body: TextBody, settings: dict[str, Any]) -> list[Choice]:
        if body.suffix:
            raise FieldError(
                "suffix", "suffix is not supported. Put the infill marks in the prompt."
            )
        if body.best_of not in (None, body.n):
            raise FieldError("best_of", "best_of is not supported. Ask for n, with logprobs.")
        given = body.prompt
        several = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = given if several else [given]
        if len(prompts) * body.n > MOST_CHOICES:
            raise FieldError(
                "prompt", f"A request may ask for {MOST_CHOICES} answers at most. Split it."
            )
        schema, grammar = body.response_format.wanted(), None
        if schema is not None:
            grammar = f"start: {self._grammars.json(schema)}"
        choices: list[Choice] = []
        for prompt in prompts:
            if not isinstance(prompt, str | list):
                raise FieldError("prompt", "prompt must be a string, token ids, or a list of them.")
            tokens = self._prompter.text(prompt) if isinstance(prompt, str) else prompt
            tokens = self._prompter.ids(tokens)
            for choice in range(body.n):
                extras = Extras(
                    choice=choice,
                    processors=self._processors(body, grammar),
                    logprobs=body.logprobs,
                    score_prompt=body.echo,
                )
                choices.append(
                    TextChoice(
                        len(choices),
                        self._generation(tokens, settings, extras, grammar),
                        self._tokenizer,
                        scored=body.logprobs is not None,
                        echo=prompt if body.echo else None,
                    )
                )
        return choices

    def _chat(self, body: ChatBody, given_tools: Any, settings: dict[str, Any]) -> list[Choice]:
        """No turn is dropped from a chat that is too long, since the client would not know."""
        settings.setdefault("max_tokens", None)
        variables = dict(body.chat_template_kwargs)
        if taken := _OWN_VARIABLES & variables.keys():
            raise FieldError("chat_template_kwargs", f"{min(taken)} cannot be set here. Remove it.")
        if body.reasoning_effort is not None:
            variables.setdefault("reasoning_effort", body.reasoning_effort)
            variables.setdefault("enable_thinking", body.reasoning_effort != "none")
        tools = _offered_tools(body)
        if tools:
            variables["tools"] = list(map(_complete, given_tools, body.tools))
        template = self._prompter.template
        messages = for_template(template.source, body.messages, variables.get("tools", ()))
        tokens = template.encode(messages, **variables)
        form = self._form
        tail = self._tokenizer.decode(tokens[-_TAIL_TOKENS:], special=True).rstrip()
        thinking = tail.endswith(form.thought[0])
        may_think = form.thought[0] in template.source
        may_think = thinking or (may_think and not tail.endswith(form.thought[1]))
        grammar = self._chat_grammar(body, tools, thinking, may_think)
        markers = self._tokenizer.split_markers(form.marks if tools else form.plain_marks)
        choices: list[Choice] = []
        for choice in range(body.n):
            extras = Extras(
                choice=choice,
                processors=self._processors(body, grammar),
                logprobs=body.top_logprobs if body.logprobs else None,
                is_reply=True,
                visible=frozenset(token for token in markers if isinstance(token, int)),
            )
            choices.append(
                ChatChoice(
                    choice,
                    self._generation(tokens, settings, extras, grammar),
                    ReplyParser(form, tools, thinking=thinking),
                    self._tokenizer,
                    scored=body.logprobs,
                    one_call=not body.parallel_tool_calls,
                )
            )
        return choices

    def _chat_grammar(
        self, body: ChatBody, tools: Tools, thinking: bool, may_think: bool
    ) -> str | None:
        """The reasoning stays free. Only what follows it is bound."""
        schema, forced = body.response_format.wanted(), body.tool_choice not in ("auto", "none")
        if schema is None and not forced:
            return None
        form, grammars = self._form, self._grammars
        literal = grammars.literal
        answers = []
        if schema is not None and not forced:
            answers.append(f"{literal(form.before_answer)} {grammars.json(schema)}")
        for name, parameters in tools.items():
            before, after = literal(form.forced[0].replace("NAME", name)), literal(form.forced[1])
            arguments = grammars.json({**parameters, "type": "object"}, lenient=True)
            answers.append(f"{before} {arguments} {after}")
        rules = [f"answer{i}: {answer}" for i, answer in enumerate(answers)]
        rules.append(f"answer: {' | '.join(f'answer{i}' for i in range(len(answers)))}")
        if not may_think:
            return "\n".join(["start: answer", *rules])
        thought = "thought " + (literal(form.after_thought) or r"/[ \n]{1,4}/?")
        start = thought if thinking else f"({literal(form.thought[0])} {thought})?"
        rules.append(grammars.text_until("thought", form.thought[1]))
        return "\n".join([f"start: {start} answer", *rules])

    def _processors(self, body: Body, grammar: str | None) -> tuple[LogitsProcessor, ...]:
        processors: list[LogitsProcessor] = []
        if body.logit_bias or body.presence_penalty or body.frequency_penalty:
            processors.append(Bias(body.logit_bias, body.presence_penalty, body.frequency_penalty))
        if grammar is not None:
            processors.append(self._grammars.guide(grammar))
        return tuple(processors)

    def _generation(
        self, tokens: list[int], settings: dict[str, Any], extras: Extras, grammar: str | None
    ) -> Generation:
        # Only an end token can follow the end of a grammar.
        chosen = settings | ({"ignore_eos": False} if grammar else {})
        return Generation(self._prompter, self._context, tokens, cast("Settings", chosen), extras)

    @cached_property
    def _form(self) -> Form:
        return form_of(self._prompter.template.source)

    @cached_property
    def _grammars(self) -> "Grammars":
        from ntransformer.text.grammar import Grammars

        return Grammars(self._tokenizer)


def _complete(given: dict[str, Any], tool: Tool) -> dict[str, Any]:
    """Templates count on fields that the API lets a client leave out."""
    function = dict(given["function"])
    function["description"] = function.get("description") or ""
    function["parameters"] = tool.function.parameters
    return {**given, "type": "function", "function": function}


def _offered_tools(body: ChatBody) -> Tools:
    """Those that the reply may call."""
    tools = {tool.function.name: tool.function.parameters for tool in body.tools}
    if isinstance(body.tool_choice, Tool):
        name = body.tool_choice.function.name
        if name not in tools:
            raise FieldError("tool_choice", f"tool_choice names {name}. Add it to tools.")
        return {name: tools[name]}
    if body.tool_choice == "required" and not tools:
        raise FieldError("tool_choice", "tool_choice requires a call. Give some tools.")
    return {} if body.tool_choice == "none" else tools
