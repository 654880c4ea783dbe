"""Host memory through which a GPU hands work to the CPU: an FFN, or the experts that it lacks.

`Executor.bind` is given the address of each part under these names. Rows lie in a part as they
do in their value, one after the other.

The GPU writes `INPUTS` (by `Send` or `Route`) and `CHOICES` (by `Deal`), and then puts the job's
number in `POSTED`. The CPU clears that, writes `RESULTS` and puts the number in `ANSWERED`, which
`AwaitHost` waits for. `Receive` and `CombineExperts` then take the results.

On the CPU, `Receive` reads `INPUTS`, `Send` writes `RESULTS`, and `Experts` uses the mailbox in
place of its values.
"""

from dataclasses import dataclass

from ntransformer.program.memory import ALIGNMENT, align
from ntransformer.program.ops import Value

_WORDS = ("posted", "answered", "expected", "fetched", "foreseen")
PARTS = tuple(f"mailbox {part}" for part in (*_WORDS, "choices", "inputs", "results"))
POSTED, ANSWERED, EXPECTED, FETCHED, FORESEEN, CHOICES, INPUTS, RESULTS = PARTS
"""The first five are 32-bit words. `EXPECTED` is the count of jobs after which the CPU stops, and
`FETCHED` a running count of the pages of experts that deals have copied. `FORESEEN` is the number
of a coming job, and its likely experts follow it, with -1 for those that the GPU holds."""

FORESEEN_ROWS = 8
"""In a pass of more, what the CPU's caches hold is too small a part of its work."""

GIVEN_UP = 0xFFFFFFFF
"""In `ANSWERED`, it ends every wait, so that a pass that has failed can drain."""


def job_number(value: Value) -> int:
    """Of an FFN by its result, and of a layer's experts by their choices. It is never 0."""
    return 1 + value.id


@dataclass(frozen=True, slots=True)
class Mailbox:
    """Offsets. Each word has cache lines to itself, since a different side polls it."""

    choices: int
    inputs: int
    results: int
    nbytes: int

    @classmethod
    def of(cls, rows: int, width: int, used: int = 1) -> "Mailbox":
        """`used` is the number of experts that a row chooses."""
        choices = len(_WORDS) * ALIGNMENT
        inputs = choices + align(4 * rows * 2 * used)
        results = inputs + 4 * rows * width
        return cls(choices, inputs, results, results + 4 * rows * used * width)

    def addresses(self, base: int) -> dict[str, int]:
        offsets = (*range(0, self.choices, ALIGNMENT), self.choices, self.inputs, self.results)
        return {name: base + offset for name, offset in zip(PARTS, offsets, strict=True)}
