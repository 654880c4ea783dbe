"""The machine's rates: measured when a plan first needs them, then remembered."""

import math
import os
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ntransformer.devices.cpu.device import CpuDevice, supported_isas
from ntransformer.formats.gguf.model_file import ModelFile
from ntransformer.hardware.rate_cache import Measured, RateCache
from ntransformer.planning.cost import offloadable
from ntransformer.planning.experts import as_dense
from ntransformer.planning.placement import Placement, Tier
from ntransformer.planning.rates import MANY_ROWS, Rates
from ntransformer.program.ops import Group, Program, matrices
from ntransformer.program.rewrites import Requantized
from ntransformer.progress import Progress, silent
from ntransformer.storage.files import FileReader

if TYPE_CHECKING:
    from ntransformer.devices.cuda.device import CudaDevice

CACHE_NAME, ROUTING_NAME = "rates-v1.json", "routing-v1.json"
DOUBTFUL_SECONDS = 600
PROBE_BYTES = 512 << 20
"""The most that a probe of the link copies over and over. A GPU's own reads take twice this."""

CPU_PROBE_FACTOR = 4
"""The cores read this many times as much, since a server's cache holds 300 MB."""


class _Probe(NamedTuple):
    """`measure` imports the probes itself, since a start with every rate cached needs none."""

    key: str
    names: list[str]
    measure: Callable[[], Measured]


