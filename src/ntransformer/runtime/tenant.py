"""A draft model's part of the device, which it can give up while the model goes on."""

from typing import Any

from ntransformer.devices.base import Device


class Tenant:
    """A `Device` whose closing frees only what was allocated through it."""

    def __init__(self, device: Device) -> None:
        self._device, self._addresses = device, list[int]()

    def allocate(self, nbytes: int) -> int:
        self._addresses.append(self._device.allocate(nbytes))
        return self._addresses[-1]

    def close(self) -> None:
        while self._addresses:
            self._device.free(self._addresses.pop())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)
