"""What a layer keeps of a sequence. Each kind knows its bytes.

A state belongs to one visit of a layer, so a layer that runs several times has several.
Paged kinds keep something of every token, and any prefix of them can be resumed. Recurrent kinds
keep only the latest value, so a guess goes to a journal until it is accepted, and a prefix can be
resumed only from a checkpoint.
"""

from dataclasses import dataclass
from types import MappingProxyType

from ntransformer.formats.quant import F16, Q8_0

KV_TYPES = MappingProxyType({"f16": F16, "q8_0": Q8_0})


@dataclass(frozen=True, slots=True)
class KvState:
    """Paged: a key and a value for each head."""

    heads: int
    head_size: int
    window: int | None = None
    """A token sees only itself and the window - 1 positions before it."""
    latent: int = 0
    """If given, only the key is kept, and so many of its last values are also its value."""

    @property
    def sides(self) -> int:
        return 1 if self.latent else 2

    @property
    def value_size(self) -> int:
        return self.latent or self.head_size

    def token_bytes(self, kv_type: str) -> int:
        return self.sides * self.heads * KV_TYPES[kv_type].row_bytes(self.head_size)

    def visible(self, depth: int) -> int:
        """The tokens that are read for one that follows `depth` others."""
        return min(depth + 1, self.window or depth + 1)


@dataclass(frozen=True, slots=True)
class History:
    """Recurrent: the last `length` rows of a value, as [age, the oldest first][width]."""

    width: int
    length: int

    @property
    def values(self) -> int:
        """Of F32, for one sequence."""
        return self.width * self.length

    @property
    def journal_values(self) -> int:
        """Of F32, for one guess: its row."""
        return self.width


@dataclass(frozen=True, slots=True)
class DeltaState:
    """Recurrent: a matrix for each head, as [head][key dimension][value dimension]."""

    heads: int
    head_size: int

    @property
    def values(self) -> int:
        return self.heads * self.head_size**2

    @property
    def journal_values(self) -> int:
        """For each head: the key, the correction, and the decay padded to four values.

        With those a token's update needs no sum, so a replay repeats it to the bit.
        """
        return self.heads * (2 * self.head_size + 4)


RecurrentState = History | DeltaState
