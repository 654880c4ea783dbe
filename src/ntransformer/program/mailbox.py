"""Host memory through which a GPU hands work to the CPU: an FFN, or the experts that it lacks.

`Executor.bind` is given the address of each part under these names. Rows lie in a part as they
do in their value, one after the other.

On the GPU, `Send` writes `INPUTS` and then raises each row's flag, and `Receive` reads `RESULTS`.
`Route` posts `INPUTS` and `CHOICES` and raises the flags, and `CombineExperts` takes from `RESULTS`
the results of the experts that its pointer table lacks. They do so only if `FLAGS` is given.

The CPU does the reverse: `Receive` reads `INPUTS`, `Send` writes `RESULTS`, and `Experts` uses the
mailbox in place of its values. It touches no flag.
"""

from dataclasses import dataclass

from ntransformer.program.memory import align

FLAGS, CHOICES, INPUTS, RESULTS = (
    f"mailbox {part}" for part in ("flags", "choices", "inputs", "results")
)


@dataclass(frozen=True, slots=True)
class Mailbox:
    """Offsets. It starts with a 32-bit flag for each row."""

    choices: int
    inputs: int
    results: int
    nbytes: int

    @classmethod
    def of(cls, rows: int, width: int, used: int = 1) -> "Mailbox":
        """`used` is the number of experts that a row chooses."""
        choices = align(4 * rows)
        inputs = choices + align(4 * rows * 2 * used)
        results = inputs + 4 * rows * width
        return cls(choices, inputs, results, results + 4 * rows * used * width)

    def addresses(self, base: int) -> dict[str, int]:
        offsets = {FLAGS: 0, CHOICES: self.choices, INPUTS: self.inputs, RESULTS: self.results}
        return {name: base + offset for name, offset in offsets.items()}
