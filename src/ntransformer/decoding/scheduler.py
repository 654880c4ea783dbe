"""Chooses which sequences run in each step, and how far."""

from ntransformer.cache.sequence_cache import SequenceCache
from ntransformer.decoding.sequence import Sequence
from ntransformer.decoding.step import Part
from ntransformer.program.batch import PAGE_SIZE

DUPLICATE_TOKENS = 4 * PAGE_SIZE
"""A prompt sits out a pass if another is computing it, and would spare it at least this much."""


class Scheduler:
    """Oldest first. A sequence that lacks room takes it from paused ones, then the youngest."""

    def __init__(self, cache: SequenceCache) -> None:
        self._cache = cache
        self.sequences: list[Sequence] = []
        self.preemptions = 0

    def reap(self) -> None:
        """Frees the sequences that have finished or been cancelled."""
        self._cache.roll_back()
        for sequence in [each for each in self.sequences if each.finished or each.cancelled]:
            self._cache.free(sequence.state)
            self.sequences.remove(sequence)

    def schedule(self) -> list[Part]:
        self.reap()
        cache, capacity = self._cache, self._cache.capacity
        parts: list[Part] = []
        prompts: list[Part] = []
        rows, outputs = capacity.rows, capacity.outputs
        for sequence in self.sequences:
            if sequence.allowance <= 0:
                continue
            state, wanted = sequence.state, sequence.wanted
            if arriving := not state.is_held:
                cache.match(state, wanted)
                if any(_would_repeat(sequence, part) for part in prompts):
                    cache.free(state)
                    continue
            if not self._allocate(sequence, parts, arriving):
                break
            start = state.computed
            end = min(len(sequence.tokens), start + rows, wanted + outputs)
            parts.append(part := Part(sequence, end))
            if end - start > 1:
                prompts.append(part)
            rows -= end - start
            outputs -= max(0, end - wanted)
            if not rows or not outputs or len(parts) == capacity.sequences:
                break
        return parts

    def _allocate(self, sequence: Sequence, parts: list[Part], arriving: bool) -> bool:
        # Without a page to spare for each that still grows, a newcomer would be evicted at once.
        spare = sum(_will_grow(part.sequence) for part in parts) if arriving else 0
        while not self._cache.reserve(sequence.state, spare):
            victim = self._victim({sequence, *(part.sequence for part in parts)})
            if victim is None:
                if arriving:
                    self._cache.free(sequence.state)
                return False
            self._cache.free(victim.state, will_resume=True)
            self.preemptions += 1
        return True

    def _victim(self, spared: set[Sequence]) -> Sequence | None:
        others = [each for each in self.sequences if each.state.is_held and each not in spared]
        return min(reversed(others), key=lambda other: other.allowance > 0, default=None)


def _would_repeat(sequence: Sequence, part: Part) -> bool:
    """The part may be far ahead, since not every prefix that has been computed can be resumed."""
    ours, theirs = sequence.state, part.sequence.state
    end = max(ours.computed + DUPLICATE_TOKENS, theirs.computed + 1)
    return (
        end <= min(sequence.wanted, part.end)
        and ours.reusable
        and theirs.reusable
        and ours.tokens[end - PAGE_SIZE : end] == theirs.tokens[end - PAGE_SIZE : end]
        and ours.tokens[:end] == theirs.tokens[:end]
    )


def _will_grow(sequence: Sequence) -> bool:
    """The last token is never computed."""
    return len(sequence.state.pages) * PAGE_SIZE < sequence.max_length - 1
