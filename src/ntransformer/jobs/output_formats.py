"""How a record is written, as a line of JSON or a row of CSV, and how it is known again.

Both hold the record's id, whose version 1 is `_ID`. Version 1 of the CSV is its header.
"""

import codecs
import csv
import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from ntransformer.jobs.rows import ID_PREFIX, Cells, Record

HEAD_BYTES = 256
"""So many of a file's first bytes tell whether it is ours."""

_ID = re.compile(rf"{ID_PREFIX}([1-9]\d{{0,11}})_([0-9a-f]{{8}})")
_JSON_START = f'{{"id":"{ID_PREFIX}'.encode()
_CUT_ROW = re.compile(rb'("(?:[^"]++|"")*+",)*+("(?:[^"]++|"")*+("\r?)?)?')

_FORMULA = re.compile(r"[\t\r']|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_MONTH = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|"
    "oct(ober)?|nov(ember)?|dec(ember)?"
)
_VALUE = re.compile(
    rf"(?=.*\d)([\W\d]|{_MONTH}|[ap]m|(?<=\d)[et](?=[-+]?\d)){{1,400}}+|true|false|#\S+[!?a]",
    re.IGNORECASE,
)
_SHOWN_AS_IT_IS = re.compile(r"0|[1-9][0-9]{0,10}")


class Entry(NamedTuple):
    """What a record in the file says of its row."""

    row: int
    checksum: int
    model: str | None
    error: str | None

    @classmethod
    def of(cls, name: str, model: str | None, error: str | None) -> "Entry":
        if (match := _ID.fullmatch(name)) is None:
            raise ValueError(name)
        return cls(int(match[1]), int(match[2], 16), model, error)


class Format(Protocol):
    header: bytes

    def encode(self, record: Record) -> bytes: ...

    def begins(self, head: bytes) -> bool:
        """Whether a file that starts so is in this format."""

    def split(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        """The bytes of each record, and whether it is whole. Only the last may not be."""

    def is_cut(self, tail: bytes) -> bool:
        """Whether these bytes are the start of what `encode` gives, or of the header."""

    def decode(self, data: bytes) -> Entry | None:
        """None for the header or a blank line. Raises a ValueError for what is not ours."""


class JsonLines:
    header = b""

    def encode(self, record: Record) -> bytes:
        return record.line

    def begins(self, head: bytes) -> bool:
        """White space does not count, since the file may have been through jq."""
        return _JSON_START.startswith(b"".join(head.split())[: len(_JSON_START)])

    def split(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        return ((line, line.endswith(b"\n")) for line in lines)

    def is_cut(self, tail: bytes) -> bool:
        return self.begins(tail[:HEAD_BYTES])

    def decode(self, data: bytes) -> Entry | None:
        if data.isspace():
            return None
        try:
            record = json.loads(data)
            if record["error"] is not None:
                return Entry.of(record["id"], None, str(record["error"]["message"]))
            return Entry.of(record["id"], record["response"]["body"]["model"], None)
        except (LookupError, TypeError, RecursionError) as error:
            raise ValueError from error


class Csv:
    """Without the mark at its start, Excel would not read it as UTF-8."""

    header = codecs.BOM_UTF8 + ",".join(Cells._fields).encode() + b"\r\n"

    def encode(self, record: Record) -> bytes:
        writer = csv.writer(line := io.StringIO(), quoting=csv.QUOTE_ALL)
        writer.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in record.cells)
        return line.getvalue().encode(errors="backslashreplace")

    def begins(self, head: bytes) -> bool:
        first = head.partition(b"\n")[0].removeprefix(codecs.BOM_UTF8).replace(b'"', b"")
        return self.header.startswith(head) or first.split() == [",".join(Cells._fields).encode()]

    def split(self, lines: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
        held, quotes = [], 0
        for line in lines:
            held.append(line)
            quotes += line.count(b'"')
            if line.endswith(b"\n") and not quotes % 2:
                yield b"".join(held), True
                held = []
        if held:
            yield b"".join(held), False

    def is_cut(self, tail: bytes) -> bool:
        return self.header.startswith(tail) or _CUT_ROW.fullmatch(tail) is not None

    def decode(self, data: bytes) -> Entry | None:
        if not data.strip(b", \r\n") or self.begins(data[:HEAD_BYTES]):
            return None
        csv.field_size_limit(sys.maxsize)
        try:
            (values,) = csv.reader(io.StringIO(data.decode(), newline=""))
        except csv.Error as error:
            raise ValueError from error
        cells = dict(zip(Cells._fields, values, strict=True))
        model, message = (cells[name].removeprefix("'") or None for name in ("model", "error"))
        return Entry.of(cells["id"], model, message)


def as_text(cell: str) -> str:
    """With an apostrophe before it, if a spreadsheet would run it or make a number or date of it.

    One that begins with an apostrophe gets another, so dropping the first always restores it.
    """
    value = cell.strip()
    is_changed = _VALUE.fullmatch(value) and not _SHOWN_AS_IT_IS.fullmatch(value)
    return f"'{cell}" if is_changed or _FORMULA.match(cell) else cell
