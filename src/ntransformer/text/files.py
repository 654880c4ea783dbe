"""Prompt and template files, as editors and shells save them."""

import codecs
import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ntransformer.errors import InputError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_HEAD_BYTES = 4096


def read_text(path: str | os.PathLike[str]) -> str:
    """A UTF-8, UTF-16 or UTF-32 file, with no byte-order mark and with "\\n" ending its lines."""
    with _opened(path) as (file, head, encoding):
        data = head + file.read()
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not valid {encoding.upper()} at byte {error.start}. Save it as UTF-8."
        ) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_prompt(path: str | os.PathLike[str]) -> str:
    """Without the blank lines around it, which its author neither sees nor means the model to."""
    lines = read_text(path).split("\n")
    filled = [number for number, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[filled[0] : filled[-1] + 1]) if filled else ""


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


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """The lines of such a file, one at a time. A bad byte becomes a lone surrogate in its line."""
    with _opened(path) as (file, _, encoding):
        file.seek(0)
        errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
        try:
            with io.TextIOWrapper(file, encoding, errors) as lines:
                # Files that were joined have a mark at each seam.
                yield from (line.removeprefix("\ufeff").removesuffix("\n") for line in lines)
        except UnicodeDecodeError:
            raise InputError(f"{path} is not valid {encoding.upper()}. Save it as UTF-8.") from None


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple[io.BufferedReader, bytes, str]]:
    """The file, its first bytes and its encoding."""
    if "\0" in os.fspath(path):
        raise InputError(f"{os.fspath(path)!r:.200} is no path, since it holds a NUL character.")
    try:
        with Path(path).expanduser().open("rb") as file:
            # The head alone decides, so that a model given by mistake is not read into memory.
            head = file.read(_HEAD_BYTES)
            encoding = _encoding(head)
            if "\0" in head.decode(encoding, errors="replace"):
                raise InputError(f"{path} is a binary file. Give a text file, saved as UTF-8.")
            yield file, head, encoding
    except FileNotFoundError:
        raise InputError(f"There is no file {path}. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Give a text file.") from None
    except (OSError, RuntimeError) as error:  # RuntimeError: "~name" is no user
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(f"Cannot read {path}: {reason}. Check the path and its access.") from None


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 with no mark: the high byte of each ASCII character is zero, and UTF-8 has no zeros.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if len(head) % 2 == 0 and max(even, odd) > max(len(head) // 32, 4 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
