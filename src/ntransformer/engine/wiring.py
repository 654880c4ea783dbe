"""From a file and options to a plan, and from the plan to a runner."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from platformdirs import user_cache_path

from ntransformer.devices.cpu import device as cpu
from ntransformer.devices.cuda import workspace as cuda
from ntransformer.engine.machine import Machine
from ntransformer.engine.options import Options, parse_rate, parse_size
from ntransformer.errors import BudgetError, DeviceError, InputError
from ntransformer.formats.gguf import ModelFile
from ntransformer.models import trace
from ntransformer.planning.placement import Budget, Placement, place
from ntransformer.planning.plan import Plan, make_plan
from ntransformer.program.batch import PAGE_SIZE, Capacity
from ntransformer.program.memory import KV_TYPES
from ntransformer.program.ops import Program
from ntransformer.progress import Progress, silent
from ntransformer.runtime.runner import Runner
from ntransformer.storage import available
from ntransformer.storage.files import FileReader

if TYPE_CHECKING:
    from ntransformer.devices.cuda.device import CudaDevice

log = logging.getLogger(__name__)

GPU_ROWS, GPU_OUTPUTS = 2048, 256
CPU_ROWS, CPU_OUTPUTS = 512, 128
"""The largest batch. Beyond these a pass is bound by compute, so more rows only cost memory."""

SEQUENCES = 64
VRAM_MARGIN = 256 << 20
"""Left free when no budget is given, for the desktop to grow into."""

RAM_MARGIN = 2 << 30
PROCESS_RAM = 256 << 20
"""The least that Python and the tokenizer need beside the budget."""

# What `plan` assumes about a GPU that is not here: an RTX 3090 on PCIe 3 x16.
ASSUMED_VRAM = 24 << 30
ASSUMED_VRAM_OVERHEAD = 400 << 20
ASSUMED_RATES = (("vram", 850e9), ("link", 12e9))


@dataclass(frozen=True, slots=True)
class _Setup:
    """What planning and starting share."""

    file: ModelFile
    options: Options
    program: Program
    context: int
    threads: int
    cache: Path

    @classmethod
    def of(cls, file: ModelFile, options: Options) -> "_Setup":
        spec, program = trace(file.metadata, file.tensors)
        if (options.ctx_size or 0) > spec.context:
            log.warning("The context is limited to the model's own, %d tokens.", spec.context)
        if spec.head_size % KV_TYPES[options.kv_type].block_size:
            raise InputError(
                f"--kv-type {options.kv_type} does not suit a head size of {spec.head_size}. "
                "Use f16."
            )
        threads = options.threads or available.usable_cores()
        cache = user_cache_path("ntransformer")
        return cls(file, options, program, options.context(spec.context), threads, cache)

    def place(self, budget: Budget) -> Placement:
        on_gpu, parallel = budget.vram is not None, self.options.parallel
        rows, outputs = (GPU_ROWS, GPU_OUTPUTS) if on_gpu else (CPU_ROWS, CPU_OUTPUTS)
        rows = max(parallel, min(rows, self.context * parallel))
        wanted = Capacity(
            rows=rows,
            outputs=min(rows, max(outputs, parallel)),
            sequences=min(rows, max(SEQUENCES, parallel)),
            context=self.context,
            pages=-(-self.context // PAGE_SIZE) * parallel,
            kv_type=self.options.kv_type,
        )
        if on_gpu:
            return place(self.program, budget, wanted, partial(cuda.workspace_bytes, self.program))
        workspace = partial(cpu.workspace_bytes, self.program, threads=self.threads)
        return place(self.program, budget, wanted, workspace)

    def plan(
        self, budget: Budget, gpu: "CudaDevice | None", given: dict[str, float], afresh: bool
    ) -> Plan:
        placement, options = self.place(budget), self.options
        rates = Machine(gpu, self.threads, self.cache, afresh=afresh).rates(
            placement,
            self.file,
            given,
            assist=options.cpu_assist != "off",
            direct=options.io != "buffered",
        )
        return make_plan(placement, rates, options.cpu_assist, tuple(given))


def plan_model(
    file: ModelFile,
    options: Options,
    link: str | float | None = None,
    disk: str | float | None = None,
) -> Plan:
    """Loads nothing. Budgets may exceed this machine's, and may describe a GPU that it lacks."""
    setup = _Setup.of(file, options)
    asked = (("link", link), ("disk", disk))
    given = {name: parse_rate(rate, f"--{name}") for name, rate in asked if rate is not None}
    imagined = options.device == "auto" and (options.vram is not None or link is not None)
    with ExitStack() as cleanup:
        gpu = _open_gpu(setup, cleanup, quiet=imagined)
        budget = _budget(options, gpu, within_means=False)
        if gpu is None and imagined:
            vram = parse_size(
                "100%" if options.vram is None else options.vram, "--vram", ASSUMED_VRAM
            )
            budget = Budget(budget.ram, vram, ASSUMED_VRAM_OVERHEAD)
            given = dict(ASSUMED_RATES) | given
        return setup.plan(budget, gpu, given, afresh=False)


