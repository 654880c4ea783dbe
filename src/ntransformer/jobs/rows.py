"""The rows of a batch's input, and the record that answers each."""

import re
import secrets
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ntransformer.engine.generation import Delta
from ntransformer.errors import Error, InputError, StorageError
from ntransformer.protocol.api_errors import ApiError
from ntransformer.protocol.bodies import dump_json, parse_json
from ntransformer.protocol.request_parser import CHAT, TEXT, URLS, RequestParser
from ntransformer.protocol.response_builder import ResponseBuilder
from ntransformer.text.files import read_lines

ID_PREFIX = "batch_req_"


class Row(NamedTuple):
    number: int
    """From 1. Blank lines do not count."""
    text: str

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


class Record(NamedTuple):
    """A line of the output."""

    line: bytes
    failed: bool = False
    tokens: int = 0


def read_rows(path: Path) -> Iterator[Row]:
    texts = (text for line in read_lines(path) if (text := line.strip()))
    return (Row(number, text) for number, text in enumerate(texts, 1))


def count_rows(path: Path) -> int:
    """Refuses one JSON document, whose every line would otherwise get an error of its own."""
    rows = read_rows(path)
    first = next(rows, Row(0, ""))
    count = first.number + sum(1 for _ in rows)
    is_list = re.match(r"\[\s*\{", first.text) and (count == 1 or not first.text.endswith("]"))
    if is_list or first.text in ("[", "{"):
        raise InputError(
            f"{path} is one JSON document, but a batch has an object on each line. "
            f"Convert it with: jq -c '[.] | flatten(1)[]'"
        )
    return count


class Task:
    """A row on its way to its `record`. A bad row has that from the start, and no generations."""

    def __init__(self, row: Row, parser: RequestParser) -> None:
        self._row = row
        self._custom_id: object = f"row-{row.number}"
        self._builder: ResponseBuilder | None = None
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
            body = self._builder.response()
            response = {"status_code": 200, "request_id": secrets.token_hex(12), "body": body}
            tokens = sum(len(each.result().tokens) for each in self.generations)
            self.record = Record(self._line(response, None), tokens=tokens)
        return self.record

    def _read(self) -> tuple[str, dict[str, Any]]:
        given = parse_json(self._row.text)
        if not isinstance(given, dict):
            raise InputError('A row must be a JSON object, such as {"prompt": "Hello"}.')
        named = (given[key] for key in ("custom_id", "id") if isinstance(given.get(key), str | int))
        self._custom_id = next(named, self._custom_id)
        body = given.get("body", given)
        url = given.get("url") if "body" in given else None
        if url not in (None, *URLS):
            raise InputError(f"The url {url!r:.60} is not supported. Use {', '.join(URLS)}.")
        if not isinstance(body, dict) or not (url or body.keys() & {"prompt", "messages"}):
            raise InputError('A row needs a "prompt" or "messages", by itself or in a "body".')
        return url or (CHAT if "messages" in body else TEXT), body | {"stream": False}

    def _fail(self, error: Error) -> None:
        api_error = ApiError.of(error)
        line = self._line(None, {"code": api_error.code, "message": api_error.message})
        self.record = Record(line, failed=True)

    def _line(self, response: object, error: object) -> bytes:
        name = f"{ID_PREFIX}{self._row.number}_{self._row.checksum:08x}"
        fields = {"id": name, "custom_id": self._custom_id, "response": response, "error": error}
        return dump_json(fields) + b"\n"
