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
from ntransformer.hardware import system
from ntransformer.hardware.other_work import OtherWork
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
BUSY = ", while busy"
"""Ends the key of what was measured beside other work. It serves only while that goes on."""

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
        pinnable: float = math.inf,
        progress: Progress = silent,
    ) -> None:
        self._progress, self._isa, self._pinnable = progress, isa, pinnable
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
            needed.append(_Probe(key, ["vram", "arithmetic"], lambda: _vram(gpu, room)))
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
            needed.append(_Probe(key, ["link"], lambda: _link(linked, self._link_span(placement))))
        if gpu is not None and streamed and self._pinnable < math.inf:
            key = f"unpinned: {host}, {_scale(placement.passing_vram)}"
            needed.append(_Probe(key, ["unpinned"], lambda: _unpinned(gpu, placement)))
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

    def disk_rate(self, place: str, measure: Callable[[], float]) -> float:
        """Of a disk that holds no model yet."""
        key = f"disk: {os.uname().nodename}, {place}"
        return self._recall([_Probe(key, ["disk"], lambda: {"disk": measure()})])["disk"]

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
                with probes.link_probe(gpu, self._link_span(placement)) as link:
                    found["link"] = link.rate()
                    link_rate, cpu_rate = probes.rates_together(link, found["link"], cpu)
                found["link_share"] = min(1.0, link_rate / found["link"])
                found["cpu_share"] = min(1.0, cpu_rate / found["cpu"])
        return found

    def _link_span(self, placement: Placement) -> int:
        """No more than can be pinned, or the probe would time the other kind of copy."""
        return int(min(PROBE_BYTES, placement.passing_vram, self._pinnable or math.inf))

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
            key: rates
            for key, (when, rates) in self._cache.load().items()
            if _holds(key, when, rates)
        }
        keys = {} if self._afresh else _usable_keys(needed, entries)
        missing = [probe for probe in needed if probe.key not in keys]
        for done, probe in enumerate(missing):
            self._progress("measure", done, len(missing))
            others = OtherWork(system.ROOT)
            rates = probe.measure()
            key = keys[probe.key] = probe.key + (BUSY if _is_busy(others) else "")
            entries[key] = rates
            self._cache.store(key, rates)
        if missing:
            self._progress("measure", len(missing), len(missing))
        self._keys = set(keys.values())
        return {name: rate for probe in needed for name, rate in entries[keys[probe.key]].items()}


def _usable_keys(needed: list[_Probe], entries: dict[str, Measured]) -> dict[str, str]:
    """By the probe's own, for those that need not run."""

    def found(ending: str) -> dict[str, str]:
        known = (p for p in needed if entries.get(p.key + ending, {}).keys() >= set(p.names))
        return {probe.key: probe.key + ending for probe in known}

    quiet, busy = found(""), found(BUSY)
    has_calmed = busy.keys() - quiet.keys() and _is_busy(OtherWork(system.ROOT)) is False
    return quiet if has_calmed else busy | quiet


def _is_busy(others: OtherWork) -> bool | None:
    from ntransformer.hardware import probes

    return others.is_busy(probes.PROBE_SECONDS)


def _holds(key: str, when: float, rates: Measured) -> bool:
    """Cores that look much slower than the link get no work, so no pass could correct them."""
    is_doubtful = key.endswith(BUSY) or rates.get("cpu", math.inf) < rates.get("link", 0) / 2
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

    return {
        "vram": probes.vram_rate(gpu, min(2 * PROBE_BYTES, room)),
        "arithmetic": probes.arithmetic_rate(gpu, min(PROBE_BYTES // 4, room)),
    }


def _link(gpu: "CudaDevice", nbytes: int) -> Measured:
    from ntransformer.hardware import probes

    with probes.link_probe(gpu, nbytes) as link:
        return {"link": link.rate()}


def _unpinned(gpu: "CudaDevice", placement: Placement) -> Measured:
    from ntransformer.hardware import probes

    return {"unpinned": probes.unpinned_rate(gpu, min(PROBE_BYTES, placement.passing_vram))}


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
