"""A chat turned into a prompt, by the model's own template."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ntransformer.errors import Error, InputError, ModelError, first_line
from ntransformer.text.masking import Mask
from ntransformer.text.messages import Message, check_messages, with_arguments_as_text
from ntransformer.text.named_templates import NAMED_TEMPLATES
from ntransformer.text.tokenizer import Tokenizer, check_unicode

_KEY = "tokenizer.chat_template"
_REMEDY = f"Pass --chat-template with a Jinja template or one of: {', '.join(NAMED_TEMPLATES)}."
_TOKEN_VARIABLES = (
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("pad_token", "padding"),
)


class ChatTemplate:
    """`override` is Jinja source, or the name of a well-known format such as "chatml"."""

    def __init__(
        self, tokenizer: Tokenizer, metadata: Mapping[str, object], override: str | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self._tokens = {
            name: text for name, role in _TOKEN_VARIABLES if (text := tokenizer.role_text(role))
        }
        if override is not None:
            self._plain = self._for_tools = _Template(_override_source(override), InputError)
            return
        source = metadata.get(_KEY) or metadata.get(f"{_KEY}.default")
        if not source:
            raise InputError(f"The model has no chat template. {_REMEDY}")
        self._plain = _Template(source, ModelError)
        for_tools = metadata.get(f"{_KEY}.tool_use")
        self._for_tools = _Template(for_tools, ModelError) if for_tools else self._plain

    @property
    def source(self) -> str:
        """Of the template that is used with tools."""
        return self._for_tools.source

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """The prompt as text, to be shown. Only `encode` tells a marker from a user's quote of one.

        `variables`, such as `tools` or `enable_thinking`, go to the template.
        """
        return self._render(check_messages(messages), add_generation_prompt, variables)

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> list[int]:
        """The prompt as tokens, with one BOS at most, and with no marker but the template's."""
        chat = check_messages(messages)
        rendered = self._render(chat, add_generation_prompt, variables)
        check_unicode(rendered)
        mask = Mask(self._tokenizer, rendered)
        try:
            hidden = [mask.hide_message(message) for message in chat], mask.hide(variables)
        except RecursionError:
            raise InputError("The messages or tools are nested too deeply. Flatten them.") from None
        masked = self._render(hidden[0], add_generation_prompt, hidden[1])
        check_unicode(masked)
        parts = self._tokenizer.split_markers(masked)
        # Some templates leave white space before their BOS.
        has_bos = self._tokenizer.bos in parts[:2]
        return self._tokenizer.encode_parts(
            [mask.restore(part) if isinstance(part, str) else part for part in parts],
            add_bos=False if has_bos else None,
        )

    def _render(self, chat: list[Message], prompt: bool, variables: Mapping[str, Any]) -> str:
        tools = variables.get("tools")
        if tools is not None and not (
            isinstance(tools, list | tuple) and all(isinstance(tool, Mapping) for tool in tools)
        ):
            raise InputError("tools must be a list of objects, each the JSON schema of a function.")
        template = self._for_tools if tools else self._plain
        context = {"tools": None, "documents": None, **self._tokens, **variables}
        return template.render(chat, context | {"add_generation_prompt": prompt})


class _Template:
    """One compiled template, and the form of message that it takes."""

    def __init__(self, source: object, fault: type[Error]) -> None:
        from ntransformer.text.jinja import compile_template

        if not isinstance(source, str):
            raise fault(f"The chat template is not a string. {_REMEDY}")
        try:
            self._compiled = compile_template(source)
        except Exception as error:  # Python's compiler has limits that Jinja does not check
            line = f" on line {error.lineno}" if hasattr(error, "lineno") else ""
            raise fault(
                f"The chat template is not valid Jinja{line}: {first_line(error)}. {_REMEDY}"
            ) from error
        self.source = source
        self._knows_developer = re.search(r"""['"]developer['"]""", source) is not None
        self._knows_null = re.search(r"""\bcontent['"]?\]? is (not )?none""", source) is not None

    def render(self, chat: list[Message], context: Mapping[str, Any]) -> str:
        chat = [self._adapt(message) for message in chat]
        try:
            with suppress(TypeError):
                return self._compiled({**context, "messages": chat})
            # DeepSeek's template joins the arguments of a call to a string.
            with suppress(TypeError):
                return self._compiled({**context, "messages": [*map(with_arguments_as_text, chat)]})
            # Ministral's takes the length of a null content.
            return self._compiled({**context, "messages": [*map(_without_null, chat)]})
        except InputError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(
                f"The chat template cannot render these messages: {first_line(error)}. "
                "Change them, or pass another with --chat-template."
            ) from error

    def _adapt(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._knows_developer:
            message = message | {"role": "system"}
        return message if self._knows_null and "tool_calls" in message else _without_null(message)


def _without_null(message: Message) -> Message:
    return message | {"content": message["content"] or ""}


def _override_source(override: object) -> object:
    if not isinstance(override, str) or "{{" in override or "{%" in override:
        return override
    name = override.strip().lower().replace("-", "")
    if name not in NAMED_TEMPLATES:
        raise InputError(f"Unknown chat template {override!r:.60}. {_REMEDY}")
    return NAMED_TEMPLATES[name]
