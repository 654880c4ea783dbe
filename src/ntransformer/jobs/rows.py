"""The rows of a batch's input, and the record that answers each."""

import re
import secrets
import unicodedata
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from ntransformer.engine.generation import Delta
from ntransformer.errors import Error, InputError, StorageError
from ntransformer.protocol.api_errors import ApiError
from ntransformer.protocol.bodies import Json, dump_json, parse_json
from ntransformer.protocol.request_parser import CHAT, TEXT, URLS, RequestParser
from ntransformer.protocol.response_builder import ResponseBuilder

ID_PREFIX = "batch_req_"

LONGEST_COPY = 32_000
"""Of a prompt beside its answer. A spreadsheet's cell holds little more."""

_ESCAPE = re.compile(r"(\\u....|\\.)")


class Row(NamedTuple):
    number: int
    """From 1. Blank lines do not count."""
    text: str
    """The request, as JSON."""
    fault: str = ""
    """Why it cannot be answered, if a table's cells show that."""
    is_chat: bool = False
    """A bare prompt is a user's message."""

    @property
    def checksum(self) -> int:
        """Never 0."""
        return zlib.crc32(self.text.encode(errors="surrogatepass")) or 1

    def has_checksum(self, checksum: int) -> bool:
        """Release 0.1.0 read a row in Windows-1252 as bad UTF-8, and answered it with an error."""
        if checksum == self.checksum:
            return True
        misread = self.text.encode("cp1252", "replace").decode(errors="surrogateescape")
        return not self.text.isascii() and checksum == self._replace(text=misread).checksum


class Cells(NamedTuple):
    """A record as a table has it. For a row with several answers, theirs hold a JSON list."""

    row: int
    custom_id: str
    prompt: str
    text: str = ""
    reasoning: str = ""
    tool_calls: str = ""
    finish_reason: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    error: str = ""
    model: str = ""
    id: str = ""


class Record(NamedTuple):
    line: bytes
    cells: Cells


def read_request(text: str) -> tuple[str, Json]:
    """The URL and the body."""
    return _request(_parse(text))


class Task:
    """A row on its way to its `record`. A bad row has that from the start, and no generations."""

    def __init__(self, row: Row, parser: RequestParser) -> None:
        self._row = row
        self._custom_id: object = f"row-{row.number}"
        self._builder: ResponseBuilder | None = None
        self._prompt = ""
        self.record: Record | None = None
        try:
            url, body = self._read()
            # Rows that are alike get different samples, and a second run gets the same ones.
            self._builder = parser.begin(url, body, seed=row.number)
        except Error as error:
            self._fail(error)
        self.generations = self._builder.generations if self._builder else []

    def absorb(self, delta: Delta) -> Record | None:
        """The record, once: from the delta that completes it."""
        if self.record is not None or self._builder is None:
            return None
        try:
            self._builder.absorb(delta)
        except (InputError, StorageError) as error:  # the second: its prompt could not be saved
            self._builder.cancel()
            self._fail(error)
            return self.record
        if self._builder.done:
            self._succeed(self._builder.response())
        return self.record

    def _read(self) -> tuple[str, Json]:
        given = _parse(self._row.text)
        named = (given[key] for key in ("custom_id", "id") if isinstance(given.get(key), str | int))
        self._custom_id = next(named, self._custom_id)
        self._prompt = _last_text(given)[:LONGEST_COPY]
        if self._row.fault:
            raise InputError(self._row.fault)
        url, body = _request(given)
        if self._row.is_chat and "body" not in given and url == TEXT:
            return CHAT, body | {"messages": [{"role": "user", "content": body["prompt"]}]}
        return url, body

    def _succeed(self, body: Json) -> None:
        results = [generation.result() for generation in self.generations]
        calls = [
            [{"name": c.name, "arguments": c.arguments} for c in r.tool_calls] for r in results
        ]
        usage = body["usage"]
        self._finish(
            {"status_code": 200, "request_id": secrets.token_hex(12), "body": body},
            None,
            text=_cell([result.text for result in results]),
            reasoning=_cell([result.reasoning for result in results]),
            tool_calls=_cell(calls),
            finish_reason=_cell([result.finish_reason for result in results]),
            prompt_tokens=usage.get("prompt_tokens", results[0].stats.prompt_tokens),
            completion_tokens=sum(len(result.tokens) for result in results),
            model=body["model"],
        )

    def _fail(self, error: Error) -> None:
        told = ApiError.of(error)
        self._finish(None, {"code": told.code, "message": told.message}, error=told.message)

    def _finish(self, response: object, failure: object, **cells: Any) -> None:
        row, custom_id = self._row, self._custom_id
        name = f"{ID_PREFIX}{row.number}_{row.checksum:08x}"
        fields = {"id": name, "custom_id": custom_id, "response": response, "error": failure}
        table = Cells(row.number, str(custom_id), self._prompt, id=name, **cells)
        self.record = Record(dump_json(fields) + b"\n", table)


def _parse(text: str) -> Json:
    """Accents that were saved as characters of their own are joined. Escapes stay as they are."""
    if not unicodedata.is_normalized("NFC", text):
        text = "".join(unicodedata.normalize("NFC", part) for part in _ESCAPE.split(text))
    given = parse_json(text)
    if not isinstance(given, dict):
        raise InputError('A row must be a JSON object, such as {"prompt": "Hello"}.')
    return given


def _request(given: Json) -> tuple[str, Json]:
    body = given.get("body", given)
    url = given.get("url") if "body" in given else None
    if url not in (None, *URLS):
        raise InputError(f"The url {url!r:.60} is not supported. Use {', '.join(URLS)}.")
    if not isinstance(body, dict) or not (url or body.keys() & {"prompt", "messages"}):
        raise InputError('A row needs a "prompt" or "messages", by itself or in a "body".')
    return url or (CHAT if "messages" in body else TEXT), body | {"stream": False}


def _last_text(part: object) -> str:
    """Of a request in any dialect: its prompt, or what its last message says."""
    if isinstance(part, list):
        return _last_text(part[-1]) if part else ""
    if isinstance(part, dict):
        keys = ("body", "messages", "prompt", "input", "content", "text")
        return _last_text(next((part[key] for key in keys if key in part), None))
    return part if isinstance(part, str) else ""


def _cell(answers: Sequence[object]) -> str:
    if not any(answers):
        return ""
    value = answers[0] if len(answers) == 1 else answers
    return value if isinstance(value, str) else dump_json(value).decode()
