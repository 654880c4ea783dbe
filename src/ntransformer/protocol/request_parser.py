"""Turns the body of a request into the generations that answer it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from ntransformer.decoding.logits_processors import Bias, LogitsProcessor
from ntransformer.engine.chat import Chat, ChatRequest, Named, prepare
from ntransformer.engine.core import Engine
from ntransformer.engine.generation import Extras, Generation, Settings
from ntransformer.engine.prompts import Prompter
from ntransformer.errors import FieldError, InputError
from ntransformer.protocol.bodies import MOST_CHOICES, Body, ChatBody, TextBody, Tool
from ntransformer.protocol.choices import ChatChoice, Choice, TextChoice
from ntransformer.protocol.response_builder import ResponseBuilder

if TYPE_CHECKING:
    from ntransformer.text.schema import Schema

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"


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
        wanted, grammar = body.response_format.wanted(), None
        if wanted is not None:
            from ntransformer.text.schema import Schema

            grammar = Schema(wanted)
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
        wanted = body.tool_choice
        request = ChatRequest(
            messages=body.messages,
            tools=given_tools or (),
            tool_choice=Named(wanted.function.name) if isinstance(wanted, Tool) else wanted,
            parallel_calls=body.parallel_tool_calls,
            effort=body.reasoning_effort,
            schema=body.response_format.wanted(),
            variables=body.chat_template_kwargs,
        )
        chat = prepare(self._prompter, request, self._context)
        choices: list[Choice] = []
        for choice in range(body.n):
            extras = Extras(
                choice=choice,
                processors=self._processors(body, None),
                logprobs=body.top_logprobs if body.logprobs else None,
            )
            generation = self._generation(chat, settings, extras, None)
            choices.append(ChatChoice(choice, generation, self._tokenizer, scored=body.logprobs))
        return choices

    def _processors(self, body: Body, grammar: "Schema | None") -> tuple[LogitsProcessor, ...]:
        processors: list[LogitsProcessor] = []
        if body.logit_bias or body.presence_penalty or body.frequency_penalty:
            processors.append(Bias(body.logit_bias, body.presence_penalty, body.frequency_penalty))
        if grammar is not None:
            processors.append(self._prompter.grammars.json_guide(grammar))
        return tuple(processors)

    def _generation(
        self,
        tokens: list[int] | Chat,
        settings: dict[str, Any],
        extras: Extras,
        grammar: "Schema | None",
    ) -> Generation:
        # Only an end token can follow the end of a grammar.
        chosen = settings | ({"ignore_eos": False} if grammar else {})
        return Generation(self._prompter, self._context, tokens, cast("Settings", chosen), extras)
