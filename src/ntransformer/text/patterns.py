"""JSON Schema's regular expressions, as a grammar can keep to them and as a reply is checked."""

import re
from dataclasses import dataclass

from llguidance import regex_to_lark

MAX_CHARACTERS = 10_000
MAX_UNROLLED = 50_000
"""A backtracking matcher writes out each repetition that is required."""

ANY_TEXT = "(?s:.*)"

_TOKEN = re.compile(
    r"""(?P<set>\[\^?(?:[^\]\\]|\\.)*\])
    |(?P<look>\(\?<?[=!])
    |(?P<flags>\(\?[ims]+\))
    |(?P<group>\((?:\?(?:[ims]*:|P?<\w+>)|(?![?*])))
    |(?P<count>(?:[*+?]|\{(?P<least>[0-9]+)(?:,[0-9]*)?\})\??)
    |(?P<border>\\[bB])
    |(?P<back>\\[1-9]|\\k<(?P<name>\w+)>)
    |\\[pP]\{[\w=]+\}|\\.|[^(\[\\]""",
    re.VERBOSE | re.DOTALL,
)
_IN_SET = re.compile(r"\\.|[\[&~|]|(?<=-)-", re.DOTALL)
_RESPELT = {
    **{"{": r"\{", "}": r"\}", "]": r"\]", r"\<": "<", r"\>": ">", r"\0": r"\x00"},
    **{r"\A": "^", r"\Z": "$", r"\z": "$", "[^]": r"[\s\S]", "[]": r"[^\s\S]"},
}


@dataclass(frozen=True, slots=True)
class Pattern:
    exact: str
    """For the `regex` package, with its nested sets."""
    regular: str
    """Without what no automaton can follow, such as lookaheads, so it may match more."""
    whole: str
    """The same, to match a text from end to end."""


def read_pattern(source: str) -> Pattern:
    """Raises ValueError with what is wrong."""
    if len(source) > MAX_CHARACTERS:
        raise ValueError(f"is longer than the limit of {MAX_CHARACTERS:,} characters")
    exact: list[str] = []
    branches: list[list[str]] = [[]]
    groups: list[tuple[bool, int]] = []
    flags, hidden, size, last, at = "", False, 0, 0, 0
    while at < len(source):
        if not (match := _TOKEN.match(source, at)):
            raise ValueError(f"cannot be read from {source[at : at + 12]!r} on")
        at, text = match.end(), _RESPELT.get(match[0], match[0])
        if match["set"] and text == match[0]:
            text = f"[{_IN_SET.sub(_plain_in_set, text[1:])}"
        elif match["name"]:
            text = rf"\g<{match['name']}>"
        exact.append(text)
        kept = ANY_TEXT if match["back"] else "" if match["border"] else text
        if match["look"] or match["group"]:
            groups.append((hidden, size))
            hidden, size, kept = hidden or bool(match["look"]), 0, "(?:" if "<" in text else text
        elif text == ")":
            if not groups:
                raise ValueError("closes a group that it never opened")
            kept, last = "" if hidden else text, size + 1
            hidden, size = groups.pop()
            size += last
        elif match["count"]:
            more = last * max(int((match["least"] or "1")[:10]) - 1, text[0] == "+")
            size, last = size + more, last + more
        else:
            size, last = size + 1, 1
        if size > MAX_UNROLLED:
            raise ValueError(f"requires more than the limit of {MAX_UNROLLED:,} repetitions")
        if match["flags"] and len(exact) == 1:
            flags = text
        elif text == "|" and not groups:
            branches.append([])
        elif kept and not hidden:
            branches[-1].append(kept)
    if groups:
        raise ValueError("leaves a group open")
    return Pattern(
        regex_to_lark("".join(exact), "dw"),
        flags + "|".join(map("".join, branches)),
        regex_to_lark(flags + "|".join(map(_whole, branches)), "dw"),
    )


def escaped(text: str) -> str:
    return "".join(c if c.isascii() and c.isalnum() else rf"\U{ord(c):08x}" for c in text)


def _plain_in_set(match: re.Match[str]) -> str:
    """These are operators on sets to both matchers, and characters to JSON Schema."""
    if len(match[0]) == 1:
        return escaped(match[0])
    return r"\x08" if match[0] == r"\b" else _RESPELT.get(match[0], match[0])


def _whole(tokens: list[str]) -> str:
    before = "" if tokens[:1] == ["^"] else ANY_TEXT
    after = "" if tokens[-1:] == ["$"] else ANY_TEXT
    return before + "".join(token for token in tokens if token not in ("^", "$")) + after
