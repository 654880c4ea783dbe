"""A batch's output. It is the only record of what is done, so no kill can put two out of step.

Each record's id holds its row's number and checksum.
"""

import fcntl
import os
import stat
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from ntransformer.errors import InputError, StorageError
from ntransformer.jobs.input_file import SPREADSHEET_SUFFIXES
from ntransformer.jobs.output_formats import HEAD_BYTES, Csv, Entry, Format, JsonLines
from ntransformer.jobs.rows import ID_PREFIX, Record, Row
from ntransformer.stored import atomic_write


class ResultsFile:
    """Holds the file's lock, and four bytes for each row. `rows` counts those of the input."""

    def __init__(self, path: Path, rows: int) -> None:
        if path.suffix.lower() in SPREADSHEET_SUFFIXES:
            raise InputError(f"A batch cannot write {path.suffix} files. Give -o a name in .csv.")
        self._path, self._rows = path, rows
        self._format: Format = Csv() if path.suffix.lower() == ".csv" else JsonLines()
        self._checksums = array("I", bytes(4 * (rows + 1)))
        self.done = self.failed = self.tokens = 0
        """`tokens` counts those of this run only."""
        self.models: set[str] = set()
        """That gave the results already there."""
        self.first_error = ""
        """Of those results."""
        try:
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise self._failure(error) from None
        try:
            self._take_over()
            self._size = os.fstat(self._descriptor).st_size
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise self._failure(error) from None
            raise

    def pending(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Rows added to the input since they were counted are left for the next run."""
        for row in rows:
            if row.number > self._rows:
                return
            if not (known := self._checksums[row.number]):
                yield row
            elif not row.has_checksum(known):
                raise self._other_input(row.number)

    def append(self, records: list[Record]) -> None:
        """They are on the disk when this returns."""
        if not records:
            return
        header = b"" if self._size else self._format.header
        data = memoryview(header + b"".join(map(self._format.encode, records)))
        try:
            if not self._is_as_it_was_left():
                raise self.changed()
            self._size += len(data)
            while data:
                data = data[os.write(self._descriptor, data) :]
            os.fsync(self._descriptor)
        except OSError as error:
            raise self._failure(error) from None
        self.done += len(records)
        self.failed += sum(bool(record.cells.error) for record in records)
        self.tokens += sum(record.cells.completion_tokens for record in records)

    def sort(self) -> None:
        """Into the input's order, by a copy that takes the file's place once it is whole.

        Nothing can be appended afterwards.
        """
        try:
            places = np.fromiter(
                ((entry.row, start, size) for entry, start, size in self._entries()), (np.int64, 3)
            )
            if np.all(np.diff(places[:, 0]) >= 0):
                return
            mode = stat.S_IMODE(os.fstat(self._descriptor).st_mode)
            with atomic_write(self._path.resolve(), durable=True, mode=mode) as copy:
                copy.write(self._format.header)
                for _, start, size in places[np.argsort(places[:, 0], kind="stable")]:
                    copy.write(os.pread(self._descriptor, size, start))
                if not self._is_as_it_was_left():
                    raise self.changed()
        except OSError as error:
            raise self._failure(error) from None

    def close(self) -> None:
        os.close(self._descriptor)

    def changed(self) -> StorageError:
        return StorageError(
            f"{self._path} was changed, replaced or removed while the batch wrote to it. "
            "Run the same command again: the rows that it holds are kept."
        )

    def _is_as_it_was_left(self) -> bool:
        """An editor saves by renaming a new file over it, or by writing what it read earlier."""
        try:
            named = self._path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return False
        return os.path.samestat(named, os.fstat(self._descriptor)) and named.st_size == self._size

    def _take_over(self) -> None:
        if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            raise InputError(f"{self._path} is not a file, so no run could resume. Give -o a file.")
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"Another batch is writing to {self._path}. Wait for it, or give another -o."
            ) from None
        # The first bytes alone, so that a model given by mistake is not read into memory.
        head = os.pread(self._descriptor, HEAD_BYTES, 0).rstrip(b"\0")
        if not self._format.begins(head):
            # Release 0.1.0 wrote JSON Lines under any name.
            self._format = JsonLines()
            if not self._format.begins(head):
                raise InputError(f"{self._path} is not a result of this command. Give another -o.")
        for entry, _, _ in self._entries():
            self._note(entry)
        # Not every file system can sync a folder, nor may everyone read it.
        with suppress(OSError):
            folder = os.open(self._path.absolute().parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def _entries(self) -> Iterator[tuple[Entry, int, int]]:
        """Each with its place and size. A last one that is not whole is removed."""
        start, line = 0, 1
        with os.fdopen(self._descriptor, "rb", closefd=False) as file:
            file.seek(0)
            for data, is_whole in self._format.split(file):
                if is_whole:
                    try:
                        entry = self._format.decode(data)
                    except ValueError:
                        raise self._foreign(line) from None
                    yield from [(entry, start, len(data))] if entry else ()
                # A kill can cut it short, and a loss of power can leave zeros in its place.
                elif self._format.is_cut(data.rstrip(b"\0")):
                    os.ftruncate(self._descriptor, start)
                else:
                    raise self._foreign(line)
                start, line = start + len(data), line + data.count(b"\n")

    def _note(self, entry: Entry) -> None:
        if entry.row > self._rows:
            raise self._other_input(entry.row)
        if entry.error is not None:
            self.first_error = self.first_error or f"Row {entry.row}: {entry.error:.300}"
        elif entry.model is not None:
            self.models.add(entry.model)
        if not self._checksums[entry.row]:
            self.done, self.failed = self.done + 1, self.failed + (entry.error is not None)
        self._checksums[entry.row] = entry.checksum

    def _foreign(self, line: int) -> InputError:
        return InputError(
            f"Line {line} of {self._path} is not a result of this command, so the file is left "
            "as it is. Give another -o, or delete that line."
        )

    def _other_input(self, row: int) -> InputError:
        return InputError(
            f"{self._path} answers another row {row} than the input has. Give another -o, "
            f"or delete the line whose id begins with {ID_PREFIX}{row}_."
        )

    def _failure(self, error: OSError) -> StorageError:
        return StorageError(
            f"Cannot write to {self._path}: {error.strerror}. "
            "Mend that and run the same command again: finished rows are kept."
        )
