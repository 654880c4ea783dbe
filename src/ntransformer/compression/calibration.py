"""What one pass over a short text shows about a model. Measured once for each file, then cached."""

import contextlib
import hashlib
import zipfile
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ntransformer.compression.activation_statistics import ActivationStatistics, measured_ops
from ntransformer.compression.calibration_text import TEXT
from ntransformer.devices.base import non_finite_logits
from ntransformer.errors import StorageError
from ntransformer.formats.gguf.model_file import ModelFile
from ntransformer.planning.drafts import Importance
from ntransformer.program.batch import PAGE_SIZE, Batch, Span
from ntransformer.program.ops import Program, matrices
from ntransformer.program.rewrites import layers_of
from ntransformer.progress import Progress
from ntransformer.runtime.runner import Runner
from ntransformer.storage.files import FileReader
from ntransformer.stored import atomic_write

FOLDER = "calibration-v1"
"""The version covers the text and the formulas too."""

MOST_TOKENS = 512
COLUMN_FLOOR, COLUMN_CEILING = 0.1, 300.0
"""As multiples of the median: so short a text must not write a column off, or let one rule."""


@dataclass(frozen=True, slots=True)
class Calibration:
    key: str
    """Names the model's files as they are now, and the context that the text was cut to."""
    cosines: Mapping[int, float]
    """By layer: between its input and its output, averaged over the tokens."""
    importance: Importance
    columns: Mapping[str, NDArray[np.float32]]
    """By matrix: how much an error in each column counts."""


def identify(file: ModelFile) -> str:
    """Changes when any of the model's files is replaced or written to."""
    try:
        facts = [(str(p.resolve()), (s := p.stat()).st_size, s.st_mtime_ns) for p in file.paths]
    except OSError as error:
        raise StorageError(f"Cannot open {error.filename}: {error.strerror}.") from error
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


class Calibrator:
    """A context shorter than the text makes it several sequences, so that any budget will do."""

    def __init__(self, file: ModelFile, program: Program, context: int, cache: Path) -> None:
        self.context = min(context, MOST_TOKENS)
        self._file, self._program = file, program
        self._key = f"{identify(file)}-{self.context}"
        self._path = cache / FOLDER / f"{self._key}.npz"

    def recall(self) -> Calibration | None:
        try:
            with self._path.open("rb") as stream, np.load(stream) as stored:
                return self._interpret(dict(stored))
        except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile):
            return None

    def measure(
        self, start: Callable[[ActivationStatistics], Runner], progress: Progress
    ) -> Calibration:
        """`start` loads the exact model with `context`, and the hook that it is given."""
        from ntransformer.text.tokenizer import Tokenizer

        tokenizer = Tokenizer(self._file.metadata)
        tokens = [t for t in tokenizer.encode(TEXT) if t < self._program.table.rows][:MOST_TOKENS]
        statistics = ActivationStatistics(self._program, self._norms())
        pages = tuple(range(-(-self.context // PAGE_SIZE)))
        with closing(start(statistics)) as runner:
            done = 0
            while done < len(tokens):
                progress("calibrate", done, len(tokens))
                position = done % self.context
                chunk = tokens[done : done + min(runner.capacity.rows, self.context - position)]
                runner.step(Batch((Span(tuple(chunk), position, pages),)))
                done += len(chunk)
        progress("calibrate", done, done)

        sums = {f"op{op}": squares for op, squares in statistics.squares.items()}
        sums |= {"cosines": statistics.cosines, "changes": statistics.changes}
        means = {name: (total / statistics.rows).astype(np.float32) for name, total in sums.items()}
        if not all(np.isfinite(mean).all() for mean in means.values()):
            raise non_finite_logits()
        # The cache only saves time, so a read-only or full disk is no reason to stop.
        with contextlib.suppress(OSError):
            self._store(means)
        return self._interpret(means)

    def _norms(self) -> dict[str, NDArray[np.float32]]:
        with closing(FileReader(self._file.paths, direct=False)) as reader:
            return {
                v.name: np.frombuffer(reader.read_small(v.shard, [v.offset], v.nbytes), np.float32)
                for v in self._program.vectors
            }

    def _store(self, means: Mapping[str, NDArray[np.float32]]) -> None:
        with atomic_write(self._path) as stream:
            np.savez(stream, allow_pickle=False, **means)

    def _interpret(self, means: Mapping[str, NDArray[np.float32]]) -> Calibration:
        program = self._program
        columns: dict[str, NDArray[np.float32]] = {}
        for index, op in measured_ops(program).items():
            squares = means[f"op{index}"].reshape(op.src.width)
            relative = squares / max(float(np.median(squares)), 1e-20)
            weights = np.minimum(relative + COLUMN_FLOOR, COLUMN_CEILING)
            columns |= {matrix.name: weights for matrix in matrices(op)}
        layers = [layer.number for layer in layers_of(program)]
        groups = [(group.kind, group.layer) for group in program.groups if group.layer is not None]
        return Calibration(
            self._key,
            dict(zip(layers, means["cosines"].tolist(), strict=True)),
            dict(zip(groups, means["changes"].tolist(), strict=True)),
            columns,
        )
