"""A batch's input, as JSON Lines, a table or plain text. Every row comes out as a JSON request."""

import json
import logging
import re
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ntransformer.errors import InputError
from ntransformer.jobs import tables
from ntransformer.jobs.rows import Row, read_request
from ntransformer.text.files import look_alikes, read_lines

log = logging.getLogger(__name__)

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")

HEAD_LINES, HEAD_CHARACTERS = 30, 1 << 16
"""So much of a file, and of each of those lines, tells its format."""

_WORKBOOK_MARKS = (b"PK\3\4", b"\xd0\xcf\x11\xe0")
_JSON_START = re.compile(r'\s*(\[\s*)?(\{\s*"|[\[{]\s*$)')
_REQUEST_START = re.compile(r'\s*\{.*"(prompt|messages|body)"\s*:')
_PADDED_PROMPT = re.compile(r'"prompt"\s*:\s*"(?:[^"\\]++|\\.)*+(?<= )"')


class InputFile:
    """Refuses a file with no usable row. `chat` makes each bare prompt a user's message."""

    def __init__(self, path: Path, *, chat: bool = False) -> None:
        self.path, self._chat = path, chat
        _check_kind(path)
        written = (line[:HEAD_CHARACTERS] for line in read_lines(path, warn=True) if line.strip())
        head = list(islice(written, HEAD_LINES))
        deque(written, 0)  # The file is read many times, and only this once with warnings.
        if not head:
            raise InputError(f"{path} is empty. Give a file with a prompt or a request in it.")
        suffix = path.suffix.lower()
        # JSON Lines are known under any name, as they were before there were other formats.
        self._is_json = (
            suffix in JSON_SUFFIXES
            or any(map(_REQUEST_START.match, head[: 1 if suffix in TABLE_SUFFIXES else None]))
            or (suffix != ".txt" and _JSON_START.match(head[0]) is not None)
        )
        self._separator = None
        if not self._is_json and suffix in TABLE_SUFFIXES:
            self._separator = tables.find_separator(path, head)
        elif not self._is_json:
            self._separator = tables.evident_separator(head[0])
        self.rows = self._count(head[0])

    def __iter__(self) -> Iterator[Row]:
        return (Row(n, text, fault, self._chat) for n, (text, fault) in enumerate(self._read(), 1))

    def _read(self) -> Iterable[tuple[str, str]]:
        """Each row's request, and why it cannot be answered if the file alone shows that."""
        if self._separator is not None:
            return tables.read_requests(self.path, self._separator)
        texts = (text for line in read_lines(self.path) if (text := line.strip()))
        if not self._is_json:
            texts = (json.dumps({"prompt": unicodedata.normalize("NFC", t)}) for t in texts)
        return ((text, "") for text in texts)

    def _count(self, first_line: str) -> int:
        count, first_fault, is_usable, pasted, padded = 0, "", False, "", ""
        for count, row in enumerate(self, 1):
            if not pasted and (found := look_alikes(row.text)):
                pasted = f"Row {count} has {found}."
            if not padded and _PADDED_PROMPT.search(row.text):
                padded = f"Row {count}'s prompt ends in a space. Models continue better with none."
            if not is_usable:
                fault = row.fault or (_fault_of(row.text) if self._is_json else "")
                first_fault, is_usable = first_fault or fault, not fault
        if self._is_json and _is_document(first_line.strip(), count):
            raise InputError(
                f"{self.path} is one JSON document, but a batch has an object on each line. "
                "Convert it with: jq -c '[.] | flatten(1)[]'"
            )
        if not count:
            raise InputError(f"{self.path} has a header and no rows. Put the prompts below it.")
        if not is_usable:
            raise InputError(self._why_unusable(first_line, first_fault))
        for remark in filter(None, (pasted, padded)):
            log.warning("%s", remark)
        return count

    def _why_unusable(self, first_line: str, first_fault: str) -> str:
        if not self._is_json or first_line.lstrip().startswith(("{", "[")):
            return f"{self.path} has no usable row. Row 1: {first_fault}"
        is_table = tables.evident_separator(first_line) is not None
        kind, suffix = ("CSV", ".csv") if is_table else ("plain text", ".txt")
        return (
            f"{self.path} is named as JSON Lines, but holds no request. It looks like {kind}: "
            f"if it is, rename it to end in {suffix}."
        )


def _check_kind(path: Path) -> None:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} cannot be read twice. Save the rows to a file first.")
    is_workbook = False
    # Reading its lines words such failures.
    with suppress(OSError, ValueError), path.open("rb") as file:
        is_marked = file.read(4) in _WORKBOOK_MARKS and path.suffix.lower() in TABLE_SUFFIXES
        is_workbook = is_marked or path.suffix.lower() in SPREADSHEET_SUFFIXES
    if is_workbook:
        raise InputError(
            f'{path} is a spreadsheet\'s own file. Save the sheet as "CSV UTF-8", and give that.'
        )


def _is_document(first_line: str, lines: int) -> bool:
    """Its every line would otherwise get an error of its own."""
    is_list = re.match(r"\[\s*\{", first_line) and (lines == 1 or not first_line.endswith("]"))
    return bool(is_list) or first_line in ("[", "{")


def _fault_of(text: str) -> str:
    try:
        read_request(text)
    except InputError as error:
        return str(error)
    return ""
