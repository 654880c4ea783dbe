"""Downloads one file, going on from where any earlier attempt stopped, or only its beginning.

The hub's own client discards what it has when it is interrupted, which is too dear at 40 GB.
"""

import hashlib
import io
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from ntransformer.errors import ModelError

TIMEOUT_SECONDS = 30
PAUSES = (1, 2, 4, 8)
"""Seconds before each further attempt. One that brings any bytes starts the count afresh."""

_RANGE_BYTES = 4 << 30
"""The hub's CDN refuses to send the largest files in one response."""

_LEAST_PEEK, _MOST_PEEK = 64 << 10, 2 << 20
"""A later shard's header takes one request, and a vocabulary is overshot by no more than this."""


@dataclass(frozen=True, slots=True)
class Download:
    url: str
    target: Path
    size: int
    sha256: str | None

    @property
    def partial(self) -> Path:
        """Named after the content, so that two revisions are never spliced."""
        mark = hashlib.sha256((self.sha256 or self.url).encode()).hexdigest()[:12]
        return self.target.with_name(f"{self.target.name}.{mark}.incomplete")

    @property
    def done(self) -> int:
        return self.partial.stat().st_size if self.partial.exists() else 0

    def run(self, report: Callable[[int], None]) -> None:
        """`report` gets the bytes that are on the disk. The caller holds the folder's lock."""
        self.target.parent.mkdir(parents=True, exist_ok=True)
        for other in self.target.parent.glob("*.incomplete"):
            if other.name.startswith(f"{self.target.name}.") and other != self.partial:
                other.unlink()
        with self.partial.open("a+b") as file:
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256")
            for chunk in _chunks(self.url, self.size, file.tell(), lambda _: _RANGE_BYTES):
                file.write(chunk)
                digest.update(chunk)
                report(file.tell())
        if self.done != self.size or self.sha256 not in (None, digest.hexdigest()):
            self.partial.unlink()
            raise ModelError(
                f"{self.target.name} arrived damaged: its checksum is not the hub's. "
                "Check any proxy, and run the command again."
            )
        self.partial.replace(self.target)


class Beginning(io.BytesIO):
    """A file on the hub, which is fetched only as far as it is read."""

    def __init__(self, url: str, size: int) -> None:
        super().__init__()
        self._held = 0
        self._rest = _chunks(url, size, 0, lambda done: min(max(4 * done, _LEAST_PEEK), _MOST_PEEK))

    def read(self, size: int | None = -1, /) -> bytes:
        assert size is not None and size >= 0
        position = self.tell()
        while self._held < position + size and (chunk := next(self._rest, b"")):
            self.seek(self._held)
            self._held += self.write(chunk)
        self.seek(position)
        return super().read(size)

    def close(self) -> None:
        """Hangs up on a mirror that is sending the whole file."""
        self._rest.close()
        super().close()


def _chunks(
    url: str, size: int, done: int, span: Callable[[int], int]
) -> Generator[bytes, None, None]:
    """`span` gets the bytes done, and gives those to ask for."""
    pauses = iter(PAUSES)
    while done < size:
        before = done
        try:
            for chunk in _range(url, size, done, min(size, done + span(done))):
                done += len(chunk)
                pauses = iter(PAUSES)
                yield chunk
            if done == before:
                raise ConnectionError("the hub sent nothing")
        # The transport's errors have no base that is the same in all versions of the client.
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", 500)
            pause = next(pauses, None)
            if pause is None or (status < 500 and status != HTTPStatus.TOO_MANY_REQUESTS):
                raise
            time.sleep(pause)


def _range(url: str, size: int, start: int, end: int) -> Iterator[bytes]:
    from huggingface_hub import constants, get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    # The client drops the token when a redirect leads to another host.
    with get_session().stream(
        "GET",
        url,
        headers=build_hf_headers() | headers,
        follow_redirects=True,
        timeout=max(TIMEOUT_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT),
    ) as response:
        hf_raise_for_status(response)
        # A mirror that knows no ranges starts from the beginning.
        position = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        for chunk in response.iter_bytes():
            if new := chunk[max(0, start - position) :]:
                yield new
            position += len(chunk)
            if position > size:
                return
