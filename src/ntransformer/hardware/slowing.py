"""Holds this machine's link to the rate of a slower one."""

import logging
from typing import TYPE_CHECKING, cast

from ntransformer.devices.base import Device
from ntransformer.hardware import probes

if TYPE_CHECKING:
    from ntransformer.devices.cuda.device import CudaDevice

log = logging.getLogger(__name__)

MOST_BYTES, PROBE_SECONDS = 256 << 20, 0.01
"""A probe copies what the slow link would carry in that time."""

FEWEST_BYTES = 4096


def slow_link(gpu: "CudaDevice", rate: float) -> float:
    """Returns the rate to plan for, which is the link's own if that is lower."""
    if (real := _link_rate(gpu, rate)) <= rate:
        log.warning("The link carries only %.3g GB/s, so --link does not slow it.", real / 1e9)
        return real
    gpu.slow_link(rate, real, probes.pause_overhead(gpu))
    return rate


def slowed_rate(device: Device) -> float | None:
    """What a link that has been slowed is measured to carry."""
    if device.link is None or not (rate := getattr(device, "slowed_to", None)):
        return None
    return _link_rate(cast("CudaDevice", device), rate)


def _link_rate(gpu: "CudaDevice", expected: float) -> float:
    nbytes = min(MOST_BYTES, gpu.memory().free // 2, int(expected * PROBE_SECONDS))
    with probes.link_probe(gpu, max(FEWEST_BYTES, nbytes)) as link:
        return link.rate()
