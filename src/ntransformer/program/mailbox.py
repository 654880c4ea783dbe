"""Host memory through which a GPU hands the experts that it lacks to the CPU.

`Executor.bind` is given its address under the name `MAILBOX`. On the GPU, `Route` then posts each
row's input and choices and raises the row's flag, and `Mix` collects the results of the experts
that its directory lacks. On the CPU, `Experts` reads and writes the mailbox in place of its values.
"""

from dataclasses import dataclass

from ntransformer.program.memory import align

MAILBOX = "mailbox"

MAILBOX_ROWS = 16
"""With more rows, most experts are used by several, and the link and the GPU are the quicker."""


@dataclass(frozen=True, slots=True)
class Mailbox:
    """Offsets of rows as the values have them. It starts with a 32-bit flag for each row."""

    choices: int
    inputs: int
    results: int
    nbytes: int

    @classmethod
    def of(cls, width: int, used: int) -> "Mailbox":
        choices = align(4 * MAILBOX_ROWS)
        inputs = choices + align(4 * MAILBOX_ROWS * 2 * used)
        results = inputs + 4 * MAILBOX_ROWS * width
        return cls(choices, inputs, results, results + 4 * MAILBOX_ROWS * used * width)
