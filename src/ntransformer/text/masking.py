"""Keeps the text of messages from being read as markers once a template has wrapped it.

Before rendering, each character that could begin a marker is swapped for a placeholder. Any marker
in the result is then the template's own or ours, however the messages were cut or joined. The
placeholders are swapped back in the text between the markers.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ntransformer.errors import InputError
from ntransformer.text.messages import REASONING, Message
from ntransformer.text.tokenizer import Tokenizer, check_unicode

# Rare ideographs: they survive trimming, changes of case and repr(), as private-use ones do not.
_STAND_INS = range(0x20000, 0x2A6D7)
_TAKEN = re.compile(r"[\U00020000-\U0002A6D6]|\\ud8..\\ud...")
_BRACKETS = "<["
_BRACKETED = re.compile(r"([<\[][^<\[\]>\s]{1,80}[>\]])")
_THINK_TAG = re.compile(r"[<\[]/?(?:\w+:)?think[>\]]", re.IGNORECASE)


class Mask:
    def __init__(self, tokenizer: Tokenizer, given: object) -> None:
        """`given` holds every text of the prompt. No character of it is used as a placeholder."""
        self._tags = tokenizer.tags
        self._unbracketed = [text for text in tokenizer.markers if text[0] not in _BRACKETS]
        openers = sorted({*_BRACKETS, *(text[0] for text in self._unbracketed)})
        used = set(_TAKEN.findall("".join(tokenizer.markers)))
        for text in _strings(given):
            check_unicode(text)
            used.update(_TAKEN.findall(text))
        free = (c for c in map(chr, _STAND_INS) if c not in used and _escaped(c) not in used)
        self._placeholders = dict(zip(openers, free, strict=False))
        if len(self._placeholders) < len(openers):
            raise InputError("The chat uses every rare ideograph of Unicode. Leave some out.")

    def hide(self, value: Any) -> Any:
        """A copy of JSON-like data with every string masked."""
        if isinstance(value, str):
            for marker in self._unbracketed:
                value = value.replace(marker, self._placeholders[marker[0]] + marker[1:])
            for bracket in _BRACKETS:
                value = value.replace(bracket, self._placeholders[bracket])
            return value
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self.hide(item) for item in value]
            return items if isinstance(value, list) else tuple(items)
        return value

    def hide_message(self, message: Message) -> Message:
        """An earlier reply keeps its tags: the model wrote them, and templates look for them."""
        hidden: Message = self.hide(message)
        if message["role"] == "assistant":
            hidden["content"] = self._hide_reply(message["content"], thoughts=True)
        if REASONING in message:
            hidden[REASONING] = self._hide_reply(message[REASONING], thoughts=False)
        return hidden

    def restore(self, text: str) -> str:
        for opener, placeholder in self._placeholders.items():
            text = text.replace(placeholder, opener)
            text = text.replace(_escaped(placeholder), _escaped(opener))
        return text

    def _hide_reply(self, text: str, *, thoughts: bool) -> str:
        def stays(piece: str) -> bool:
            return thoughts if _THINK_TAG.fullmatch(piece) else piece in self._tags

        return "".join(each if stays(each) else self.hide(each) for each in _BRACKETED.split(text))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def _escaped(character: str) -> str:
    """The form that tojson(ensure_ascii=True) gives."""
    return json.dumps(character)[1:-1]
