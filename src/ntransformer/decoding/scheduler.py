"""Chooses which sequences run in each step, and finds them room."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import zip_longest

from ntransformer.cache.sequence_cache import SequenceCache
from ntransformer.decoding.crowd import Crowd
from ntransformer.decoding.sequence import Sequence
from ntransformer.decoding.shares import Predict, share_out
from ntransformer.decoding.step import Part
from ntransformer.decoding.turns import Turns
from ntransformer.program.batch import PAGE_SIZE, pages_for

DUPLICATE_TOKENS = 4 * PAGE_SIZE
"""A prompt sits out a pass if another is computing it, and would spare it at least this much."""

Recall = Callable[[Sequence], Callable[[SequenceCache], None] | None]
"""What caches a sequence's prompt, if more of it is stored elsewhere than has been matched."""


@dataclass(slots=True, eq=False)
class _Claim:
    """What one owner asks of a step. Its parts are as long as if it had the step to itself."""

    owner: Hashable
    rows: int
    outputs: int
    sequences: list[Sequence] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    eldest: Sequence | None = None
    """The oldest choice of the prompt that was looked at last."""
    follows: bool = False
    """It sits out because its prompt is being computed."""
    lacks_room: bool = False


_Order = list[tuple[int, _Claim, Sequence]]
"""Sequences, each after its rank among its owner's."""


class Scheduler:
    """Every owner's first sequence comes before any owner's second, and so on.

    A sequence that lacks room takes it from paused ones, then from the last in that order. So a
    lone owner's run oldest first, and the first of all can always finish.
    """

    def __init__(self, cache: SequenceCache, predict: Predict) -> None:
        self._cache, self._predict = cache, predict
        self._turns = Turns(predict, cache.capacity.rows)
        self.sequences: list[Sequence] = []
        self.preemptions = 0
        self.recalls: list[Recall] = []

    def reap(self) -> None:
        """Frees the sequences that have finished or been cancelled."""
        self._cache.roll_back()
        if over := {each: None for each in self.sequences if each.finished or each.cancelled}:
            for sequence in over:
                self._cache.free(sequence.state)
            self.sequences = [each for each in self.sequences if each not in over]

    def schedule(self) -> list[Part]:
        self.reap()
        self._turns.keep([sequence.owner for sequence in self.sequences])
        if len(self.sequences) == 1 and self._decodes_on(lone := self.sequences[0]):
            # The GPU idles between steps, and a lone sequence has nobody to share with.
            parts = [Part(lone, length := len(lone.tokens))]
            self._turns.count({lone.owner: length}, {}, parts)
            return parts
        claims = self._place()
        running, waiting = _by_fate(claims)
        if waiting and self._turns.give_way(running, waiting):
            claims = self._place()
            running, waiting = _by_fate(claims)
        wanted = [claim.parts for claim in claims if claim.parts]
        parts = share_out(wanted, self._cache.capacity, self._predict)
        self._turns.count(running, waiting, parts)
        return parts

    def _decodes_on(self, sequence: Sequence) -> bool:
        state = sequence.state
        is_due = sequence.allowance > 0 and state.is_held and sequence.is_decoding
        return is_due and self._cache.reserve(state)

    def _place(self) -> list[_Claim]:
        capacity = self._cache.capacity
        claims = {owner: _Claim(owner, capacity.rows, capacity.outputs) for owner in self._turns}
        paused = []
        for sequence in self.sequences:
            if sequence.allowance > 0:
                claims[sequence.owner].sequences.append(sequence)
            else:
                paused.append(sequence)
        active = [claim for claim in claims.values() if claim.sequences]
        order = [
            (rank, claim, sequence)
            for rank, ranked in enumerate(zip_longest(*[claim.sequences for claim in active]))
            for claim, sequence in zip(active, ranked, strict=True)
            if sequence is not None
        ]
        self._fill(order, paused)
        return active

    def _fill(self, order: _Order, paused: list[Sequence]) -> None:
        cache, capacity = self._cache, self._cache.capacity
        parts: list[Part] = []
        prompts: list[Part] = []
        crowd = Crowd(capacity, self._predict)
        # Matching a prompt takes time, so after one has found no room only far shorter ones try.
        too_long = math.inf
        for index, (rank, claim, sequence) in enumerate(order):
            if len(parts) == capacity.sequences:
                break
            is_crowded = not rank and len(parts) >= min(capacity.rows, capacity.outputs)
            if is_crowded or not claim.rows or not claim.outputs or (rank and _is_out(claim)):
                continue
            state, wanted, eldest = sequence.state, sequence.wanted, _eldest(claim, sequence)
            if arriving := not state.is_held:
                if claim.lacks_room or len(sequence.tokens) >= too_long:
                    claim.lacks_room = True
                    continue
                if eldest is not None and _waits_for(sequence, eldest):
                    continue
                cache.match(state, wanted)
                if any(_would_repeat(sequence, part) for part in prompts):
                    cache.free(state)
                    claim.follows = True
                    continue
            if not crowd.admits(state):
                if arriving:
                    cache.free(state)
                    too_long = len(sequence.tokens) / 2
                claim.lacks_room = True
                continue
            # Without a page to spare for each that still grows, a newcomer is evicted at once.
            spare = sum(_will_grow(part.sequence) for part in parts) if arriving else 0
            if not cache.reserve(state, spare):
                # Owners whose counts differ by one would only trade places.
                least = rank + 1 if arriving and rank else rank
                later = [other for its, _, other in order[index + 1 :] if its >= least]
                if not self._evict_for(sequence, spare, [*later, *paused]):
                    if arriving:
                        cache.free(state)
                        too_long = len(sequence.tokens) / 2
                    claim.lacks_room = True
                    continue
            if arriving and not self._recall(sequence):
                claim.lacks_room = True
                continue
            if arriving and eldest is not None:
                cache.catch_up(state, eldest.state, min(wanted, sequence.stats.prompt_tokens))
            if arriving and not rank and sequence.reached > state.computed:
                self._turns.make_up(claim.owner, sequence.reached - state.computed)
            start = state.computed
            end = min(len(sequence.tokens), start + claim.rows, wanted + claim.outputs)
            parts.append(part := Part(sequence, end))
            crowd.add(state)
            claim.parts.append(part)
            if end - start > 1:
                prompts.append(part)
            claim.rows -= end - start
            claim.outputs -= max(0, end - wanted)

    def _recall(self, sequence: Sequence) -> bool:
        """Only once it has room, or others might drop what it has read. Says if it still has."""
        cache, state = self._cache, sequence.state
        for recall in self.recalls if state.reusable else ():
            if restore := recall(sequence):
                cache.free(state)
                restore(cache)
                cache.match(state, sequence.wanted)
                if not cache.reserve(state):
                    cache.free(state)
                    return False
        return True

    def _evict_for(self, sequence: Sequence, spare: int, others: list[Sequence]) -> bool:
        """Frees the others, from the last on, until it has room: or none, if all would not do."""
        cache, victims = self._cache, {each: None for each in others if each.state.is_held}
        if not victims:
            return False
        kept = set[int]().union(*[e.state.pages for e in self.sequences if e not in victims])
        missing = pages_for(len(sequence.tokens)) - len(sequence.state.pages)
        if len(kept) + missing + spare > cache.capacity.pages:
            return False
        for victim in reversed(victims):
            victim.reached = victim.state.computed
            cache.free(victim.state, will_resume=True)
            self.preemptions += 1
            if cache.reserve(sequence.state, spare):
                return True
        return False


