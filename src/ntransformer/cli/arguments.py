"""Reads a command line before click does, and puts llama.cpp's flags into our words.

Click would take `-ngl` for `-n gl`. Our own flags always come first, and a value is never changed
into a flag.
"""

import os
import re
import secrets
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import click

from ntransformer.cli import llama_flags, slips
from ntransformer.cli.llama_flags import Foreign

_ON_OR_OFF = ("on", "off", "auto", "0", "1")


class Translation(NamedTuple):
    words: list[str]
    warnings: list[str]


@dataclass(slots=True)
class _Given:
    typed: str
    """The flag as the user spelt it, or a word that is no flag."""
    value: str | None = None
    flag: click.Option | Foreign | None = None


def translate(
    command: click.Command, words: Sequence[str], commands: Sequence[click.Command]
) -> Translation:
    """`commands` are all that there are, to say which of them has a flag that this one lacks."""
    if isinstance(command, click.Group) and words and words[0] in command.commands:
        rest = translate(command.commands[words[0]], words[1:], commands)
        return Translation([words[0], *rest.words], rest.warnings)
    line = _Line(command, commands)
    given = list(_split(words, line.own, command.name))
    line.settle_pairs(given)
    for each in given:
        line.add(each)
    return line.finish()


def _options(command: click.Command) -> dict[str, click.Option]:
    options = [click.Option(["-h", "--help"], is_flag=True), *command.params]
    return {name: each for each in options if isinstance(each, click.Option) for name in each.opts}


def _split(
    words: Sequence[str], own: dict[str, click.Option], name: str | None
) -> Iterator[_Given]:
    """Each flag with its value, which is never taken for a flag."""
    rest, foreign = deque(words), llama_flags.table(name)
    while rest:
        word = rest.popleft()
        if word == "--":
            yield from map(_Given, [word, *rest])
            return
        typed, value = word, None
        if word.startswith("--"):
            typed, equals, after = word.partition("=")
            typed, value = typed.replace("_", "-"), after if equals else None
        flag = own.get(typed) or foreign.get(typed)
        if re.match(r"-[^-].", word, re.S) and (flag is None or _is_attached(word, own, words)):
            *switches, last = _letters(word, own)
            yield from switches
            typed, value, flag = last.typed, last.value, last.flag
        if flag is None:
            yield _Given(word)
            continue
        if value is None and _takes_next(flag, rest):
            if not rest:
                raise click.UsageError(f"Option {typed!r} requires an argument.")
            value = rest.popleft()
        yield _Given(typed, value, flag)


def _takes_next(flag: click.Option | Foreign, rest: deque[str]) -> bool:
    if isinstance(flag, click.Option):
        return not (flag.is_flag or flag.count)
    return flag.takes == "value" or (flag.takes == "on or off" and [*rest, ""][0] in _ON_OR_OFF)


def _is_attached(word: str, own: dict[str, click.Option], words: Sequence[str]) -> bool:
    """Whether a flag of llama.cpp's, such as -fa, is rather our -f and the file "a"."""
    letter = word[:2]
    if letter == "-o" and letter in own:
        return not any(re.match(r"-o$|--output\b", each) for each in words)
    return letter in ("-f", "-m") and letter in own and os.path.exists(word[2:])  # noqa: PTH110


def _letters(word: str, own: dict[str, click.Option]) -> Iterator[_Given]:
    """Several switches in one word, of which the last may have its value attached."""
    for at, letter in enumerate(word[1:], 2):
        flag, value = own.get(f"-{letter}"), word[at:]
        numeric = flag is not None and flag.type.name.startswith(("integer", "float"))
        if flag is None or letter == "h" or (numeric and value[:1].isalpha()):
            raise click.NoSuchOption(word)
        if not flag.is_flag:
            yield _Given(f"-{letter}", value or None, flag)
            return
        yield _Given(f"-{letter}", None, flag)


