"""Turns the body of a request, in any dialect, into the generations that answer it."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

from ntransformer.decoding.logits_processors import Bias, LogitsProcessor
from ntransformer.engine.chat import prepare, prompt_tokens
from ntransformer.engine.core import Engine
from ntransformer.engine.generation import Extras, Generation, Settings, read_sampling
from ntransformer.engine.prompts import Prompter
from ntransformer.errors import FieldError, InputError
from ntransformer.program.batch import MAX_PENALIZED
from ntransformer.protocol.bodies import Json
from ntransformer.protocol.completions.choices import ChatChoice, Choice, TextChoice
from ntransformer.protocol.completions.request import ChatCompletionsBody, TextBody
from ntransformer.protocol.completions.response import Completion, CompletionFraming
from ntransformer.protocol.fields import Body, ChatBody
from ntransformer.protocol.framing import Framing
from ntransformer.protocol.messages.request import MessagesBody
from ntransformer.protocol.messages.response import Message, MessageFraming
from ntransformer.protocol.response_builder import ResponseBuilder
from ntransformer.protocol.responses.framing import ResponseFraming
from ntransformer.protocol.responses.request import ResponsesBody
from ntransformer.protocol.responses.response import Response
from ntransformer.protocol.shapes import without_nulls
from ntransformer.text.messages import check_messages

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
URLS = CHAT, TEXT, RESPONSES, MESSAGES
COUNT_TOKENS = f"{MESSAGES}/count_tokens"

_SAMPLING = "temperature", "top_k", "top_p", "min_p", "repeat_penalty", "seed"


def named_model(given: object) -> str | None:
    if not isinstance(given, dict):
        raise InputError("The request must be a JSON object.")
    if not isinstance(name := given.get("model"), str | None):
        raise FieldError("model", "model must be a string: one of the ids in GET /v1/models.")
    return name or None


def preview(url: str, given: object, model: str, defaults: Mapping[str, Any]) -> Framing | None:
    """Raises for what is wrong whatever the model. If a stream is asked for, gives its framing."""
    framing: Framing
    body: Body
    if url == MESSAGES:
        body, framing = MessagesBody.read(given, defaults), MessageFraming()
    elif url == RESPONSES:
        body = ResponsesBody.read(given, defaults)
        framing = ResponseFraming(model, cast("Json", given))
    else:
        body = (TextBody if url == TEXT else ChatCompletionsBody).read(given, defaults)
        framing = CompletionFraming()
    if isinstance(body, TextBody):
        body.prompts()
    elif isinstance(body, ChatBody):
        check_messages(body.request().messages)
    read_sampling(cast("Settings", without_nulls({k: getattr(body, k) for k in _SAMPLING})))
    return framing if body.stream else None


def count_tokens(prompter: Prompter, given: object, defaults: Mapping[str, Any]) -> Json:
    """Of a Messages request's prompt, whether they fit or not."""
    request = MessagesBody.read(given, defaults).request()
    return {"input_tokens": len(prompt_tokens(prompter, request))}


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
        model, defaults, tokenizer = self._model, self._defaults, self._tokenizer
        if url == TEXT:
            text = TextBody.read(given, defaults)
            return Completion(model, text, self._text(text, seed))
        if url == MESSAGES:
            messages = MessagesBody.read(given, defaults)
            return Message(model, messages, *self._chat(messages, seed))
        if url == RESPONSES:
            responses = ResponsesBody.read(given, defaults)
            (generation,) = self._chat(responses, seed)
            return Response(model, responses, cast("Json", given), generation, tokenizer)
        chat = ChatCompletionsBody.read(given, defaults)
        choices = [
            ChatChoice(index, generation, tokenizer, scored=chat.logprobs)
            for index, generation in enumerate(self._chat(chat, seed))
        ]
        return Completion(model, chat, choices)

    def _chat(self, body: ChatBody, seed: int) -> list[Generation]:
        settings, biases = self._settings(body, seed), self._biases(body)
        chat = prepare(self._prompter, body.request(), self._context)
        extras = partial(Extras, processors=biases, logprobs=body.best_logprobs)
        return [
            Generation(self._prompter, self._context, chat, settings, extras(choice=choice))
            for choice in range(body.n)
        ]

    def _text(self, body: TextBody, seed: int) -> list[Choice]:
        settings, biases = self._settings(body, seed), self._biases(body)
        prompts, guide = body.prompts(), self._guide(body)
        if guide:  # only an end token can follow the end of a grammar
            settings["ignore_eos"] = False
        choices: list[Choice] = []
        for prompt in prompts:
            tokens = self._prompter.encode(
                prompt if isinstance(prompt, str) else self._prompter.ids(prompt), self._context
            )
            for choice in range(body.n):
                extras = Extras(
                    choice=choice,
                    processors=(*biases, guide()) if guide else biases,
                    logprobs=body.logprobs,
                    score_prompt=body.echo,
                )
                choices.append(
                    TextChoice(
                        len(choices),
                        Generation(self._prompter, self._context, tokens, settings, extras),
                        self._tokenizer,
                        scored=body.logprobs is not None,
                        echo=prompt if body.echo else None,
                    )
                )
        return choices

    def _settings(self, body: Body, seed: int) -> Settings:
        """What the request and the flags leave open stays out, for the model's file to fill."""
        if body.save_prompt and not self._can_save:
            raise FieldError(
                "save_prompt", "There is nowhere to save the prompt. Start with --prompt-cache."
            )
        settings = {name: getattr(body, name) for name in Settings.__annotations__}
        settings |= {"max_tokens": body.limit, "stop": body.stops}
        penalty = body.repeat_penalty or self._prompter.sampling.get("repeat_penalty", 1)
        if body.repeat_last_n == 0:
            settings["repeat_penalty"] = 1.0
        elif body.repeat_last_n not in (None, MAX_PENALIZED) and penalty != 1:
            raise FieldError(
                "repeat_last_n", f"repeat_last_n can only be {MAX_PENALIZED}, or 0. Remove it."
            )
        given = {name: value for name, value in settings.items() if value is not None}
        return cast("Settings", {"seed": seed, **given})

    def _biases(self, body: Body) -> tuple[LogitsProcessor, ...]:
        biases: dict[int, float] = defaultdict(float)
        for key, bias in body.logit_bias:
            named = [key] if isinstance(key, int) else self._tokenizer.encode(key, add_bos=False)
            for token in set(named):
                biases[token] += bias
        self._prompter.ids(biases)
        penalties = body.presence_penalty, body.frequency_penalty
        return (Bias(dict(biases), *penalties),) if biases or any(penalties) else ()

    def _guide(self, body: TextBody) -> Callable[[], LogitsProcessor] | None:
        """What makes each answer's guide, if the request binds its text."""
        if (schema := body.answer_schema()) is not None:
            from ntransformer.text.schema import Schema

            return partial(self._prompter.grammars.json_guide, Schema(schema))
        if body.grammar:
            grammars = self._prompter.grammars
            return partial(grammars.guide, f"start: {grammars.gbnf(body.grammar)}")
        return None
