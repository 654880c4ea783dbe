"""Keeps the text of messages from being read as markers once a template has wrapped it.

Before rendering, each character that could begin a marker is swapped for a placeholder. Any marker
in the result is then the template's own, however the template cut or joined the messages. The
placeholders are swapped back in the text between the markers.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from ntransformer.errors import InputError
from ntransformer.text.messages import Message
from ntransformer.text.tokenizer import Tokenizer

# Rare ideographs: they survive trimming, changes of case and repr(), as private-use ones do not.
_STAND_INS = range(0x20000, 0x2A6D7)
_BRACKETS = "<["
_THINK_TAG = r"(?i:[<\[]/?(?:\w+:)?think[>\]])"


class Mask:
    def __init__(self, tokenizer: Tokenizer, rendered: str) -> None:
        """`rendered` is the unmasked prompt. No character of it is used as a placeholder."""
        unbracketed = [text for text in tokenizer.markers if text[0] not in _BRACKETS]
        openers = sorted({*_BRACKETS, *(text[0] for text in unbracketed)})
        used = set(rendered).union(*tokenizer.markers)
        escapes = set(re.findall(r"\\ud8..\\ud...", rendered))
        free = (c for c in map(chr, _STAND_INS) if c not in used and _escaped(c) not in escapes)
        self._placeholders = dict(zip(openers, free, strict=False))
        if len(self._placeholders) < len(openers):
            raise InputError("The chat uses every rare ideograph of Unicode. Leave some out.")
        self._opener = "|".join(
            [f"[{re.escape(_BRACKETS)}]", *(f"(?={re.escape(text)})." for text in unbracketed)]
        )
        tags = (re.escape(tag) for tag in tokenizer.tags if tag in rendered)
        self._reply_opener = f"(?P<keep>{'|'.join([_THINK_TAG, *tags])})|{self._opener}"

    def hide(self, value: Any) -> Any:
        """A copy of JSON-like data with every string masked."""
        if isinstance(value, str):
            return self._swap(self._opener, value)
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self.hide(item) for item in value]
            return items if isinstance(value, list) else tuple(items)
        return value

    def hide_message(self, message: Message) -> Message:
        """An earlier reply keeps its tags: the model wrote them, and templates look for them."""
        hidden: Message = self.hide(message)
        if message["role"] == "assistant" and message["content"]:
            hidden["content"] = self._swap(self._reply_opener, message["content"])
        return hidden

    def restore(self, text: str) -> str:
        for opener, placeholder in self._placeholders.items():
            text = text.replace(placeholder, opener)
            text = text.replace(_escaped(placeholder), _escaped(opener))
        return text

    def _swap(self, pattern: str, text: str) -> str:
        def replace(match: re.Match[str]) -> str:
            return match[0] if match.lastgroup == "keep" else self._placeholders[match[0]]

        return re.sub(pattern, replace, text, flags=re.DOTALL)


def _escaped(character: str) -> str:
    """The form that tojson(ensure_ascii=True) gives."""
    return json.dumps(character)[1:-1]
