"""Requests from CSV with a prompt column, as spreadsheets and people save it."""

import csv
import json
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

from ntransformer.errors import InputError
from ntransformer.text.files import read_lines

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"
"""For a table of one column, whose commas are text whether or not they were quoted."""

TEXT_COLUMNS = ("custom_id", "id", "system", "prompt")
WHOLE_COLUMNS = ("max_tokens", "top_k", "seed")
REAL_COLUMNS = ("temperature", "top_p", "min_p", "repeat_penalty")

_NUMBER = re.compile(r"[-+]?(\d{1,20}([.,]\d{0,20})?|[.,]\d{1,20})(e[-+]?\d{1,2})?", re.IGNORECASE)
_THOUSANDS = re.compile(r"\d{1,3}[.,]\d{3}")


def find_separator(path: Path, head: Sequence[str]) -> str:
    """By the first of those lines that names a prompt column. Any above it are a title."""
    for line in head:
        if (separator := _separator_of(line)) is not None:
            return separator
    raise InputError(
        f'{path} has no column named "prompt". Its first line is {head[0]!r:.100}. Name the '
        "column so, or for a prompt on each line, rename the file to end in .txt."
    )


def evident_separator(line: str) -> str | None:
    """If the line is surely a header, and not a sentence that lists the word "prompt"."""
    separator = _separator_of(line)
    return separator if separator == "\t" or " " not in line.strip() else None


def read_requests(path: Path, separator: str) -> Iterator[tuple[str, str]]:
    """Each row as JSON, and what is wrong with it if anything is."""
    records = _records(path, separator)
    names = next((each for cells in records if "prompt" in (each := _names(cells))), [])
    known = [name for name in (*TEXT_COLUMNS, *WHOLE_COLUMNS, *REAL_COLUMNS) if name in names]
    if twice := [name for name in known if names.count(name) > 1]:
        raise InputError(f'{path} has two columns named "{twice[0]}". Rename one of them.')
    for cells in records:
        if not any(cells):
            continue
        found = dict(zip(names, cells, strict=False))
        request: dict[str, object] = {name: found[name] for name in known if found.get(name)}
        try:
            if any(cells[len(names) :]):
                raise InputError(
                    f"The row has {len(cells)} cells and the header {len(names)}. "
                    f"Put quotes around text that holds a {separator!r}."
                )
            request, fault = _completed(request, is_chat="system" in names), ""
        except InputError as error:
            fault = str(error)
        yield json.dumps(request), fault


def _completed(cells: dict[str, object], *, is_chat: bool) -> dict[str, object]:
    if "prompt" not in cells:
        raise InputError("The row's prompt is empty.")
    numbers = (name for name in cells if name not in TEXT_COLUMNS)
    request = cells | {name: _number(name, str(cells[name])) for name in numbers}
    if is_chat:
        turns = (("system", request.pop("system", None)), ("user", request.pop("prompt")))
        request["messages"] = [{"role": role, "content": text} for role, text in turns if text]
    return request


def _number(name: str, cell: str) -> int | float:
    """A comma is a decimal point, as much of the world writes it."""
    if not _NUMBER.fullmatch(cell):
        raise InputError(f"{name} is {cell!r:.40}, which is not a number.")
    value = Decimal(cell.replace(",", "."))
    if name in REAL_COLUMNS:
        return float(value)
    if _THOUSANDS.fullmatch(cell) or value != int(value):
        raise InputError(f"{name} is {cell!r}. Write a whole number, in digits alone.")
    return int(value)


def _separator_of(line: str) -> str | None:
    for separator in (NO_SEPARATOR, *SEPARATORS):
        with suppress(csv.Error):
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if "prompt" in _names(cells):
                return separator
    return None


def _names(cells: Iterable[str]) -> list[str]:
    return [re.sub(r"[ _-]+", "_", cell.strip().casefold()) for cell in cells]


def _records(path: Path, separator: str) -> Iterator[list[str]]:
    csv.field_size_limit(sys.maxsize)
    lines = (line + "\n" for line in read_lines(path))
    # Unless it is strict, a quote that is left open silently swallows the rows after it.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            yield [unicodedata.normalize("NFC", cell.strip()) for cell in cells]
            start = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"A cell on line {start} of {path} begins with a quote and does not end with one. "
            'Put the whole cell in quotes, and write each quote within it as "".'
        ) from None
