"""Text, ids or a chat, turned into the tokens of a prompt."""

import logging
import operator
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeGuard

from ntransformer.engine.file_sampling import read_file_sampling
from ntransformer.errors import ContextError, InputError
from ntransformer.text.conversation import ChatPrompt, Conversation
from ntransformer.text.length import check_length
from ntransformer.text.messages import SYSTEM_ROLES, check_messages
from ntransformer.text.template import ChatTemplate
from ntransformer.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ntransformer.text.grammar import Grammars

log = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages

REPLY_ROOM = 512
"""Old turns give way until a reply of this many tokens fits, or of a quarter of the context."""


def is_chat(prompt: object) -> TypeGuard[Messages]:
    return isinstance(prompt, Sequence) and len(prompt) > 0 and isinstance(prompt[0], Mapping)


class Prompter:
    def __init__(
        self, metadata: Mapping[str, object], *, pre: str | None, chat_template: str | None
    ) -> None:
        self.tokenizer = Tokenizer(metadata, pre=pre)
        self.sampling = read_file_sampling(metadata)
        """For the settings that a request leaves open."""
        self._metadata = metadata
        self._override = chat_template

    @cached_property
    def template(self) -> ChatTemplate:
        """Made on first use, since a model without one can still complete text."""
        return ChatTemplate(self.tokenizer, self._metadata, self._override)

    @cached_property
    def grammars(self) -> "Grammars":
        from ntransformer.text.grammar import Grammars

        return Grammars(self.tokenizer)

    def text(self, text: str, context: int | None = None) -> list[int]:
        """A model cannot start from nothing, so an empty text becomes the mark between texts.

        Given the context, a text that is far too long for it is refused at little cost.
        """
        tokenizer = self.tokenizer
        if context is not None:
            check_length(tokenizer, [text], context)
        marks = [token for token in (tokenizer.bos, tokenizer.eos) if token is not None]
        return tokenizer.encode(text, special=True) or marks[:1]

    def ids(self, tokens: object) -> list[int]:
        try:
            if isinstance(tokens, str | bytes) or not isinstance(tokens, Iterable):
                raise TypeError
            ids = [operator.index(token) for token in tokens]
        except TypeError:
            raise InputError(f"Expected a list of token ids, not {tokens!r:.60}.") from None
        size = self.tokenizer.size
        for token in ids:
            if not 0 <= token < size:
                raise InputError(f"There is no token {token}: ids run from 0 to {size - 1}.")
        return ids

    def chat(self, messages: Messages, context: int) -> list[int]:
        return self.conversation(Conversation(messages=messages), context, trim=True).tokens

    def conversation(
        self, conversation: Conversation, context: int | None, *, trim: bool = False
    ) -> ChatPrompt:
        """`trim` leaves out the oldest turns of a chat that is too long, but no system prompt."""
        if not trim or context is None:
            return self.template.prompt(conversation, context)
        messages = conversation.messages
        roles = [message["role"] for message in check_messages(messages)]
        kept = next((i for i, role in enumerate(roles) if role not in SYSTEM_ROLES), 0)
        cuts = [i for i, role in enumerate(roles) if role == "user" and i > kept]

        def prompt(cut: int, limit: int | None = None) -> ChatPrompt:
            rest = replace(conversation, messages=[*messages[:kept], *messages[cut:]])
            return self.template.prompt(rest, limit)

        try:
            whole = prompt(kept, context)
        except ContextError:
            prompt(max(cuts, default=kept), context)  # Raises if no cut can help.
            whole = prompt(kept)
        length = len(whole.tokens)
        excess = length + min(REPLY_ROOM, context // 4) - context
        if excess <= 0 or not cuts:
            return whole

        # Moving the cut loses the KV after it. Whole quarters keep it in place for many turns.
        quarter = max(1, context // 4)
        least = -(-excess // quarter) * quarter
        enough = bisect_left(cuts, least, key=lambda cut: length - len(prompt(cut).tokens))
        cut = cuts[min(enough, len(cuts) - 1)]
        trimmed = prompt(cut)
        if len(trimmed.tokens) < context:
            log.warning(
                "The chat has outgrown the context of %d tokens: dropped its oldest %d messages.",
                context,
                cut - kept,
            )
        return trimmed

    def encode(self, prompt: Prompt, context: int) -> list[int]:
        if isinstance(prompt, str):
            return self.text(prompt, context)
        if is_chat(prompt):
            return self.chat(prompt, context)
        if isinstance(prompt, Mapping | bytes) or not isinstance(prompt, Iterable):
            raise InputError(
                "A prompt is a string, a list of token ids or a list of messages, "
                f"not {type(prompt).__name__}."
            )
        return self.ids(prompt)
