"""Holds what is pinned through a device's link to an allowance.

The mailbox and the checkpoints are pinned by the device itself, some of them late, and cannot do
without. Weights and idle pages would otherwise take all that the system allows.
"""

import logging
from typing import Any

from ntransformer.devices.base import Device, Link

log = logging.getLogger(__name__)


class RationedLink:
    """A `Link` whose refusals have been planned for."""

    def __init__(self, link: Link, allowance: float) -> None:
        self._link, self._left = link, allowance
        self._pinned: dict[int, int] = {}
        self._was_refused = False

    def pin(self, address: int, nbytes: int) -> bool:
        if nbytes > self._left or self._was_refused:
            return False
        if not self._link.pin(address, nbytes):
            self._was_refused = True
            log.warning("The system pins less RAM than it did, so the GPU's copies will be slower.")
            return False
        self._pinned[address], self._left = nbytes, self._left - nbytes
        return True

    def unpin(self, address: int) -> None:
        self._link.unpin(address)
        self._left += self._pinned.pop(address)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._link, name)


class Rationed:
    """A `Device` with such a link."""

    def __init__(self, device: Device, link: Link, allowance: float) -> None:
        self._device, self.link = device, RationedLink(link, allowance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)
