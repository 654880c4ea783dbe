"""The JSON of requests and responses, and the limits on its shape."""

import json
import sys
from typing import Any

import numpy as np

from ntransformer.errors import InputError

Json = dict[str, Any]

MOST_NESTING = 150
MOST_CONTAINERS = 250_000
"""Objects and arrays. The parser holds the interpreter's lock for as long as it makes them."""

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_FINITE = {"NaN": None, "Infinity": sys.float_info.max, "-Infinity": -sys.float_info.max}


def parse_json(body: str | bytes) -> object:
    try:
        text = body
        if isinstance(text, bytes):
            text = text.decode(json.detect_encoding(text), "surrogatepass")
        _check_shape(text)
        return json.loads(text)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"The request is not valid JSON: {error}.") from None


def dump_json(value: object) -> bytes:
    """Strict, and on one line for any reader. Half a surrogate pair comes out as its escape."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        return dump_json(json.loads(json.dumps(value), parse_constant=_FINITE.get))
    for newline in "\x85\u2028\u2029":
        text = text.replace(newline, f"\\u{ord(newline):04x}")
    return text.encode(errors="backslashreplace")


def _check_shape(text: str) -> None:
    """Counts the brackets that lie outside strings, and builds nothing."""
    if text.count("[") + text.count("{") <= MOST_NESTING:
        return
    data = text.encode(errors="replace").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(data.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~(quotes | np.logical_xor.accumulate(quotes))]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    first = opens[: 2 * MOST_CONTAINERS]
    if np.cumsum(np.where(first, 1, -1)).max(initial=0) > MOST_NESTING:
        raise InputError(f"The JSON is nested too deeply: over {MOST_NESTING} levels. Flatten it.")
    if np.count_nonzero(opens) > MOST_CONTAINERS:
        raise InputError(f"The JSON has over {MOST_CONTAINERS:,} objects and arrays. Send fewer.")
