"""A batch's output. It is the only record of what is done, so no kill can put two out of step.

Each line's id holds its row's number and checksum. Version 1 of that form is `_ID`.
"""

import fcntl
import json
import os
import re
import stat
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

from ntransformer.errors import InputError, StorageError
from ntransformer.jobs.rows import ID_PREFIX, Record, Row

_START = f'{{"id":"{ID_PREFIX}'.encode()
_HEAD_BYTES = 64
_ID = re.compile(rf"{ID_PREFIX}([1-9]\d{{0,11}})_([0-9a-f]{{8}})")


class ResultsFile:
    """Holds the file's lock, and four bytes for each row. `rows` counts those of the input."""

    def __init__(self, path: Path, rows: int) -> None:
        self._path, self._rows = path, rows
        self._checksums = array("I", bytes(4 * (rows + 1)))
        self.done = self.failed = self.tokens = 0
        """`tokens` counts those of this run only."""
        self.models: set[str] = set()
        """That gave the results already there."""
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
        data = memoryview(b"".join(record.line for record in records))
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
        self.failed += sum(record.failed for record in records)
        self.tokens += sum(record.tokens for record in records)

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
        with os.fdopen(self._descriptor, "rb", closefd=False) as file:
            # The first bytes alone, so that a model given by mistake is not read into memory.
            if not _begins_a_record(file.read(_HEAD_BYTES)):
                raise InputError(f"{self._path} is not a result of this command. Give another -o.")
            file.seek(0)
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n"):
                    self._note(number, line)
                # A kill can cut a line short, and a loss of power can leave zeros in its place.
                elif _begins_a_record(line.rstrip(b"\0")[:_HEAD_BYTES]):
                    os.ftruncate(self._descriptor, file.tell() - len(line))
                else:
                    raise self._foreign(number)
        folder = os.open(self._path.absolute().parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def _note(self, number: int, line: bytes) -> None:
        if line.isspace():
            return
        try:
            record = json.loads(line)
            match, failed = _ID.fullmatch(record["id"]), record["error"] is not None
            if not failed:
                self.models.add(record["response"]["body"]["model"])
        except (ValueError, LookupError, TypeError, RecursionError):
            match = None
        if match is None:
            raise self._foreign(number)
        if (row := int(match[1])) > self._rows:
            raise self._other_input(row)
        if not self._checksums[row]:
            self.done, self.failed = self.done + 1, self.failed + failed
        self._checksums[row] = int(match[2], 16)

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


def _begins_a_record(head: bytes) -> bool:
    """White space does not count, since the file may have been through jq."""
    return _START.startswith(b"".join(head.split())[: len(_START)])