class Machine:
    def __init__(
        self,
        gpu: "CudaDevice | None",
        threads: int,
        cache: Path,
        *,
        isa: str | None = None,
        afresh: bool = False,
        progress: Progress = silent,
    ) -> None:
        self._progress, self._isa = progress, isa
        self._gpu, self._threads, self._afresh = gpu, threads, afresh
        self._cache, self._routing = RateCache(cache / CACHE_NAME), RateCache(cache / ROUTING_NAME)
        self._keys, self._model = set[str](), ""

    def rates(
        self, placement: Placement, file: ModelFile, given: Measured, *, offload: bool, direct: bool
    ) -> Rates:
        """Those that the placement needs. Any that is `given` is not measured."""
        gpu = self._gpu
        needed: list[_Probe] = []
        host = os.uname().nodename
        streamed = placement.passing_vram > 0
        if gpu is not None:
            host += f", {gpu.name}"
            room = _vram_room(gpu, placement)
            key = f"vram: {host}, {_scale(room)}"
            needed.append(_Probe(key, ["vram"], lambda: _vram(gpu, room)))
        program, groups = _cpu_work(placement, offload)
        slowed = gpu is not None and gpu.slowed_to
        linked = gpu if streamed and ("link" not in given or (slowed and groups)) else None
        if groups:
            group = groups[len(groups) // 2]
            ops = (program.ops[op] for op in group.ops)
            kinds = [f"{t.type.name} {t.rows}x{t.columns}" for op in ops for t in matrices(op)]
            key = f"cpu{' and link' * bool(linked)}: {host}, {self._threads} threads, {kinds}"
            # A model that fits the caches is timed from them too.
            weights = sum(tensor.nbytes for tensor in file.tensors.values())
            span = min(CPU_PROBE_FACTOR * PROBE_BYTES, placement.budget.ram, weights)
            key += f", {_scale(span // CPU_PROBE_FACTOR)}"
            if self._isa not in (None, supported_isas()[-1]):
                key += f", {self._isa}"
            key += f", slowed to {slowed:.0f}" if linked and slowed else ""
            names = ["cpu", "cpu_many", "ram", *(["link"] if linked else [])]
            measure = partial(self._cpu, placement, program, group, span, linked)
            needed.append(_Probe(key, names, measure))
        elif linked is not None:
            key = f"link: {host}, {_scale(placement.passing_vram)}"
            needed.append(_Probe(key, ["link"], lambda: _link(linked, placement)))
        if placement.uses_disk and "disk" not in given:
            key = f"disk: {host}, {file.paths[0].resolve()}, {'direct' if direct else 'buffered'}"
            needed.append(_Probe(key, ["disk"], lambda: _disk(placement, file, direct)))
        found = self._recall(needed) | given
        if placement.caches_experts:
            self._model = f"{file.paths[0].resolve()}, {len(file.tensors)} tensors"
            found |= self._routing.load().get(self._model, (0, {}))[1]
        if groups and "link" in given and not linked:
            found["cpu_share"] = max(0.25, 1 - given["link"] / found["ram"])
        return Rates(**found)

    def _cpu(
        self,
        placement: Placement,
        program: Program,
        group: Group,
        room: int,
        gpu: "CudaDevice | None",
    ) -> Measured:
        from ntransformer.hardware import probes

        with (
            closing(CpuDevice(self._threads, self._isa)) as device,
            closing(probes.CpuProbe(device, program, group.ops, room)) as cpu,
        ):
            found = {"cpu": cpu.rate(1), "cpu_many": cpu.rate(MANY_ROWS), "ram": cpu.read_rate()}
            if gpu is not None:
                with probes.link_probe(gpu, min(PROBE_BYTES, placement.passing_vram)) as link:
                    found["link"] = link.rate()
                    link_rate, cpu_rate = probes.rates_together(link, found["link"], cpu)
                found["link_share"] = min(1.0, link_rate / found["link"])
                found["cpu_share"] = min(1.0, cpu_rate / found["cpu"])
        return found

    def correct(self, rates: Rates) -> None:
        """Remembers them in place of those that were last given out."""
        entries = self._cache.load()
        for key in self._keys & entries.keys():
            when, old = entries[key]
            self._cache.store(key, {name: getattr(rates, name) for name in old}, when)
        if rates.skew:
            self._routing.store(self._model, {"skew": rates.skew})

    def _recall(self, needed: list[_Probe]) -> Measured:
        entries = {
            key: rates for key, (when, rates) in self._cache.load().items() if _holds(when, rates)
        }
        missing = [
            (key, measure)
            for key, names, measure in needed
            if self._afresh or not entries.get(key, {}).keys() >= set(names)
        ]
        for done, (key, measure) in enumerate(missing):
            self._progress("measure", done, len(missing))
            entries[key] = measure()
            self._cache.store(key, entries[key])
        if missing:
            self._progress("measure", len(missing), len(missing))
        self._keys = {probe.key for probe in needed}
        return {name: rate for probe in needed for name, rate in entries[probe.key].items()}


def _holds(when: float, rates: Measured) -> bool:
    """Cores that look much slower than the link get no work, so no pass could correct them."""
    is_doubtful = rates.get("cpu", math.inf) < rates.get("link", 0) / 2
    return not is_doubtful or time.time() - when < DOUBTFUL_SECONDS


def _cpu_work(placement: Placement, offload: bool) -> tuple[Program, list[Group]]:
    """FFN groups like those that the CPU may multiply."""
    program = placement.program
    if program.experts and (not placement.on_gpu or (offload and placement.caches_experts)):
        program = as_dense(program.experts[len(program.experts) // 2])
    elif placement.on_gpu:
        return program, offloadable(placement) if offload else []
    return program, [group for group in program.groups if group.kind == "ffn"]


def _scale(room: int) -> str:
    """A small probe times caches and latency, so its rate must not serve a large model."""
    return f"2^{min(room, PROBE_BYTES).bit_length() - 1} bytes"


def _vram_room(gpu: "CudaDevice", placement: Placement) -> int:
    budget = placement.budget
    return min((budget.vram or 0) - budget.vram_overhead, gpu.memory().free // 2)


def _vram(gpu: "CudaDevice", room: int) -> Measured:
    from ntransformer.hardware import probes

    return {"vram": probes.vram_rate(gpu, min(2 * PROBE_BYTES, room))}


def _link(gpu: "CudaDevice", placement: Placement) -> Measured:
    from ntransformer.hardware import probes

    with probes.link_probe(gpu, min(PROBE_BYTES, placement.passing_vram)) as link:
        return {"link": link.rate()}


def _disk(placement: Placement, file: ModelFile, direct: bool) -> Measured:
    from ntransformer.hardware import probes

    ops = placement.program.ops
    streamed = (tensor for op in placement.ops_in(Tier.DISK) for tensor in matrices(ops[op]))
    tensors = [t.source if isinstance(t, Requantized) else t for t in streamed]
    tensors += (op.down.tensor for pool in placement.experts if pool.disk for op in pool.ops)
    return {"disk": probes.disk_rate(FileReader(file.paths, direct=direct, quiet=True), tensors)}


def process_vram() -> int | None:
    """This process's GPU memory as NVML reports it, context included, or None if it cannot tell."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        try:
            cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            users = [u for card in cards for u in pynvml.nvmlDeviceGetComputeRunningProcesses(card)]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
    # In a container NVML gives the host's process ids, but a sole user can only be us.
    ours = users if len(users) == 1 else [user for user in users if user.pid == os.getpid()]
    return sum(user.usedGpuMemory or 0 for user in ours) or None
