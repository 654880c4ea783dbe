"""Keeps one reply within a compiled grammar, token by token."""

import re
import time
from collections.abc import Callable

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from ntransformer.errors import InputError
from ntransformer.text.tokenizer import Tokenizer

MAX_BLANKS = 256
"""After a run of so much white space, more is drawn only where nothing else can be."""
MAX_FORCED_BLANKS = 4096

_CHECK_SECONDS = 2.0
_MORE_DIGITS = 32

Check = Callable[[list[int]], None]
"""Given the tokens of a reply that could end here, raises an `InputError` if it must not."""


class Guide:
    """A logits processor. `blank` marks the tokens that are only white space."""

    def __init__(
        self,
        compiled: LLMatcher,
        tokenizer: Tokenizer,
        blank: NDArray[np.bool_],
        check: Check | None,
    ) -> None:
        self._matcher, self._tokenizer, self._blank = compiled, tokenizer, blank
        self._check = check
        self._shared = True
        self._consumed = self._blanks = self._refusals = 0
        self._checking_seconds = 0.0

    def __call__(self, logits: NDArray[np.float32], drawn: list[int]) -> None:
        matcher = self._after(drawn)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise _failure(f"{reason(matcher.get_error())}. Simplify it")
        logits[np.unpackbits(bits, count=len(logits), bitorder="little") == 0] = -np.inf
        if logits.max() == -np.inf:
            raise _failure("logit_bias bans every token that can come next. Lift a ban")
        if self._check and matcher.is_accepting():
            self._judge(self._check, logits, drawn)
        if self._blanks >= MAX_BLANKS:
            blank = np.flatnonzero(self._blank)
            if not _ban(logits, blank) and self._blanks >= MAX_FORCED_BLANKS:
                raise _failure(
                    f"it requires more than {MAX_FORCED_BLANKS:,} characters of white space in a "
                    "row. Correct it"
                )

    def preview(self, drawn: list[int], guessed: list[int], tokens: list[int]) -> list[float]:
        validate = self._after(drawn).validate_tokens
        return [0.0 if validate([*guessed, token]) > len(guessed) else -np.inf for token in tokens]

    def _judge(self, check: Check, logits: NDArray[np.float32], drawn: list[int]) -> None:
        if self._checking_seconds > _CHECK_SECONDS:
            raise _failure(f"checking the reply took more than {_CHECK_SECONDS:g} s. Simplify it")
        began = time.thread_time()
        try:
            check(drawn)
        except InputError:
            # A bare number is the one value that can be whole and yet go on.
            self._refusals += 1
            in_number = drawn and self._tokenizer.piece(drawn[-1])[-1:].isdigit()
            ends = np.array(sorted(self._tokenizer.end_tokens))
            if not (in_number and self._refusals <= _MORE_DIGITS and _ban(logits, ends)):
                raise
        finally:
            self._checking_seconds += time.thread_time() - began

    def _after(self, drawn: list[int]) -> LLMatcher:
        if self._shared:
            # Not before now, so that choices which wait their turn hold no copy.
            self._matcher, self._shared = self._matcher.deep_copy(), False
        new = drawn[self._consumed :]
        self._matcher.consume_tokens(new)
        self._consumed = len(drawn)
        for token in new:
            self._blanks += len(self._tokenizer.piece(token))
            self._blanks *= bool(self._blank[token])
        return self._matcher


def reason(error: str) -> str:
    """llguidance's, without its place in our grammar or options that a client cannot set."""
    lines = error.splitlines() or [""]
    text = lines[0].rpartition("): ")[2].removeprefix("failed to compile JSON schema: ")
    if "regex parse error" in text:
        cause = next((line for line in lines if line.startswith("error: ")), "a fault")
        text = f"the pattern {lines[1].strip():.80} has {cause.removeprefix('error: ')}"
    elif re.search("NoExtension|NoBias", error[:200]):
        text = "nothing can follow what the model has written"
    return text.partition(". Enable ")[0].rstrip(".:")[:200]


def _ban(logits: NDArray[np.float32], tokens: NDArray[np.intp]) -> bool:
    """Unless that would leave none."""
    before, logits[tokens] = logits[tokens], -np.inf
    if logits.max() > -np.inf:
        return True
    logits[tokens] = before
    return False


def _failure(text: str) -> InputError:
    return InputError(f"The schema or grammar could not be kept: {text}.")