def _by_fate(claims: list[_Claim]) -> tuple[dict[Hashable, int], dict[Hashable, int]]:
    """The owners that run and those that wait for room, with their first sequences' lengths."""
    running, waiting = {}, {}
    for claim in claims:
        if claim.parts:
            running[claim.owner] = len(claim.sequences[0].tokens)
        elif not claim.follows:
            waiting[claim.owner] = len(claim.sequences[0].tokens)
    return running, waiting


def _is_out(claim: _Claim) -> bool:
    """An owner whose first sequence has found no place has no use for a second."""
    return not claim.parts and not claim.follows


def _eldest(claim: _Claim, sequence: Sequence) -> Sequence | None:
    """The oldest other choice of its prompt. Choices come one after another."""
    eldest, request = claim.eldest, sequence.request
    if eldest is not None and (
        request.choice <= eldest.request.choice
        or (not sequence.state.is_held and request.prompt != eldest.request.prompt)
    ):
        eldest = None
    claim.eldest = eldest or sequence
    return eldest


def _waits_for(sequence: Sequence, eldest: Sequence) -> bool:
    """The choices of a very short prompt lose less by repeating it than by a pass more."""
    unread = min(sequence.wanted, sequence.stats.prompt_tokens - 1) - eldest.state.computed
    return (
        eldest.request.choice == 0
        and eldest.state.reusable
        and unread * sequence.request.choice >= DUPLICATE_TOKENS
    )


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
