"""Prompt and template files, as editors and shells save them."""

import io
import json
import logging
import math
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from ntransformer.errors import InputError

log = logging.getLogger(__name__)

_ENCODINGS = ("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252")
"""Given every code page to choose from, the library misreads French. UTF-32 needs its mark."""

_MOST_CHAOS = 0.2
"""The library's own default limit on how little like text a reading may look."""

_HEAD_BYTES, _SAMPLE_BYTES = 4096, 1 << 20
_AS_WINDOWS = "%s is not UTF-8, so it is read as Windows-1252."
_BAD_BYTE = re.compile("[\udc80-\udcff]")
_LOOK_ALIKE = re.compile(r"(\xa0|\\u00a0)|[\u2018\u2019\u201c\u201d]|\\u201[89cd]")


def look_alikes(text: str) -> str:
    """Names what a word processor has put for plain characters, in text or in its JSON."""
    if (found := _LOOK_ALIKE.search(text)) is None:
        return ""
    kind = "no-break spaces" if found[1] else "curly quotes"
    return f"{kind}, which are kept. A model does not read them as plain ones"


def read_text(path: str | os.PathLike[str]) -> str:
    """The file's text, with no byte-order mark and with "\\n" ending its lines."""
    with _opened(path) as (file, head):
        data = head + file.read()
    encoding = _encoding(data)
    if encoding == "cp1252":
        log.warning(_AS_WINDOWS, path)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not valid UTF-8 at byte {error.start}, nor does it read as UTF-16 or "
            "Windows-1252. Save it as UTF-8."
        ) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_prompt(path: str | os.PathLike[str]) -> str:
    """Without what its author neither sees nor means the model to: blank lines around it, and
    accents that were saved as characters of their own."""
    lines = unicodedata.normalize("NFC", read_text(path)).split("\n")
    written = [number for number, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[written[0] : written[-1] + 1]) if written else ""


def read_template(path: str | os.PathLike[str]) -> str:
    """Jinja source, be it the whole file or, as Hugging Face also keeps it, a field of its JSON."""
    source: object = read_text(path)
    if re.match(r'\s*\{\s*"', str(source)):
        with suppress(ValueError, RecursionError, LookupError, TypeError):
            source = json.loads(str(source)).get("chat_template")
            if isinstance(source, list):
                source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if not isinstance(source, str) or not ("{{" in source or "{%" in source):
        raise InputError(
            f"{path} holds no chat template. Give a Jinja file, or a tokenizer_config.json that "
            'has a "chat_template".'
        )
    return source


def given_template(value: str | os.PathLike[str]) -> str:
    """Jinja source and names stand for themselves, and a file for the template in it."""
    if not isinstance(value, str):
        return read_template(value)
    if "{{" in value or "{%" in value:
        return value
    is_path = os.path.isfile(value) or "/" in value or value.endswith(".jinja")  # noqa: PTH113
    return read_template(value) if is_path else value


def read_lines(path: str | os.PathLike[str], *, warn: bool = False) -> Iterator[str]:
    """The lines of such a file, one at a time. A bad byte becomes a lone surrogate in its line.

    Only a line that has one may be Windows-1252, so that it cannot change how the others read.
    """
    with _opened(path) as (file, head):
        file.seek(0)
        wide = 0 in head  # UTF-16 and UTF-32 have a zero in each line's end.
        how = (_encoding(head), "surrogatepass") if wide else ("utf_8", "surrogateescape")
        # A short line is too little to judge by.
        of_file = cache(lambda: _encoding(os.pread(file.fileno(), _SAMPLE_BYTES, 0)))
        try:
            with io.TextIOWrapper(file, *how) as lines:
                for line in lines:
                    data = b"" if wide or not _BAD_BYTE.search(line) else line.encode(*how)
                    if data and (of_file() == "cp1252" or _encoding(data) == "cp1252"):
                        line = data.decode("cp1252", "surrogateescape")
                        if warn:
                            log.warning(_AS_WINDOWS, path)
                        warn = False
                    # Files that were joined have a mark at each seam.
                    yield line.removeprefix("\ufeff").removesuffix("\n")
        except UnicodeDecodeError:
            raise InputError(f"{path} is damaged or cut short. Save it as UTF-8.") from None


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[io.BufferedReader, bytes]]:
    """The file and its first bytes."""
    if "\0" in os.fspath(path):
        raise InputError(f"{os.fspath(path)!r:.200} is no path, since it holds a NUL character.")
    try:
        with Path(path).expanduser().open("rb") as file:
            # The head alone decides, so that a model given by mistake is not read into memory.
            head = file.read(_HEAD_BYTES)
            # So that it does not end inside a character.
            while len(head) < 2 * _HEAD_BYTES and not head[-2:].isascii() and file.peek(1):
                head += file.read(4)
            if 0 in head and "\0" in head.decode(_encoding(head), errors="replace"):
                raise InputError(
                    f"{path} is a binary file, or holds a NUL. Give a text file, saved as UTF-8."
                )
            yield file, head
    except FileNotFoundError:
        raise InputError(f"There is no file {path}. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Give a text file.") from None
    except (OSError, RuntimeError) as error:  # RuntimeError: "~name" is no user
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(f"Cannot read {path}: {reason}. Check the path and its access.") from None


def _encoding(data: bytes) -> str:
    """UTF-8 if nothing fits, so that decoding tells where it fails."""
    from charset_normalizer import CharsetMatch, from_bytes

    readings = from_bytes(
        data, cp_isolation=list(_ENCODINGS), threshold=math.inf, preemptive_behaviour=False
    )

    # Its own first choice for a short text can be Chinese, even for "?!" in UTF-8. A wrong reading
    # holds NULs or swells, so its order only breaks ties, or shows that a NUL is a stray in UTF-8.
    def rank(reading: CharsetMatch) -> tuple[bool, int]:
        is_stray = reading.encoding == "utf_8" and reading is readings.best()
        return "\0" in str(reading)[:1024] and not is_stray, len(reading.output())

    best = min(readings, key=rank, default=None)
    if best is None or (best.chaos >= _MOST_CHAOS and not best.bom and 0 not in data):
        return "utf_8"
    return best.encoding
