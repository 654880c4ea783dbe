"""Downloads one file, going on from where any earlier attempt stopped.

The hub's own client discards what it has when it is interrupted, which is too dear at 40 GB.
"""

import hashlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from ntransformer.errors import ModelError

TIMEOUT_SECONDS = 30
PAUSES = (1, 2, 4, 8)
"""Seconds before each further attempt. One that brings any bytes starts the count afresh."""

_RANGE_BYTES = 4 << 30
"""The hub's CDN refuses to send the largest files in one response."""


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
            for chunk in self._rest(file.tell()):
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

    def _rest(self, done: int) -> Iterator[bytes]:
        pauses = iter(PAUSES)
        while done < self.size:
            before = done
            try:
                for chunk in self._range(done):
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

    def _range(self, start: int) -> Iterator[bytes]:
        from huggingface_hub import constants, get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

        end = min(self.size, start + _RANGE_BYTES)
        headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        # The client drops the token when a redirect leads to another host.
        with get_session().stream(
            "GET",
            self.url,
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
                if position > self.size:
                    return
