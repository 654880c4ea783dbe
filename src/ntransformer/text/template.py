"""A chat turned into a prompt, by the model's own template."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ntransformer.errors import Error, FieldError, InputError, ModelError, first_line
from ntransformer.text.conversation import ChatPrompt, Conversation, Stage
from ntransformer.text.length import check_length
from ntransformer.text.masking import Mask
from ntransformer.text.messages import check_messages, check_tools, texts_in_every_prompt
from ntransformer.text.named_templates import NAMED_TEMPLATES, named_template
from ntransformer.text.tokenizer import Tokenizer, check_unicode

if TYPE_CHECKING:
    from ntransformer.text.rendering import Renderer

_KEY = "tokenizer.chat_template"
_REMEDY = (
    "Pass --chat-template with a Jinja template, such as the chat_template.jinja in the model's "
    f"own repository. These older formats have names: {', '.join(NAMED_TEMPLATES)}."
)
_TOKEN_VARIABLES = (
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("pad_token", "padding"),
)
_OWN_VARIABLES = frozenset({"self", "messages", "tools", "add_generation_prompt"})


class ChatTemplate:
    """`override`, like the file's own template, is Jinja source or the name of a known format."""

    def __init__(
        self, tokenizer: Tokenizer, metadata: Mapping[str, object], override: str | None = None
    ) -> None:
        self._tokenizer = tokenizer
        if override is not None:
            self._plain, self._for_tools = self._renderers(override, InputError)
            return
        source = metadata.get(_KEY) or metadata.get(f"{_KEY}.default")
        if not source:
            raise InputError(f"The model has no chat template. {_REMEDY}")
        self._plain, self._for_tools = self._renderers(source, ModelError)
        if for_tools := metadata.get(f"{_KEY}.tool_use"):
            self._for_tools = self._renderers(for_tools, ModelError)[1]

    @property
    def source(self) -> str:
        """Of the template that is used with tools."""
        return self._for_tools.source

    @property
    def thinks(self) -> bool:
        return self._plain.thinking.exists

    @property
    def efforts(self) -> tuple[str, ...]:
        return self._plain.thinking.efforts

    def prompt(self, conversation: Conversation, context: int | None = None) -> ChatPrompt:
        """With one BOS at most, and with no marker that a message only quotes.

        Given the context, a chat that is far too long for it is refused at little cost.
        """
        tokenizer = self._tokenizer
        text, stage, mask = self._masked(conversation, context)
        if context is not None:
            check_length(tokenizer, [mask.restore(text)], context)
        parts = tokenizer.split_markers(text)
        # Some templates leave white space before their BOS.
        has_bos = tokenizer.bos in parts[:2]
        tokens = tokenizer.encode_parts(
            [mask.restore(part) if isinstance(part, str) else part for part in parts],
            add_bos=False if has_bos else None,
        )
        return ChatPrompt(tokens, stage)

    def text(self, conversation: Conversation) -> str:
        """The prompt, to be shown. Only its tokens tell a marker from a user's quote of one."""
        text, _, mask = self._masked(conversation, None)
        return mask.restore(text)

    def encode(self, messages: Any, **variables: Any) -> list[int]:
        """The tokens of `render`."""
        return self.prompt(_conversation(messages, **variables)).tokens

    def render(self, messages: Any, **variables: Any) -> str:
        """`text`, called as `apply_chat_template` of `transformers` is."""
        return self.text(_conversation(messages, **variables))

    def _masked(self, given: Conversation, context: int | None) -> tuple[str, Stage, Mask]:
        if taken := _OWN_VARIABLES & given.variables.keys():
            raise FieldError("chat_template_kwargs", f"{min(taken)} cannot be set here. Remove it.")
        try:
            chat, tools = check_messages(given.messages), check_tools(given.tools)
            if context is not None:
                check_length(self._tokenizer, [*texts_in_every_prompt(chat, tools)], context)
            renderer = self._for_tools if tools else self._plain
            mask = Mask(self._tokenizer, (renderer.source, chat, tools, given.variables))
            hidden = Conversation(
                messages=[mask.hide_message(message) for message in chat],
                tools=mask.hide(tools),
                thinking=given.thinking,
                effort=mask.hide(given.effort),
                ending=given.ending,
                variables=mask.hide(given.variables),
            )
            try:
                text, stage = renderer.render(hidden)
            except InputError as error:
                raise InputError(mask.restore(str(error))) from error
        except RecursionError:
            raise InputError("The messages or tools are nested too deeply. Flatten them.") from None
        check_unicode(text)
        return text, stage, mask

    def _renderers(self, source: object, fault: type[Error]) -> tuple["Renderer", "Renderer"]:
        """For chats without tools, and with them."""
        from ntransformer.text.jinja import Jinja
        from ntransformer.text.rendering import Renderer

        if not isinstance(source, str):
            raise fault(f"The chat template is not a string. {_REMEDY}")
        if "{{" not in source and "{%" not in source:
            if (named := named_template(source)) is None:
                raise fault(f"Unknown chat template {source!r:.60}. {_REMEDY}")
            source = named
        role_text = self._tokenizer.role_text
        tokens = {name: text for name, role in _TOKEN_VARIABLES if (text := role_text(role))}
        try:
            template = Jinja(source, {"documents": None, **tokens})
        except Exception as error:  # Python's compiler has limits that Jinja does not check
            line = f" on line {error.lineno}" if hasattr(error, "lineno") else ""
            raise fault(
                f"The chat template is not valid Jinja{line}: {first_line(error)}. {_REMEDY}"
            ) from error
        eos = tokens.get("eos_token", "")
        return Renderer(template, eos, tools=False), Renderer(template, eos, tools=True)


def _conversation(
    messages: Any, *, tools: Any = None, add_generation_prompt: bool = True, **variables: Any
) -> Conversation:
    return Conversation(
        messages=messages,
        tools=() if tools is None else tools,
        ending="reply" if add_generation_prompt else "closed",
        variables=variables,
    )
