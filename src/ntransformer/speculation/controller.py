"""Decides when speculating is worth trying, and bounds what it may lose when it is not."""

from collections.abc import Callable

from ntransformer.speculation.costs import AllowedLoss, Costs, MarginalCosts, distinct_sizes

HORIZON = 128
"""A budget opens with the allowance for this many tokens, or as many as were asked for."""

TRIAL_TOKENS = 256
"""Of a lone sequence, before a draft can lose its memory."""

_LEAST_RENT = 0.01
_MOST_SAVED = 24
"""Plain passes' worth of past gains that may pay for later losses."""
_BET = 1 / 3
"""Of the balance, what a round may expect to lose if all its guesses are wrong. Even a good draft
misses twice running, and must then still be solvent."""
_OVERDRAFT = 1.1
"""Plain passes that a round may risk beyond the balance: enough to time the smallest tree."""
_REPRICE_EVERY = 16
_RETIME_EVERY, _RETIME_PASSES = 128, 2
_RATE_DECAY = 0.9


class OverheadBudget:
    """The seconds that one kind of draft may still lose against plain decoding.

    It earns `share` of all decoding time, and what its rounds gain. In debt, it may not draft.

    A GPU may take twenty passes' time over a new shape of batch, which no share would pay for. That
    comes out of a `reserve` of seconds first, which only a full balance refills.
    """

    def __init__(self, share: float, reserve: float = 0.0) -> None:
        self._share = share
        self._reserve = self._full_reserve = reserve
        self._opened = False
        self._balance = 0.0
        self._advanced = 0.0

    @property
    def gains(self) -> float:
        """The part of the balance that is not owed."""
        return max(0.0, self._balance - self._advanced)

    def solvent(self, expected_seconds: float) -> bool:
        if not self._opened:
            self._opened = True
            self._balance = self._advanced = self._share * expected_seconds
        return self._balance > 0

    def allowed_loss(self, plain_seconds: float, spent: float = 0.0) -> AllowedLoss:
        """For the next round's pass, once that many seconds have gone on drafting."""
        return AllowedLoss(_BET * self._balance, self._balance + _OVERDRAFT * plain_seconds - spent)

    def earn(self, seconds: float, plain_seconds: float) -> None:
        self._advanced -= self._share * seconds
        if self._advanced < 0:
            self.settle(-self._advanced, plain_seconds)
            self._advanced = 0.0

    def settle(self, gain: float, plain_seconds: float) -> None:
        self._balance += gain
        if (surplus := self._balance - _MOST_SAVED * plain_seconds) > 0:
            self._balance -= surplus
            self._reserve = min(self._reserve + surplus, self._full_reserve)

    def set_up(self, seconds: float) -> None:
        covered = min(seconds, self._reserve)
        self._reserve -= covered
        self._balance -= seconds - covered

    def invest(self, seconds: float) -> None:
        """A cost that is sunk, so it must not stop a draft that pays. It holds back earnings."""
        self._advanced += seconds


class Rent:
    """What a draft's memory costs: the `share` of a plain pass that weights there would save.

    It cannot come back, so all its rounds count, and not only those of one hard stretch of text.
    """

    def __init__(self, share: float, give_back: Callable[[], None]) -> None:
        self._share, self.give_back = share, give_back
        self._tokens, self._balance = 0.0, 0.0

    @property
    def is_unpaid(self) -> bool:
        return self._share > _LEAST_RENT and self._tokens >= TRIAL_TOKENS and self._balance < 0

    def charge(self, tokens: float, plain_seconds: float, gain: float) -> None:
        self._tokens += tokens
        self._balance += gain - self._share * tokens * plain_seconds


class PassTimer:
    """How fast one number of sequences decodes, with trees of each size and with none."""

    def __init__(self, sequences: int, most_rows: int, predict: Callable[[int], float]) -> None:
        self._costs = Costs(distinct_sizes(sequences, most_rows, predict), predict)
        self._sequences = sequences
        self._tokens = self._seconds = 0.0
        self._prices: MarginalCosts | None = None
        self._age = 0
        self._since_plain = 0
        self._plain_due = 0

    @property
    def plain_seconds(self) -> float | None:
        return self._costs.seconds()[0] if self._costs.known else None

    def prices(self) -> MarginalCosts | None:
        """None when a plain pass is due, since every other cost is judged against it."""
        if self._plain_due:
            return None
        if self._prices is None and self._costs.known:
            seconds, rate = self._costs.seconds(), self._tokens / self._seconds
            worst = self._costs.at_worst(seconds)
            self._prices, self._age = MarginalCosts(self._costs.sizes, seconds, worst, rate), 0
        return self._prices

    def record(self, rows: int, pass_seconds: float, tokens: int, seconds: float) -> None:
        """`seconds` is the whole round's, with its drafting."""
        self._costs.record(rows, pass_seconds)
        self._tokens = self._tokens * _RATE_DECAY + tokens
        self._seconds = self._seconds * _RATE_DECAY + seconds
        self._age += 1
        if rows == self._sequences:
            self._since_plain, self._plain_due = 0, max(0, self._plain_due - 1)
        else:
            self._since_plain += 1
            if self._since_plain == _RETIME_EVERY:
                self._plain_due = _RETIME_PASSES
        if self._since_plain or self._age >= _REPRICE_EVERY:
            self._prices = None
