"""From llama.cpp's GBNF to llguidance's Lark.

llguidance has a converter, but its result can allow less than the grammar does: its lexemes are
greedy, so that `[a-z]+ "ing"` never ends. It also knows no tokens, and misreads `\\u00e9`. Here a
grammar with no recursion is one lexeme, and any other is parsed a character at a time.
"""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from ntransformer.errors import InputError
from ntransformer.text.patterns import escaped
from ntransformer.text.tokenizer import Tokenizer, check_unicode

MAX_CHARACTERS = 1_000_000
MAX_REPEATS = 100_000

_TOKEN = re.compile(
    r"""(?P<blank>[ \t]+|\#[^\r\n]*)
    |(?P<newline>\r\n?|\n)
    |(?P<head>[A-Za-z0-9_-]++)[ \t]*::=
    |(?P<name>[A-Za-z0-9_-]+)
    |"(?P<text>(?:[^"\\]|\\.)*+)"
    |\[(?P<set>(?:[^\]\\]|\\.)*+)\]
    |(?P<token>!?<[^>]*+>)
    |(?P<repeat>[*+?]|\{\s*(?P<least>[0-9]{1,18})\s*(?P<comma>,\s*(?P<most>[0-9]{0,18})\s*)?\})
    |(?P<mark>[()|.])""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n", **{c: c for c in '\\"[]-'}}
_IDS = re.compile(r"<\[([0-9]{1,10}(?:-[0-9]{1,10})?(?:,[0-9]{1,10}(?:-[0-9]{1,10})?)*)\]>")


class _Item(NamedTuple):
    kind: str
    """One of "rule", "text", "set" and "token". The last two are already in Lark."""
    value: str
    repeat: str = ""


_Options = list[list[_Item]]


def gbnf_to_lark(source: str, tokenizer: Tokenizer) -> str:
    if len(source) > MAX_CHARACTERS:
        raise _refusal(f"it is longer than the limit of {MAX_CHARACTERS:,} characters")
    check_unicode(source)
    rules = _used(_Parser(tokenizer).parse(source))
    names = {name: f"r{number}" for number, name in enumerate(rules)}
    if is_lexeme := _is_regular(rules):
        names = {name: short.upper() for name, short in names.items()}

    def spell(item: _Item) -> str:
        if item.kind != "text":
            return (names[item.value] if item.kind == "rule" else item.value) + item.repeat
        pieces = [item.value] if is_lexeme else list(item.value)
        return f"({' '.join(f'/{escaped(piece)}/' for piece in pieces)}){item.repeat}"

    lines = [f"start: {names['root']}"]
    for name, options in rules.items():
        spelt = (" ".join(map(spell, option)) or '""' for option in options)
        lines.append(f"{names[name]}: {' | '.join(spelt)}")
    return "\n".join(lines)


class _Parser:
    """Each group becomes a rule, so nothing nests."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: dict[str, _Options] = {}
        self._open: list[_Options] = []
        self._goes_on = False

    def parse(self, source: str) -> dict[str, _Options]:
        at = int(source.startswith("\ufeff"))
        while at < len(source):
            try:
                if not (match := _TOKEN.match(source, at)):
                    raise ValueError("cannot be read")
                self._take(match)
            except ValueError as error:
                line = source.count("\n", 0, at) + 1
                raise _refusal(f"in line {line}, {source[at : at + 20]!r} {error}") from None
            at = match.end()
        if len(self._open) > 1:
            raise _refusal("a ( is never closed")
        return self._rules

    def _take(self, match: re.Match[str]) -> None:
        if match["blank"] or match["newline"]:
            if match["newline"] and len(self._open) == 1 and not self._goes_on:
                self._open.clear()
            return
        self._goes_on = bool(match["head"]) or match["mark"] == "|"
        if match["head"]:
            if self._open:
                raise ValueError("begins a rule before the last has ended")
            self._open.append([[]])
            self._rules[match["head"]] = self._open[0]
        elif not self._open:
            raise ValueError("should begin a rule, as in root ::= ...")
        elif match["mark"] == "(":
            self._open.append([[]])
        elif match["mark"] == "|":
            self._open[-1].append([])
        else:
            item = self._item(match)
            self._open[-1][-1].append(item)

    def _item(self, match: re.Match[str]) -> _Item:
        if match["name"]:
            return _Item("rule", match["name"])
        if match["text"] is not None:
            return self._text("".join(map(_character, _CHARACTER.findall(match["text"]))))
        if match["set"] is not None:
            return _Item("set", _set(match["set"]))
        if match["token"]:
            return _Item("token", self._tokens(match["token"]))
        if match["repeat"]:
            if not self._open[-1][-1]:
                raise ValueError("repeats nothing")
            last = self._open[-1][-1].pop()
            if not (repeat := _repeat(match)):
                return self._group([[]])
            return (self._group([[last]]) if last.repeat else last)._replace(repeat=repeat)
        if match["mark"] == ".":
            return _Item("set", "/(?s:.)/")
        if len(self._open) == 1:
            raise ValueError("closes a group that was never opened")
        return self._group(self._open.pop())

    def _group(self, options: _Options) -> _Item:
        name = f"({len(self._rules)})"
        self._rules[name] = options
        return _Item("rule", name)

    def _text(self, text: str) -> _Item:
        """A tag such as <think> has a token of its own, which no text in a grammar matches."""
        if not text:
            return self._group([[]])
        spelt = _Item("text", text)
        if "<" not in text and "[" not in text:
            return spelt
        parts = self._tokenizer.split_markers(text)
        if not any(isinstance(part, int) and self._tokenizer.piece(part) for part in parts):
            return spelt
        items = [
            _Item("token", f"<[{p}]>") if isinstance(p, int) else _Item("text", p) for p in parts
        ]
        return self._group([items, [spelt]])

    def _tokens(self, text: str) -> str:
        negation, text = "^" * text.startswith("!"), text.removeprefix("!")
        if listed := _IDS.fullmatch(text):
            if max(map(int, re.findall("[0-9]+", text))) >= self._tokenizer.size:
                raise ValueError(f"is past the last token, {self._tokenizer.size - 1}")
            return f"<[{negation}{listed[1]}]>"
        tokens = self._tokenizer.encode(text, add_bos=False, special=True)
        if len(tokens) != 1:
            raise ValueError("is not one token of this model")
        return f"<[{negation}{tokens[0]}]>"


def _character(text: str) -> str:
    if len(text) == 1:
        return text
    if len(text) == 2 and text[1] in _ESCAPES:
        return _ESCAPES[text[1]]
    if len(text) == 2 or (code := int(text[2:], 16)) > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        raise ValueError(f"has the unknown escape {text}")
    return chr(code)


def _set(text: str) -> str:
    negation = "^" * text.startswith("^")
    characters, ranges, at = _CHARACTER.findall(text[len(negation) :]), "", 0
    if not characters:
        raise ValueError("is an empty set")
    while at < len(characters):
        is_range = at + 2 < len(characters) and characters[at + 1] == "-"
        ends = list(map(_character, characters[at : at + 1 + 2 * is_range : 2]))
        if ends[0] > ends[-1]:
            raise ValueError("has a range that runs backwards")
        ranges += "-".join(map(escaped, ends))
        at += 1 + 2 * is_range
    return f"/[{negation}{ranges}]/"


def _repeat(match: re.Match[str]) -> str:
    """Nothing, for no times at all."""
    if not match["least"]:
        return match["repeat"]
    least = int(match["least"])
    most = int(match["most"]) if match["most"] else None if match["comma"] else least
    if max(least, most or 0) > MAX_REPEATS:
        raise ValueError(f"is past the limit of {MAX_REPEATS:,} repetitions")
    if most is not None and most < least:
        raise ValueError("has its bounds backwards")
    return "" if most == 0 else f"{{{least},{'' if most is None else most}}}"


def _items(options: _Options, kind: str) -> Iterator[str]:
    return (item.value for option in options for item in option if item.kind == kind)


def _used(rules: dict[str, _Options]) -> dict[str, _Options]:
    used: dict[str, _Options] = {}
    waiting = ["root"]
    while waiting:
        if (name := waiting.pop()) not in rules:
            raise _refusal(f"it has no rule named {name:.100}")
        if name not in used:
            used[name] = rules[name]
            waiting += _items(rules[name], "rule")
    return used


def _is_regular(rules: dict[str, _Options]) -> bool:
    try:
        TopologicalSorter({name: set(_items(rules[name], "rule")) for name in rules}).prepare()
    except CycleError:
        return False
    return not any(any(_items(options, "token")) for options in rules.values())


def _refusal(reason: str) -> InputError:
    return InputError(f"The grammar cannot be used: {reason}. Correct its GBNF.")
