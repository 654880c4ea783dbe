"""The order in which owners get places, when there is not room for all of them."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from ntransformer.decoding.shares import Predict
from ntransformer.decoding.step import Part

TURN = 256
"""Passes that an owner may run while others of its size wait."""

PATIENCE = 64
"""An owner that has lost the time of so many one-row passes is left alone until that is made up."""

SHORTER = 4
"""A sequence goes ahead of one that is so many times as long, which it can cost only little."""

_TOKENS_A_PASS = 4
"""A turn is a pass long for so many tokens that ending it might have computed again."""

Lengths = Mapping[Hashable, int]
"""The tokens of some owners' first sequences, in the owners' order."""


@dataclass(slots=True)
class _Account:
    passes: int = 0
    """Of its turn so far."""
    lost: float = 0.0
    """To waiting and to computing again, in one-row passes."""
    is_owed: bool = False


class Turns:
    """First come, first served, but a short request does not wait for a long one, and nobody
    waits for ever: whoever goes ahead has a turn that ends, and whoever gives way is repaid."""

    def __init__(self, predict: Predict, most_rows: int) -> None:
        self._predict, self._most_rows = predict, most_rows
        self._accounts: dict[Hashable, _Account] = {}

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._accounts)

    def keep(self, owners: Iterable[Hashable]) -> None:
        """New ones join at the back, and those not named leave."""
        present = dict.fromkeys(owners)
        if present.keys() != self._accounts.keys():
            kept = {owner: each for owner, each in self._accounts.items() if owner in present}
            self._accounts = kept | {owner: _Account() for owner in present if owner not in kept}

    def give_way(self, running: Lengths, waiting: Lengths) -> bool:
        """Moves one that runs behind one that waits, if any has to."""
        accounts, order = self._accounts, list(self._accounts)
        place = {owner: index for index, owner in enumerate(order)}
        movable = [owner for owner in running if not accounts[owner].is_owed]
        first, shortest = next(iter(waiting)), min(waiting, key=waiting.__getitem__)

        def has_had_turn(owner: Hashable) -> bool:
            turn = max(TURN, min(running[owner], waiting[first]) // _TOKENS_A_PASS)
            return place[owner] < place[first] and accounts[owner].passes >= turn

        def is_long(owner: Hashable) -> bool:
            return place[owner] < place[shortest] and running[owner] >= SHORTER * waiting[shortest]

        if served := list(filter(has_had_turn, movable)):
            order.append(order.pop(place[served[0]]))
            accounts[served[0]].passes = 0
        elif long := list(filter(is_long, movable)):
            # Behind those that run, which keep their room, and ahead of those that wait for its.
            at = max(place[long[-1]], place[first] - 1)
            order.remove(shortest)
            order.remove(long[-1])
            order[at:at] = shortest, long[-1]
        else:
            return False
        self._accounts = {owner: accounts[owner] for owner in order}
        return True

    def count(self, running: Lengths, waiting: Lengths, parts: list[Part]) -> None:
        """Of the step that is about to run. Passes that an owner has to itself are free."""
        if len(self._accounts) == 1 and not any(each.lost for each in self._accounts.values()):
            return
        time = self._passes(sum(part.rows for part in parts))
        for owner in running:
            account = self._accounts[owner]
            account.passes += 1
            account.lost = max(0.0, account.lost - time)
            account.is_owed &= account.lost > 0
        for owner in waiting:
            account = self._accounts[owner]
            # Without a limit, long waits would make for long turns, and those for longer waits.
            account.lost = max(account.lost, min(TURN, account.lost + time))
            account.is_owed |= account.lost >= PATIENCE

    def make_up(self, owner: Hashable, tokens: int) -> None:
        """For tokens that it must compute again: the time of that, and as much of new work."""
        account, rows = self._accounts[owner], min(tokens, self._most_rows)
        account.lost += 2 * self._passes(rows) * tokens / rows
        account.is_owed |= account.lost >= PATIENCE

    def _passes(self, rows: int) -> float:
        one = self._predict(1, 0, 1)
        return self._predict(max(1, rows), 0, 1) / one if one else 1.0
