"""How far a lossy model's predictions lie from the exact model's, which ran before it."""

import math
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ntransformer.errors import StorageError

_LEAST_LOGIT = -1e4


class Divergence:
    """Keeps the exact logits in a nameless file. As F16 below the largest, they lose 1e-6."""

    def __init__(self, folder: Path, vocabulary: int) -> None:
        self._folder, self.row_bytes = folder, 2 * vocabulary
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        except OSError as error:
            raise self._failure(error) from None
        self._rows = self._agreed = 0
        self._sum = 0.0

    @property
    def mean_kl(self) -> float:
        return max(0.0, self._sum / self._rows)

    @property
    def top1_agreement(self) -> float:
        return self._agreed / self._rows

    def keep(self, index: int, exact: NDArray[np.float32]) -> None:
        try:
            self._file.seek(index * self.row_bytes)
            self._file.write(np.maximum(exact - exact.max(), _LEAST_LOGIT).astype("<f2").tobytes())
            self._file.flush()
        except OSError as error:
            raise self._failure(error) from None

    def compare(self, index: int, lossy: NDArray[np.float32]) -> None:
        self._file.seek(index * self.row_bytes)
        exact = _log_softmax(np.frombuffer(self._file.read(self.row_bytes), "<f2"))
        self._sum += float((np.exp(exact) * (exact - _log_softmax(lossy))).sum())
        self._agreed += int(exact.argmax() == lossy.argmax())
        self._rows += 1

    def close(self) -> None:
        self._file.raw.close()

    def _failure(self, error: OSError) -> StorageError:
        return StorageError(
            f"Cannot keep the exact model's logits in {self._folder}: {error.strerror}. "
            "Make room there, or score fewer --chunks."
        )


def _log_softmax(logits: NDArray[np.floating]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - float(logits.max())
    return shifted - math.log(np.exp(shifted).sum())
