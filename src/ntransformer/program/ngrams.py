"""A table that is looked up by hashes of each token and the few before it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ntransformer.formats.quant import F8_E4M3
from ntransformer.formats.tensor import Tensor
from ntransformer.program.batch import Span


@dataclass(frozen=True, slots=True)
class NgramTable(Tensor):
    """As a device sees it: a token has one row, which is the rows of its heads side by side.

    The heads are divided evenly among the n-grams, from the bigram up. A head's row of `stored` is
    its offset plus, modulo its size, the XOR of each of the n-gram's tokens times its multiplier.
    """

    stored: Tensor = field(kw_only=True)
    multipliers: tuple[int, ...] = field(kw_only=True)
    """For the token itself, and then for each one further back."""
    offsets: tuple[int, ...] = field(kw_only=True)
    sizes: tuple[int, ...] = field(kw_only=True)
    end_token: int = field(kw_only=True)
    """It stands in for all that precedes a sequence, or precedes an earlier one of itself."""

    @property
    def nbytes(self) -> int:
        return self.stored.nbytes

    def rows_for(self, spans: Sequence[Span]) -> NDArray[np.uint64]:
        """Of `stored`, as [new token, head]."""
        grams = np.hstack([self._grams(span) for span in spans])
        products = grams * np.array(self.multipliers, np.uint64)[:, None]
        hashes = np.bitwise_xor.accumulate(products)[1:].T
        by_head = hashes.repeat(len(self.sizes) // hashes.shape[1], axis=1)
        sizes, offsets = np.array([self.sizes, self.offsets], np.uint64)
        return np.asarray(by_head % sizes + offsets)

    def joined(self, rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Rows of `stored`, in the order of `rows_for`, as rows of this. F16 holds F8 exactly."""
        if self.stored.type == F8_E4M3:
            codes = rows.astype(np.uint16)
            # Moved into F16's fields, a code is its value over 256, subnormal ones too.
            halves = (codes >> 7 << 15 | (codes & 127) << 7).view(np.float16) * np.float16(256)
            rows = np.where(codes & 127 == 127, np.float16("nan"), halves).view(np.uint8)
        return rows.reshape(-1, self.row_bytes)

    def _grams(self, span: Span) -> NDArray[np.uint64]:
        """As [age, new token]."""
        size, parents = len(self.multipliers), span.parents or ()
        earlier_nodes = max(0, len(parents) - len(span.tokens))
        if len(span.earlier) < earlier_nodes + min(size - 1, span.start - earlier_nodes):
            raise ValueError("a span lacks the tokens that its n-grams begin with")
        tokens = np.array((self.end_token, *span.earlier, *span.tokens), np.uint64)
        before, root = np.arange(len(tokens)) - 1, len(tokens) - len(parents)
        before[root:] = root + np.array(parents, np.intp)
        at = np.arange(len(tokens) - len(span.tokens), len(tokens))
        grams = [tokens[at]]
        for age in range(1, size):
            has_ended = tokens[at] == self.end_token
            at = np.where(has_ended & (age > 1), at, before[at])
            grams.append(tokens[at])
        return np.array(grams)