def start(
    file: ModelFile, options: Options, progress: Progress = silent, *, measure_afresh: bool = False
) -> Runner:
    """`measure_afresh` times the machine again, so that `plan.rates` are this run's ceilings."""
    setup = _Setup.of(file, options)
    with ExitStack() as cleanup:
        gpu = _open_gpu(setup, cleanup)
        plan = setup.plan(_budget(options, gpu, within_means=True), gpu, {}, measure_afresh)
        log.info("%s: %s", "CPU" if gpu is None else gpu.name, plan)
        # A model that is read only once may stay cached for the next start, if that is free.
        size = plan.vram_bytes + plan.ram_bytes + plan.disk_bytes
        cached = not plan.placement.disk_ring and size + plan.ram_bytes < 0.8 * available.free_ram()
        direct = options.io == "direct" or (options.io == "auto" and not cached)
        reader = FileReader(file.paths, direct=direct, keep_cached=cached)
        cleanup.callback(reader.close)
        if gpu is None:
            runner = Runner(plan, cpu.CpuDevice(setup.threads), reader, None, progress)
        else:
            assistant = cpu.CpuDevice(setup.threads) if any(plan.assisted.values()) else None
            runner = Runner(plan, gpu, reader, assistant, progress)
        cleanup.pop_all()
        return runner


def _open_gpu(setup: _Setup, cleanup: ExitStack, quiet: bool = False) -> "CudaDevice | None":
    options = setup.options
    if options.device == "cpu":
        return None
    from ntransformer.devices.cuda.presence import NoGpuError, check_driver

    try:
        check_driver()
        from ntransformer.devices.cuda.device import CudaDevice
        from ntransformer.devices.cuda.driver import Driver

        gpu = CudaDevice(Driver(int(options.device.partition(":")[2] or 0), setup.cache))
        with ExitStack() as trial:
            trial.callback(gpu.close)
            if options.device == "auto" and options.vram is None:
                _check_room(setup, gpu)
            cleanup.enter_context(trial.pop_all())
    except (DeviceError, BudgetError) as error:
        if options.device != "auto":
            raise
        expected = quiet or (isinstance(error, NoGpuError) and options.vram is None)
        log.log(logging.INFO if expected else logging.WARNING, "Running on the CPU. %s", error)
        return None
    return gpu


def _check_room(setup: _Setup, gpu: "CudaDevice") -> None:
    budget = _budget(setup.options, gpu, within_means=False)
    try:
        setup.place(replace(budget, ram=available.UNLIMITED))
    except BudgetError:
        raise DeviceError(
            f"The GPU has {gpu.memory().free / 2**20:,.0f} MiB free, too little for this model "
            "and context. Close other programs or pass a shorter -c."
        ) from None


def _budget(options: Options, gpu: "CudaDevice | None", *, within_means: bool) -> Budget:
    def cap(flag: str, size: str | int, total: int, free: int) -> int:
        asked = parse_size(size, flag, total)
        if within_means and asked > free:
            log.warning("%s is more than is free; using %.1f GiB.", flag, free / 2**30)
            return free
        return asked

    free = available.free_ram()
    ram = max(0, free - max(PROCESS_RAM, min(RAM_MARGIN, free // 4)))
    if options.ram is not None:
        ram = cap("--ram", options.ram, available.total_ram(), max(0, free - PROCESS_RAM))
    if gpu is None:
        return Budget(ram)
    memory = gpu.memory()
    ours = memory.free + memory.context
    vram = max(0, ours - VRAM_MARGIN)
    if options.vram is not None:
        vram = cap("--vram", options.vram, memory.total, ours)
    return Budget(ram, vram, memory.context + cuda.DRIVER_RESERVE)
