"""The processor and its RAM, as a benchmark reports them."""

import math
from contextlib import closing
from typing import NamedTuple

from ntransformer.devices.cpu.device import CpuDevice
from ntransformer.hardware import machine, probes
from ntransformer.options.loading import Options
from ntransformer.planning.plan import Plan
from ntransformer.storage import available


class Host(NamedTuple):
    processor: str
    threads: int
    kernels: str
    read_rate: float
    """Of those threads reading RAM, in bytes a second."""


def describe_host(options: Options, plan: Plan) -> Host:
    """The rate is measured here if the plan had no use for it, within the plan's budget."""
    threads, rate = options.threads or available.usable_cores(), plan.rates.ram
    with closing(CpuDevice(threads, options.cpu_kernels)) as cpu:
        if rate == math.inf:
            span = min(machine.CPU_PROBE_FACTOR * machine.PROBE_BYTES, plan.placement.budget.ram)
            rate = probes.host_read_rate(cpu, max(span, 1 << 20))
        return Host(cpu.name, threads, cpu.isa, rate)