class _Line:
    def __init__(self, command: click.Command, commands: Sequence[click.Command]) -> None:
        self.own, self._commands = _options(command), commands
        self._words: list[str] = []
        self._warnings: list[str] = []
        self._ignored: dict[str, list[str]] = {}
        self._refused: dict[str, list[str]] = {}
        """Both list the flags by the advice that they get."""

    def settle_pairs(self, given: list[_Given]) -> None:
        """The flags whose meaning depends on another."""

        def find(*names: str) -> _Given | None:
            return next((g for g in reversed(given) if g.flag and g.typed in names), None)

        repo, file = find("-hf", "-hfr", "--hf-repo"), find("-hff", "--hf-file")
        if repo and file:
            repo.value = f"{str(repo.value).partition(':')[0]}:{file.value}"
            given.remove(file)

        keys, values = find("-ctk", "--cache-type-k"), find("-ctv", "--cache-type-v")
        if keys and values and keys.value != values.value:
            raise click.UsageError("K and V have one type here. Give --kv-type f16 or q8_0.")
        if (one := keys or values) and not (keys and values) and one.value != "f16":
            self._warnings.append(f"{one.typed} is taken as --kv-type, which sets both K and V.")

        # Beside --temp, a count after -t cannot be the temperature.
        t = find("-t") if find("--temp") or "-t" not in self.own else None
        if t and str(t.value).removeprefix("-").isdecimal():
            t.flag = llama_flags.table(None)["-t"]
            self._warnings.append(
                f"-t {t.value} is taken as --threads {t.value}. Write that, since our -t is the "
                "temperature."
            )

        # Our --seed -1 is a seed like any other. A server draws one for each request by itself.
        if (seed := find("-s")) and seed.value == "-1":
            seed.value = str(secrets.randbits(32))
            if "--port" in self.own:
                given.remove(seed)

    def add(self, given: _Given) -> None:
        if isinstance(given.flag, Foreign):
            self._add_foreign(given.typed, given.value, given.flag)
        elif given.flag is None:
            self._words.append(given.typed)
        else:
            self._add_own(given.typed, given.value, given.flag)

    def finish(self) -> Translation:
        if self._refused:
            raise click.UsageError(" ".join(_sentences(self._refused, "not supported here")))
        return Translation(self._words, [*self._warnings, *_sentences(self._ignored, "ignored")])

    def _add_own(self, typed: str, value: str | None, flag: click.Option) -> None:
        name = max(flag.opts, key=len)
        if value is None:
            self._words.append(name)
            return
        if warning := slips.warning(name, typed, value):
            self._warnings.append(warning)
        # A test of endless length could not be timed.
        if name != "--n-tokens" or "--repeat" not in self.own:
            value = llama_flags.values().get((name, value), value)
        if value is not None:
            self._words += [f"{name}={value}"] if flag.is_flag else [name, value]

    def _add_foreign(self, typed: str, value: str | None, row: Foreign) -> None:
        case = _plain("on" if value is None else value)
        words = row.cases.get(case, row.ours).split()
        lacking = [word for word in words if word.startswith("--") and word not in self.own]
        if (words or case in row.cases) and not lacking:
            for word, after in zip(words, [*words[1:], "--"], strict=False):
                if word.startswith("--"):
                    filled = None if after.startswith("--") else after.format(value)
                    self._add_own(word, filled, self.own[word])
        elif not {case, "*"} & set(row.usual.split()):
            advice = row.advice or self._elsewhere(typed, lacking[-1])
            (self._ignored if row.tuning else self._refused).setdefault(advice, []).append(typed)

    def _elsewhere(self, typed: str, ours: str) -> str:
        having = [each.name or "" for each in self._commands if ours in _options(each)]
        names = _listed(["plain generation" if name == "generate" else name for name in having])
        return f"It is for {names}." if typed == ours else f"It is {ours}, which is for {names}."


def _plain(value: str) -> str:
    try:
        return f"{float(value):g}"
    except ValueError:
        return value


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _sentences(flags_by_advice: dict[str, list[str]], verdict: str) -> Iterator[str]:
    for advice, flags in flags_by_advice.items():
        names = list(dict.fromkeys(flags))
        yield f"llama.cpp's {_listed(names)} {'are' if names[1:] else 'is'} {verdict}. {advice}"
