"""Finds the earlier places at which a sequence read as its end does."""

LONGEST_MATCH = 16
"""A longer one tells no more about what follows."""

_PLACES_TRIED = 6


class Repeats:
    """An index of single tokens and of pairs, extended only when it is asked."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._after: dict[int | tuple[int, int], list[int]] = {}
        self._indexed = 1
        self.forecast: tuple[int, int, int] | None = None
        """The best match of the last search, after the sequence's length at the time."""

    def matches(self) -> list[tuple[int, int]]:
        """(tokens that match, index of the token after them): longest first, then latest."""
        tokens, after = self._tokens, self._after
        end = len(tokens)
        for index in range(self._indexed, end):
            after.setdefault(tokens[index - 1], []).append(index)
            if index > 1:
                after.setdefault((tokens[index - 2], tokens[index - 1]), []).append(index)
        self._indexed = end
        places = (end > 1 and after.get((tokens[-2], tokens[-1]))) or after.get(tokens[-1], [])
        found = []
        for place in places[-_PLACES_TRIED:]:
            length, most = 1, min(place, LONGEST_MATCH)
            while length < most and tokens[place - 1 - length] == tokens[-1 - length]:
                length += 1
            found.append((length, place))
        found.sort(reverse=True)
        self.forecast = (end, *found[0]) if found else None
        return found
